import pytest

from edge_agent.discovery import environment, table
from tests.edge_agent.discovery.machine import SPAWNED, TORCH_MAPS, torch_variables

SHELL = {"PATH": "/bin"}
OVERWRITTEN = {"environ": "\0" * 64}


@pytest.mark.parametrize(
    "launcher",
    [
        "python /opt/bin/torchrun --nproc-per-node 2 train.py",
        "python3.11 -u -W ignore -m torch.distributed.run train.py",
        "python -u -m deepspeed.launcher.launch --world_info=x train.py",
        "python /opt/bin/accelerate launch train.py",
    ],
)
def test_launchers_shells_and_data_loaders_are_not_ranks(node, launcher):
    node.start(10, launcher, torch_variables(0))
    assert node.scan() == {}
    for rank in (0, 1):
        variables = torch_variables(rank)
        node.start(20 + rank, "bash wrap.sh", variables, torch=False, parent=10)
        node.start(30 + rank, variables=variables, parent=20 + rank)
        node.start(40 + rank, variables=variables, parent=30 + rank, forked=True)
        node.start(50 + rank, SPAWNED, variables, parent=30 + rank)
    found = {pid: (rank.rank, rank.helper_pids) for pid, rank in node.scan().items()}
    assert {pid: (rank, sorted(helpers)) for pid, (rank, helpers) in found.items()} == {
        30: (0, [40, 50]),
        31: (1, [41, 51]),
    }


def test_an_unknown_launcher_gives_way_to_its_workers(node):
    node.start(10, "python my_launcher.py", torch_variables(0, size=1))
    node.start(11, variables=torch_variables(0), parent=10)
    node.start(12, variables=torch_variables(1), parent=10)
    assert node.numbers() == {11: 0, 12: 1}


def test_a_python_wrapper_gives_way_to_the_child_that_communicates(node):
    node.start(10, "python wrapper.py", torch_variables(1))
    node.start(11, variables=torch_variables(1), parent=10, group=True)
    assert node.numbers() == {11: 1}


def test_a_worker_that_outlives_its_rank_does_not_take_its_place(node):
    node.start(10, variables=torch_variables(0), start=5)
    node.start(11, variables=torch_variables(0), parent=10, forked=True, start=6)
    assert node.numbers() == {10: 0}
    node.end(10)
    node.start(11, variables=torch_variables(0), parent=1, forked=True, start=6)
    assert node.numbers() == {}
    node.start(12, variables=torch_variables(0))
    assert node.numbers(after_s=60) == {12: 0}


def test_a_reused_pid_is_a_new_incarnation_and_a_zombie_is_gone(node):
    node.start(10, "python a.py", torch_variables(0), name="a) R (b")
    first = node.scan()[10]
    assert node.scan()[10] == first
    node.start(10, "python a.py", torch_variables(0))
    assert node.scan()[10].incarnation != first.incarnation
    node.start(10, "python a.py", torch_variables(0), state="Z")
    assert node.scan() == {}


def test_a_launchers_child_is_read_again_after_exec(node):
    node.start(10, "python torchrun train.py", SHELL)
    node.start(11, "python torchrun train.py", SHELL, parent=10, forked=True, start=100_000)
    assert node.scan() == {}
    node.start(11, variables=torch_variables(1), parent=10, start=100_000, image=2)
    assert node.numbers() == {11: 1}


def test_the_environment_is_read_only_of_jobs_and_only_listed_keys_are_kept(node, monkeypatch):
    read = []
    monkeypatch.setattr(
        table, "read_environment", lambda f: read.append(f) or environment.read_environment(f)
    )
    node.start(10, "postgres", torch_variables(0), torch=False)
    node.start(11, variables=torch_variables(1, HF_TOKEN="secret"))
    assert set(node.scan()[11].environment) == set(torch_variables(1))
    assert read == [f"{node.proc}/11"]


@pytest.mark.parametrize(("rank", "size"), [("", 2), ("x", 2), (-1, 2), (2, 2), (0, 10**9), ("9" * 5000, 2)])
def test_an_impossible_rank_is_ignored(node, rank, size):
    node.start(10, variables=torch_variables(rank, size))
    node.start(11, variables=torch_variables(1))
    assert node.numbers() == {11: 1}


