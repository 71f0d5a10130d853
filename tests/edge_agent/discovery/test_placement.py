"""Jobs whose first environment has no rank. The trees copy those of Ray 2.61, Lightning 2.6 and JAX 0.10."""

import json
import os
from pathlib import Path

import pytest

from edge_agent.collector import Membership
from edge_agent.discovery.placement import HOLD_S
from edge_agent.discovery.scope import Scope
from tests.edge_agent.collectors.ticks import write_tree
from tests.edge_agent.discovery.machine import GLOO, GRPC, SPAWNED, Machine, torch_variables
from tests.edge_agent.discovery.test_identity import SLURM, pod

SHELL = {"PATH": "/bin"}
JAX = {"maps": "7f00-7f10 r-xp 00000000 08:01 7 /opt/jaxlib/libjax_common.so\n"}
GRPC_THREADS = ("event_engine", "grpc_global_tim")
RAYLET = 5
# A log counts only if the worker's own user owns it.
OWN_UID = os.geteuid()


def held_machine(folder, **settings):
    """A machine as the agent sees it. `late` has the variables that each PID has set since its start."""
    late = {}

    def read(process):
        return {key: str(value) for key, value in late.get(int(Path(process).name), {}).items()}

    machine = Machine(folder, hold_s=HOLD_S, read_variables=read, **settings)
    machine.late = late
    return machine


@pytest.fixture
def node(tmp_path):
    return held_machine(tmp_path / "one")


@pytest.fixture
def other(tmp_path):
    return held_machine(tmp_path / "two")


def seat(rank, size, group="0", source="gloo"):
    return Membership(source, group, "", rank, size, 1)


def places(machine, **scan):
    return {pid: (rank.rank, rank.job.world_size) for pid, rank in machine.scan(**scan).items()}


def jobs(*machines):
    return {rank.job for machine in machines for rank in machine.scan().values()}


def join_store(machine, pid, own="10.0.0.2", server=("10.0.0.1", 29500), flags=None):
    """Connect a process to a rendezvous, among other connections that a real one has."""
    if flags is None:
        machine.connect(pid, (own, 40_000 + pid), ("10.0.0.9", 6379), GRPC)
        machine.connect(pid, (own, 41_000 + pid), ("10.0.0.8", 5432), ipv6=False)
        machine.connect(pid, (own, 42_000 + pid), server)
    else:
        machine.connect(pid, (own, 42_000 + pid), server, flags)
    machine.connect(pid, (own, 43_000 + pid), ("10.0.0.7", 44_000 + pid), GLOO, ipv6=False)


def start_ray(machine, variables=SHELL):
    machine.start(4, "python driver.py", variables)
    machine.start(RAYLET, "raylet", variables, torch=False, parent=4)
    for pid, title in {6: "TrainController.run", 7: "MapWorker(MapBatches(decode))"}.items():
        machine.start(pid, f"ray::{title}", variables, parent=RAYLET, threads=GRPC_THREADS)


def train_worker(
    machine, pid, rank, run="llama", job="01000000", session="session_1", record=None, **process
):
    message = f"Setting up process group for: env:// [rank={rank}, world_size=4]"
    record = record or json.dumps({"message": message, "job_id": job, "run_name": run, "world_rank": rank})
    log = f"ray/{session}/logs/train/ray-train-sys-worker-{pid:x}.log"
    write_tree(machine.proc, {log: f"{record}\n{{}}\n"})
    process = {"variables": SHELL, "group": True, "threads": GRPC_THREADS, "parent": RAYLET} | process
    machine.start(pid, "ray::RayTrainWorker", open_files={40: machine.proc / log}, uid=OWN_UID, **process)


def test_a_ray_train_run_is_one_job_on_all_nodes_and_after_a_restart(node, other):
    start_ray(node)
    train_worker(node, 10, 1)
    train_worker(node, 11, 0)
    train_worker(other, 10, 3)
    assert (places(node), places(other)) == ({10: (1, 4), 11: (0, 4)}, {10: (3, 4)})
    (job,) = jobs(node, other)
    assert job.name.endswith(f"/llama-{job.id[:6]}")
    assert node.discovery.unwatched == []
    node.end(10)
    node.end(11)
    assert node.scan() == {}
    train_worker(node, 12, 2)
    assert jobs(node) == {job}


