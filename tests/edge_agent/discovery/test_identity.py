import os

import pytest

from edge_agent.discovery.scope import Scope
from tests.edge_agent.collectors.ticks import write_tree
from tests.edge_agent.discovery.machine import Machine, torch_variables

SLURM = {
    "SLURM_JOB_ID": 42,
    "SLURM_STEP_ID": 0,
    "SLURM_STEP_NUM_TASKS": 2,
    "SLURM_JOB_NAME": "llama",
    "SLURM_JOB_PARTITION": "h100",
    "SLURM_JOB_ACCOUNT": "lab",
}


def job(machine, variables, pid=10, **process):
    machine.start(pid, variables=variables, **process)
    return machine.scan()[pid].job


def pod(name, variables, namespace="team-a", number=1, hosts=""):
    uid = f"0a1b2c3d-0000-4000-8000-{number:012x}"
    files = {
        "cgroup": f"0::/kubepods.slice/kubepods-pod{uid.replace('-', '_')}.slice/cri-containerd-ab.scope\n",
        "mountinfo": f"9 1 8:1 /var/lib/kubelet/pods/{uid}/containers/main/5e /dev/termination-log rw\n",
        "root/var/run/secrets/kubernetes.io/serviceaccount/namespace": namespace,
        "root/etc/hosts": hosts,
    }
    return {"variables": variables | {"HOSTNAME": name}, "files": files, "network": 100 + number}


def test_nodes_agree_on_a_job_and_tell_it_from_others(node, other, tmp_path):
    first = job(node, torch_variables(0))
    assert job(other, torch_variables(1)) == first
    different = [
        job(other, torch_variables(1, port=29501)),
        job(other, torch_variables(1, address="10.0.0.2")),
        job(other, torch_variables(1), uid=54321),
        job(Machine(tmp_path / "far", cluster="east"), torch_variables(1)),
    ]
    assert len({each.id for each in (first, *different)}) == 5
    assert different[2].labels == {"user": "54321"}


@pytest.mark.parametrize("address", ["127.0.0.1", "localhost", "::1", "127.0.1.1"])
def test_a_loopback_master_belongs_to_one_machine_and_network_namespace(node, other, address):
    first = job(node, torch_variables(0, address="127.0.0.1"))
    assert job(node, torch_variables(1, address=address), pid=11) == first
    assert job(node, torch_variables(1, address=address), pid=12, network=2).id != first.id
    assert job(other, torch_variables(1, address=address)).id != first.id


def test_whole_jobs_in_containers_with_one_private_address_stay_apart(node, other):
    variables = torch_variables(0, address="172.17.0.2", LOCAL_WORLD_SIZE=2)
    assert job(node, variables).id != job(other, variables).id


def test_an_elastic_job_keeps_its_id_when_its_master_moves(node, other):
    node.start(5, "python torchrun --rdzv_backend c10d --rdzv_endpoint head:29400 train.py")
    other.start(5, "python torchrun train.py", {"PET_RDZV_BACKEND": "c10d", "PET_RDZV_ENDPOINT": "head"})
    before = job(node, torch_variables(0, address="a", port=41000), parent=5)
    assert job(other, torch_variables(0, address="b", port=42000), parent=5) == before


def test_slurm_names_the_job_and_step(node, other):
    first = job(node, SLURM | {"SLURM_PROCID": 0})
    assert job(other, SLURM | {"SLURM_PROCID": 1}) == first
    assert other.numbers() == {10: 1}
    assert (first.name, first.world_size) == ("root/llama-42.0", 2)
    assert first.labels == {"user": "root", "slurm_job_id": "42", "partition": "h100", "account": "lab"}
    assert job(other, SLURM | {"SLURM_PROCID": 1, "SLURM_STEP_ID": 1}).id != first.id


@pytest.mark.parametrize(
    "steps", [[{}, {}], [{"SLURM_STEP_ID": n, "SLURM_STEP_NUM_TASKS": 1} for n in (0, 1)]]
)
def test_torchrun_under_srun_gives_its_own_ranks(node, other, steps):
    for number, machine in enumerate((node, other)):
        variables = SLURM | {"SLURM_PROCID": number} | steps[number]
        machine.start(5, "python torchrun train.py", variables)
        machine.start(10, variables=variables | torch_variables(8 * number + 3, size=16), parent=5)
    assert (node.numbers(), other.numbers()) == ({10: 3}, {10: 11})
    assert node.scan()[10].job == other.scan()[10].job