def test_an_old_process_that_loads_torch_late_is_found(node):
    node.start(10, variables=torch_variables(0), torch=False, start=0)
    assert node.scan() == {}
    (node.proc / "10/maps").write_text(TORCH_MAPS)
    stat = node.proc / "10/stat"
    stat.write_text(stat.read_text().replace(str(1 << 30), str(1 << 31)))
    assert node.numbers(after_s=30) == {10: 0}


def test_spawned_workers_are_numbered_by_start_order_even_if_a_later_one_is_ready_first(node):
    node.start(10, variables=SHELL)
    node.start(11, "python -c resource_tracker", SHELL, torch=False, parent=10)
    node.start(12, SPAWNED, SHELL, parent=10)
    node.start(13, SPAWNED, SHELL, parent=10)
    assert node.scan([13]) == {}
    ranks = node.scan([12, 13])
    assert {pid: rank.rank for pid, rank in ranks.items()} == {12: 0, 13: 1}
    assert ranks[12].job == ranks[13].job
    node.end(12)
    assert node.numbers([13]) == {13: 1}


def test_a_sibling_that_never_works_holds_the_others_up_only_briefly(node):
    node.start(10, variables=SHELL)
    node.start(11, SPAWNED, SHELL, parent=10)
    node.start(12, SPAWNED, SHELL, parent=10, group=True)
    assert node.numbers() == {}
    assert node.numbers(after_s=10) == {12: 0}


def test_workers_spawned_under_one_rank_for_each_node_get_global_ranks(node):
    node.start(10, variables=torch_variables(1))
    for pid in (11, 12):
        node.start(pid, SPAWNED, torch_variables(1), parent=10, group=True)
    ranks = node.scan()
    assert {pid: (rank.rank, rank.job.world_size) for pid, rank in ranks.items()} == {11: (2, 4), 12: (3, 4)}


def test_a_script_that_starts_its_own_peers_is_their_rank_zero(node):
    node.start(10, variables=SHELL, group=True)
    node.start(11, variables=SHELL | {"LOCAL_RANK": 1, "WORLD_SIZE": 2}, parent=10, group=True)
    ranks = node.scan()
    assert [(rank.rank, rank.job) for rank in ranks.values()] == [(0, ranks[10].job), (1, ranks[10].job)]


def test_a_servers_workers_are_ordered_by_title_and_its_other_processes_are_not_ranks(node):
    node.start(10, "python /opt/bin/vllm serve model", SHELL)
    node.start(11, "VLLM::EngineCore", parent=10, group=True)
    for pid, place in {12: "PP1_TP0", 13: "PP0_TP1", 14: "PP1_TP1", 15: "PP0_TP0"}.items():
        node.start(pid, f"VLLM::Worker_{place}", parent=11)
    ranks = node.scan()
    assert {pid: rank.rank for pid, rank in ranks.items()} == {15: 0, 13: 1, 12: 2, 14: 3}
    assert len({rank.job for rank in ranks.values()}) == 1
    assert ranks[12].job.name.startswith("root/vllm-")


def test_any_other_tree_that_holds_gpu_memory_is_a_job(node):
    node.start(5, "bash", SHELL, torch=False)
    for pid in (10, 11):
        node.start(pid, "./gpu_burn", SHELL, torch=False, parent=5, age_s=900)
    node.start(12, "./gpu_burn", SHELL, torch=False, parent=11, forked=True)
    node.start(13, "python notebook.py", SHELL, parent=5)
    assert node.scan() == {}
    ranks = node.scan([10, 11, 12, 4_000_000])
    assert {pid: rank.helper_pids for pid, rank in ranks.items()} == {10: (), 11: (12,)}
    assert ranks[10].job.id != ranks[11].job.id


def test_spawned_workers_with_unknown_titles_are_found_without_a_gpu(node):
    node.start(10, "python serve.py", SHELL)
    node.start(11, "engine", parent=10, files=OVERWRITTEN)
    for pid in (12, 13):
        node.start(pid, "shard", parent=11, files=OVERWRITTEN)
    assert node.numbers() == {12: 0, 13: 1}