@pytest.mark.parametrize("difference", [{"run": "trial-2"}, {"job": "02000000"}, {"session": "session_2"}])
def test_two_runs_of_ray_train_stay_apart(node, difference):
    train_worker(node, 10, 0)
    train_worker(node, 11, 1, **difference)
    assert len(jobs(node)) == 2


def test_a_run_is_one_job_whatever_started_rays_nodes(node, other):
    for number, machine in enumerate((node, other)):
        inherited = SLURM | {"SLURM_PROCID": number, "SLURM_STEP_ID": number} | torch_variables(number)
        start_ray(machine, inherited)
        train_worker(machine, 10, 2 + number, variables=inherited)
    assert (places(node), places(other)) == ({10: (2, 4)}, {10: (3, 4)})
    (job,) = jobs(node, other)
    assert job.labels["slurm_job_id"] == "42"


def test_runs_in_the_pods_of_one_owner_are_jobs_of_their_own(node, other):
    train_worker(node, 10, 0, **pod("cluster-master-0", {}))
    train_worker(other, 10, 1, **pod("cluster-worker-0", {}, number=2))
    train_worker(other, 11, 1, run="bert", **pod("cluster-worker-0", {}, number=2))
    assert sorted(job.name[:-7] for job in jobs(node, other)) == ["team-a/bert", "team-a/llama"]


@pytest.mark.parametrize(
    "record",
    [
        *("not json", "[1]", "[" * 16_000, '{"world_rank": "0"}'),
        json.dumps({"message": "", "job_id": "1", "run_name": "a", "world_rank": -1}),
    ],
    ids=range(5),
)
def test_without_a_sound_log_a_train_worker_is_placed_by_its_variables(node, record):
    train_worker(node, 10, 0, record=record)
    node.late[10] = torch_variables(3, size=4)
    assert places(node) == {10: (3, 4)}
    assert "/RayTrainWorker-" in node.scan()[10].job.name


def test_verls_workers_are_one_job_even_if_rank_zero_names_the_master_late(node, other):
    for machine in (node, other):
        start_ray(machine)
    other.start(10, "ray::IDLE", torch_variables(1), parent=RAYLET, start=1)
    assert other.scan() == {}
    other.start(10, "ray::WorkerDict.update_actor", torch_variables(1), parent=RAYLET, start=1, group=True)
    node.start(10, "ray::WorkerDict", {"RANK": 0, "WORLD_SIZE": 2}, parent=RAYLET, group=True)
    node.late[10] = torch_variables(0)
    assert (places(node), places(other, after_s=30)) == ({10: (0, 2)}, {10: (1, 2)})
    (job,) = jobs(node, other)
    assert job.name.startswith("root/WorkerDict-")


@pytest.mark.parametrize("command", [SPAWNED, "python compile_worker/__main__.py"])
def test_helpers_that_inherit_a_rank_set_late_are_not_ranks(node, command):
    train_worker(node, 10, 1)
    node.start(11, command, torch_variables(1, size=4, LOCAL_RANK=1), parent=10)
    assert {pid: rank.helper_pids for pid, rank in node.scan([11]).items()} == {10: (11,)}


def test_a_worker_is_held_until_its_group_shows_its_rank(node, other):
    node.start(10, variables=SHELL, group=True)
    # The master's own name resolves to loopback on its node.
    join_store(node, 10, "127.0.0.1", ("127.0.1.1", 29500))
    node.connect(10, ("0.0.0.0", 29500), flags=GRPC)
    node.connect(10, ("10.0.0.1", 29500), ("10.0.0.2", 42_010), GRPC)
    for pid, port in {10: 29500, 11: 29501}.items():
        other.start(pid, variables=SHELL, group=True)
        join_store(other, pid, server=("10.0.0.1", port))
    node.groups = {10: [seat(1, 2, group="3")]}
    assert node.scan() == other.scan() == {}
    assert [rank.pid for rank in node.discovery.pending] == [10]
    node.groups, other.groups = {10: [seat(0, 3)]}, {10: [seat(2, 3, source="probe")], 11: [seat(1, 3)]}
    assert (places(node), places(other)) == ({10: (0, 3)}, {10: (2, 3), 11: (1, 3)})
    assert node.scan()[10].job == other.scan()[10].job != other.scan()[11].job
    assert node.discovery.pending == []