def test_open_mpi(node, other):
    def variables(rank, namespace="prterun-head-77@1"):
        return {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_SIZE": 4, "PMIX_NAMESPACE": namespace}

    first = job(node, variables(0))
    assert job(other, variables(3)) == first
    assert other.numbers() == {10: 3}
    assert job(other, variables(3, "prterun-head-78@1")).id != first.id


def test_mpich(node, other):
    for number, machine in enumerate((node, other)):
        command = f"hydra_pmi_proxy --control-port head:40123 --proxy-id {number}"
        machine.start(5, command, torch=False, name="hydra_pmi_proxy")
        machine.start(10, variables={"PMI_RANK": number, "PMI_SIZE": 2}, parent=5)
    assert node.scan()[10].job == other.scan()[10].job


@pytest.mark.parametrize(
    ("names", "variables", "hosts"),
    [
        (("llama-70b-master-0", "llama-70b-worker-0"), {}, ""),
        (("llama-70b-node-0-0", "llama-70b-node-0-1"), {"JOB_COMPLETION_INDEX": 0}, ""),
        (("llama-70b-0", "llama-70b-1"), {"JOB_COMPLETION_INDEX": 0}, ""),
        (
            ("llama-70b-gpu-workers-0-0", "llama-70b-gpu-workers-1-0"),
            {"JOB_COMPLETION_INDEX": 0},
            "10.0.0.9\t{0}.llama-70b.team-a.svc.cluster.local\t{0}\n",
        ),
    ],
    ids=["PyTorchJob", "TrainJob", "indexed Job", "JobSet"],
)
def test_pods_of_one_owner_are_one_job(node, other, names, variables, hosts):
    # Some operators tell the master's own pod that the master is localhost.
    mine = pod(names[0], variables | torch_variables(0, address="localhost"), hosts=hosts.format(names[0]))
    theirs = pod(names[1], variables | torch_variables(1), number=2, hosts=hosts.format(names[1]))
    first = job(node, **mine)
    assert job(other, **theirs) == first
    assert (first.name, first.labels["namespace"]) == ("team-a/llama-70b", "team-a")
    assert other.scan()[10].labels == {"pod": names[1], "container": "main"}
    assert job(other, **pod(names[1], theirs["variables"], "team-b")).id != first.id


def test_a_nodes_name_is_not_taken_for_an_owner(node):
    hosts = "# Kubernetes-managed hosts file (host network).\n"
    jobs = [job(node, **pod("gpu-worker-3", torch_variables(1, port=port), hosts=hosts)) for port in (1, 2)]
    assert jobs[0].id != jobs[1].id


def test_each_replica_of_a_deployment_is_a_job_that_outlasts_a_restart(node):
    def replica(pid, number):
        process = pod(f"chat-7d9f8b6c5-x2k4{number}", {}, number=number)
        process["files"]["status"] = f"Uid:\t0\nNSpid:\t{pid}\t1\n"
        return job(node, pid=pid, group=True, **process)

    first = replica(10, 1)
    assert first.name == "team-a/chat-7d9f8b6c5-x2k41"
    assert replica(11, 2).id != first.id
    node.end(10)
    assert replica(12, 1) == first


def test_a_pods_namespace_never_comes_from_the_agents_account_or_a_pipe(node, tmp_path):
    write_tree(tmp_path, {"agent/secrets/kubernetes.io/serviceaccount/namespace": "monitoring"})
    process = pod("a-worker-0", torch_variables(0))
    files = {name: text for name, text in process["files"].items() if not name.startswith("root")}
    files["root/etc/resolv.conf"] = "search team-c.svc.cluster.local svc.cluster.local\n"
    node.start(10, variables=process["variables"], files=files | {"root/var/empty": ""})
    (node.proc / "10/root/var/run").symlink_to(tmp_path / "agent")
    os.mkfifo(node.proc / "10/root/etc/hosts")
    assert node.scan()[10].job.name == "team-c/a"


def test_users_text_is_made_printable_and_short(node):
    found = job(node, SLURM | {"SLURM_PROCID": 0, "SLURM_JOB_NAME": "a\x1b[2J\n" + "b" * 999})
    assert found.name.isprintable()
    assert len(found.name) < 256


@pytest.mark.parametrize(
    ("scope", "pids"),
    [
        (Scope(include_namespaces=["team-*"]), {10}),
        (Scope(exclude_namespaces=["team-a"]), {11, 12}),
        (Scope(include_partitions=["h100"]), {11}),
        (Scope(exclude_partitions=["h100"], exclude_users=["54321"]), {10}),
        (Scope(include_users=["root"], exclude_namespaces=["*"]), {11}),
    ],
)
def test_scope(tmp_path, scope, pids):
    machine = Machine(tmp_path, scope=scope)
    machine.start(10, **pod("a-worker-0", torch_variables(0)))
    machine.start(11, variables=SLURM | {"SLURM_PROCID": 0})
    machine.start(12, variables=torch_variables(0), uid=54321)
    assert set(machine.scan()) == pids