def test_programs_started_side_by_side_stay_apart_whatever_their_titles(node):
    node.start(5, "bash", SHELL, torch=False)
    node.start(6, "python notebook.py", SHELL)
    for pid in (10, 11):
        node.start(pid, "ray::Trainer", parent=5, files=OVERWRITTEN)
        node.start(pid + 2, variables=SHELL, parent=6)
    assert len({rank.job.id for rank in node.scan([10, 11, 12, 13]).values()}) == 4


def test_a_parent_that_only_touched_the_gpu_is_not_one_of_its_workers(node):
    node.start(10, variables=SHELL)
    for pid in (11, 12):
        node.start(pid, SPAWNED, SHELL, parent=10, group=True)
    assert node.numbers([10, 11, 12]) == {11: 0, 12: 1}


def test_a_rank_that_runs_a_server_of_its_own_stays_the_rank(node):
    node.start(10, variables=torch_variables(1), group=True)
    node.start(11, "VLLM::Worker_TP0", parent=10, group=True, files=OVERWRITTEN)
    assert {pid: (rank.rank, rank.helper_pids) for pid, rank in node.scan().items()} == {10: (1, (11,))}


def test_torchruns_workers_are_found_after_a_title_has_erased_their_rank(node):
    node.start(10, "python torchrun train.py", SHELL)
    for pid in (11, 12):
        node.start(pid, "my-run", parent=10, group=True, files=OVERWRITTEN)
    assert node.numbers() == {11: 0, 12: 1}


def test_a_titled_worker_waits_for_those_that_come_before_it(node):
    node.start(10, "python serve.py", SHELL)
    node.start(11, "VLLM::Worker_TP1", parent=10)
    assert node.numbers() == {}
    node.start(12, "VLLM::Worker_TP0", parent=10)
    assert node.numbers() == {12: 0, 11: 1}


def test_one_jobs_huge_title_does_not_hide_the_others(node):
    node.start(10, "VLLM::Worker_TP" + "1" * 5000)
    node.start(11, variables=torch_variables(1))
    assert node.numbers() == {11: 1}


def test_sglangs_titles_with_attention_and_expert_places_are_ordered_by_tensor_rank(node):
    node.start(10, "python -m sglang.launch_server", SHELL)
    for pid, place in {
        11: "ATTN_CP1_MOE_DP0_TP2",
        12: "ATTN_CP0_MOE_DP1_TP1",
        13: "ATTN_CP0_MOE_DP0_TP0",
    }.items():
        node.start(pid, f"sglang::scheduler_{place}", parent=10)
    assert node.numbers() == {13: 0, 12: 1, 11: 2}


@pytest.mark.parametrize("titles", [("", "", ""), ("_TP0", "_TP1", ""), ("", "_TP1", "")])
def test_vllms_workers_keep_their_order_while_some_have_no_place_in_their_title(node, titles):
    node.start(10, "python /opt/bin/vllm serve model", SHELL)
    for pid, place in enumerate(titles, 11):
        node.start(pid, f"VLLM::Worker{place}", parent=10)
    assert node.numbers() == {11: 0, 12: 1, 13: 2}


def test_nccl_without_torch_is_found_by_its_named_threads_or_else_by_gpu_memory(node):
    for pid, thread in {10: "NCCL Service 0", 11: "all_reduce_perf"}.items():
        files = {"maps": "/usr/lib/libnccl.so.2", f"task/{pid}/comm": thread}
        node.start(pid, "./all_reduce_perf", SHELL, group=True, files=files)
    assert node.scan().keys() == {10}
    assert node.scan([10, 11]).keys() == {10, 11}


def test_nccl_conf_gives_what_the_environment_does_not_and_never_a_rank(node):
    lines = "#NCCL_IB_HCA=a\nRANK=1\nNCCL_IB_HCA==mlx5_0\nNCCL_IB_HCA=b\nNCCL_INSPECTOR_ENABLE=1"
    node.start(10, variables=torch_variables(0), files={"root/etc/nccl.conf": lines})
    node.start(11, variables=torch_variables(1, NCCL_IB_HCA="own"), files={"root/etc/nccl.conf": lines})
    keys = ("RANK", "NCCL_IB_HCA", "NCCL_INSPECTOR_ENABLE")
    assert {pid: [rank.environment[key] for key in keys] for pid, rank in node.scan().items()} == {
        10: ["0", "=mlx5_0", "1"],
        11: ["1", "own", "1"],
    }