def test_a_rank_that_sets_its_variables_late_joins_those_that_started_with_them(node, other):
    node.start(10, variables=torch_variables(0, address="head"))
    other.start(10, variables=SHELL, group=True)
    join_store(other, 10)
    other.late[10] = torch_variables(1, address="head")
    assert len(jobs(node, other)) == 1


def test_a_connection_from_before_the_group_is_not_its_rendezvous(node, other):
    node.start(10, variables=torch_variables(0))
    other.start(10, variables=SHELL, start=1)
    other.connect(10, ("10.0.0.2", 40_000), ("10.0.0.8", 5432), ipv6=False)
    other.scan([10])
    other.start(10, variables=SHELL, start=1, group=True)
    join_store(other, 10)
    other.groups = {10: [seat(1, 2)]}
    # It was a job of its own, and is absent while it moves.
    assert [other.scan([10]) for _ in range(2)] == [{}, {}]
    assert places(other) == {10: (1, 2)}
    assert len(jobs(node, other)) == 1


def spawn(machine, pids, parent=9, **process):
    for pid in pids:
        machine.start(pid, SPAWNED, SHELL, parent=parent, group=True, **process)


def test_spawned_workers_get_their_size_and_keep_the_id_of_their_tree(node):
    node.start(9, variables=SHELL)
    spawn(node, (10, 11))
    assert node.scan() == {}
    (guessed,) = {rank.job.id for rank in node.scan(after_s=int(HOLD_S)).values()}
    node.groups = {10: [seat(0, 2)], 11: [seat(1, 2)]}
    assert places(node) == {10: (0, 2), 11: (1, 2)}
    node.end(10)
    assert [job.id for job in jobs(node)] == [guessed]
    node.end(11)
    spawn(node, (12, 13))
    node.groups = {12: [seat(1, 2)], 13: [seat(0, 2)]}
    assert node.scan() == {}
    assert places(node) == {12: (1, 2), 13: (0, 2)}
    assert [job.id for job in jobs(node)] == [guessed]


def test_spawned_workers_on_two_nodes_are_one_job(node, other):
    for first, machine in ((0, node), (2, other)):
        machine.start(9, variables=SHELL)
        spawn(machine, (10, 11), forked=True)
        for index, pid in enumerate((10, 11)):
            join_store(machine, pid)
            # The parent set the node's number, which its forks inherit.
            machine.late[pid] = {"RANK": first // 2, "WORLD_SIZE": 2}
            machine.groups[pid] = [seat(first + index, 4)]
        assert machine.scan() == {}
    assert (places(node), places(other)) == ({10: (0, 4), 11: (1, 4)}, {10: (2, 4), 11: (3, 4)})
    assert len(jobs(node, other)) == 1


def test_a_servers_replicas_with_a_group_each_stay_one_job(node):
    node.start(9, variables=SHELL)
    spawn(node, (10, 11))
    node.groups = {10: [seat(0, 1)], 11: [seat(0, 1)]}
    node.scan()
    assert places(node) == {10: (0, 0), 11: (1, 0)}
    assert len(jobs(node)) == 1


def test_with_no_source_the_workers_of_one_rendezvous_get_guessed_numbers_until_the_true_ones_show(node):
    for pid in (10, 11, 12):
        node.start(pid, variables=SHELL, group=True)
        join_store(node, pid, "127.0.0.1", ("127.0.0.1", 29500))
    node.connect(12, ("0.0.0.0", 29500), flags=GRPC)
    assert node.scan() == {}
    assert node.numbers(after_s=int(HOLD_S)) == {12: 0, 10: 1, 11: 2}
    (guessed,) = jobs(node)
    assert "PID 10 is a guess" in node.discovery.health().detail
    node.groups = {12: [seat(0, 3)], 10: [seat(2, 3)], 11: [seat(1, 3)]}
    assert [node.numbers() for _ in range(3)] == [{12: 0}, {12: 0}, {12: 0, 11: 1, 10: 2}]
    assert [job.id for job in jobs(node)] == [guessed.id]
    assert node.discovery.health().detail == ""


def test_guessed_numbers_never_join_two_nodes(node, other):
    for machine in (node, other):
        for pid in (10, 11):
            machine.start(pid, variables=SHELL, group=True)
            join_store(machine, pid)
        machine.scan()
        machine.scan(after_s=int(HOLD_S))
    assert len(jobs(node, other)) == 2


def test_a_lone_gpu_process_is_not_held(node):
    node.start(10, variables=SHELL)
    # A client of a database or an experiment tracker.
    node.connect(10, ("10.0.0.2", 40_000), ("10.0.0.8", 5432), ipv6=False)
    assert node.numbers([10]) == {10: 0}


@pytest.mark.parametrize(("callers", "ranks"), [([42_010], {10: 0}), ([42_010, 50_000], {})])
def test_a_group_of_one_as_in_a_server_on_one_gpu_is_not_held(node, callers, ranks):
    node.start(10, variables=SHELL, group=True)
    join_store(node, 10, "127.0.0.1", ("127.0.0.1", 29500))
    node.connect(10, ("0.0.0.0", 29500), flags=GRPC)
    for port in callers:
        node.connect(10, ("127.0.0.1", 29500), ("127.0.0.1", port), GRPC)
    assert node.numbers([10]) == ranks


def test_two_jobs_that_share_only_a_database_stay_apart(node):
    for pid in (10, 11):
        node.start(pid, variables=SHELL, group=True)
        node.connect(pid, ("10.0.0.2", 40_000 + pid), ("10.0.0.8", 5432), ipv6=False)
    node.scan()
    assert node.numbers(after_s=int(HOLD_S)) == {10: 0, 11: 0}
    assert len(jobs(node)) == 2
    assert node.discovery.health().detail == ""


def test_the_memory_of_a_job_that_is_left_out_is_not_read(tmp_path):
    read = []
    scope = Scope(exclude_users=["54321"])
    node = Machine(tmp_path, scope=scope, read_variables=lambda folder: read.append(folder) or {})
    node.start(10, variables=SHELL, group=True, uid=54321)
    node.start(11, variables=SHELL, group=True)
    assert node.numbers() == {11: 0}
    assert read == [f"{node.proc}/11"]


def start_lightning(machine, pid, given=SHELL, nodes=1, command="python train.py", parent=3):
    machine.start(pid, command, given, group=True, parent=parent)
    for local_rank in (2, 1):
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": pid, "NODE_RANK": 0} | given
        variables |= {"LOCAL_RANK": local_rank, "WORLD_SIZE": 3 * nodes}
        machine.start(pid + 3 - local_rank, "python /home/train.py", variables, parent=pid, group=True)


def test_lightnings_own_launcher_shows_every_rank_and_the_size(node):
    start_lightning(node, 10)
    start_lightning(node, 20)
    assert places(node) == {10: (0, 3), 12: (1, 3), 11: (2, 3), 20: (0, 3), 22: (1, 3), 21: (2, 3)}
    assert len(jobs(node)) == 2
    before = node.scan()
    node.end(10)
    node.end(11)
    assert (node.scan()[12].rank, node.scan()[12].job) == (1, before[12].job)


@pytest.mark.parametrize("operator", [False, True])
def test_lightning_on_two_nodes(node, other, operator):
    for number, machine in enumerate((node, other)):
        given = {"MASTER_ADDR": "head", "MASTER_PORT": 29500, "NODE_RANK": number}
        start_lightning(machine, 10, given | (torch_variables(number, address="head") if operator else {}), 2)
    assert (places(node)[10], places(other)) == ((0, 6), {10: (3, 6), 12: (4, 6), 11: (5, 6)})
    assert len(jobs(node, other)) == 1


@pytest.mark.parametrize(
    ("pause_s", "again", "is_restart"),
    [(5, {}, True), (300, {}, False), (5, {"parent": 2}, False), (5, {"command": "python b.py"}, False)],
)
def test_a_restart_loop_is_one_job(node, pause_s, again, is_restart):
    ids = set()
    for attempt, pid in enumerate((10, 20, 30)):
        start_lightning(node, pid, **(again if attempt == 1 else {}))
        ids |= {job.id for job in jobs(node)}
        for each in range(pid, pid + 3):
            node.end(each)
            node.scan()
        node.scan(after_s=pause_s)
    assert (len(ids) == 1) == is_restart


@pytest.mark.parametrize(
    ("command", "age_s", "is_restart"),
    [("python a.py", 0, True), ("python b.py", 0, False), ("python a.py", 30, False)],
)
def test_another_command_or_one_that_ran_beside_it_is_no_restart(tmp_path, command, age_s, is_restart):
    node = Machine(tmp_path)

    def run(pid, command, age_s):
        # The parent never loads torch, and is known by its interpreter.
        node.start(pid, command, SHELL, torch=False, parent=3, age_s=age_s)
        spawn(node, (pid + 1, pid + 2), parent=pid)
        for each in range(pid, pid + 3):
            (node.proc / f"{each}/exe").symlink_to("/bin/python")
        (job,) = jobs(node)
        for each in range(pid, pid + 3):
            node.end(each)
        node.scan()
        return job.id

    assert (run(10, "python a.py", 0) == run(20, command, age_s)) == is_restart


def start_jax(machine, pid, command="python train.py", variables=SHELL, files=JAX, **process):
    machine.start(pid, command, variables, threads=GRPC_THREADS, files=files, **process)
    join_store(machine, pid, flags=GRPC)


@pytest.mark.parametrize(
    "given",
    [
        lambda rank: {"command": f"python train.py --process_id={rank} --num_processes 2"},
        lambda rank: {"variables": {"JAX_PROCESS_ID": rank, "JAX_NUM_PROCESSES": 2}},
        lambda rank: {"variables": SLURM | {"SLURM_PROCID": rank}},
        lambda rank: {
            "variables": {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_SIZE": 2, "PMIX_NAMESPACE": 1}
        },
        lambda rank: {"open_files": {9: f"/memfd:rankwatch-jax {rank} 2 head:1234 (deleted)"}},
    ],
    ids=["flags", "variables", "slurm", "mpi", "probe"],
)
def test_jax_processes_that_state_their_id(node, other, given):
    start_jax(node, 10, **given(1))
    start_jax(other, 10, **given(0))
    assert (places(node), places(other)) == ({10: (1, 2)}, {10: (0, 2)})
    assert len(jobs(node, other)) == 1


def test_the_size_of_a_jax_job_may_come_after_its_rank(node):
    start_jax(node, 10, "python train.py --process-id 1")
    assert places(node) == {10: (1, 0)}
    (node.proc / "10/fd/9").symlink_to("/memfd:rankwatch-jax 1 2 10.0.0.1:29500 (deleted)")
    assert places(node, after_s=5) == {10: (1, 2)}


def test_jax_in_an_indexed_job(node, other):
    for index, machine in enumerate((node, other)):
        process = pod(f"gemma-{index}", {"JOB_COMPLETION_INDEX": index}, number=index)
        start_jax(machine, 10, variables=process["variables"], files=process["files"] | JAX)
    assert (node.numbers(), other.numbers()) == ({10: 0}, {10: 1})
    assert [job.name for job in jobs(node, other)] == ["team-a/gemma"]


def test_a_jax_process_is_placed_by_its_largest_group_unless_that_counts_devices(node):
    start_jax(node, 10)
    start_jax(node, 11, variables={"XLA_FLAGS": "--xla_force_host_platform_device_count=2"})
    assert node.scan() == {}
    node.groups = {pid: [seat(1, 2, "pair", "xla"), seat(2, 4, "all", "xla")] for pid in (10, 11)}
    assert places(node) == {10: (2, 4)}


def test_jax_with_no_coordinator_is_no_job(node):
    node.start(10, variables=SHELL, files=JAX)
    start_jax(node, 11, files={"maps": JAX["maps"] + "/opt/grpc/_cython/cygrpc.cpython-311.so\n"})
    node.scan()
    assert node.scan(after_s=60) == {}
