"""What is seen and not watched, and the processes that `--watch` names."""

import json
from types import SimpleNamespace

import pytest

from edge_agent.discovery.naming import Watch
from edge_agent.discovery.scope import Scope
from rankwatch._internal.model.limits import MAX_UNWATCHED
from rankwatch.errors import RankwatchError
from rankwatch_cli.main import run
from tests.edge_agent.collectors.ticks import MAP_TORCH, puppet, write_tree
from tests.edge_agent.discovery.machine import SPAWNED, Machine, torch_variables
from tests.edge_agent.discovery.test_identity import pod
from tests.edge_agent.discovery.test_placement import held_machine

SHELL = {"PATH": "/bin"}


def reasons(machine, gpu_pids=()):
    machine.scan(gpu_pids)
    return {each.pid: each.reason for each in machine.discovery.unwatched}


def test_each_process_that_is_left_out_has_its_own_reason(tmp_path):
    node = held_machine(tmp_path, scope=Scope(exclude_users=["54321"]))
    node.start(10, "python serve.py", SHELL)
    node.start(11, SPAWNED, SHELL, parent=10)
    node.start(20, variables=SHELL, group=True, uid=54321)
    node.start(30, variables=SHELL, group=True, torch=False, uid=7)
    node.start(40, variables=SHELL, group=True)
    node.start(50, "postgres", torch=False)
    assert 99 not in reasons(node, [99])
    found = reasons(node, [99])
    expected = {
        10: "`--watch 10`",
        20: "`--exclude-user`",
        30: "may not read",
        40: "not known",
        99: "hostPID",
    }
    assert found.keys() == expected.keys()
    assert all(words in found[pid] for pid, words in expected.items())
    # Nothing may attach to a process that a flag leaves out.
    assert [rank.pid for rank in node.discovery.pending] == [40]
    for pid in (10, 11, 20, 30, 40):
        node.end(pid)
    assert reasons(node) == {}


def test_the_launcher_and_helpers_of_a_job_are_not_listed_until_they_outlive_it(node):
    node.start(9, "python torchrun train.py", SHELL)
    node.start(10, variables=torch_variables(0), parent=9)
    node.start(11, variables=torch_variables(0), parent=10, forked=True, start=6)
    assert reasons(node) == {}
    node.end(10)
    node.start(11, variables=torch_variables(0), parent=1, forked=True, start=6)
    assert "a rank that has ended" in reasons(node, [11])[11]


def test_a_pod_that_is_not_listed_or_not_annotated(tmp_path):
    node = Machine(tmp_path, pods=SimpleNamespace(pods={}, annotated_only=True))
    node.start(10, **pod("a-worker-0", torch_variables(0)))
    assert "API server" in reasons(node)[10]
    node.scan(after_s=11)
    assert "profiling-enabled" in reasons(node)[10]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("python serve.py --token secret", "serve.py"),
        ("python -uc secret", "python"),
        ("python - secret", "python"),
        ("python -mserve secret", "serve"),
        ("/opt/a\x1b secret", "a?"),
    ],
)
def test_no_argument_is_sent(node, command, name):
    node.start(10, command, SHELL)
    node.scan()
    assert [(each.name, each.user) for each in node.discovery.unwatched] == [(name, "root")]


def test_the_list_fits_a_batch_and_keeps_gpu_users(tmp_path):
    node = Machine(tmp_path, scope=Scope(include_users=["alice"]))
    for pid in range(10, 100):
        node.start(pid, variables=SHELL)
    found = reasons(node, [99])
    assert len(found) == MAX_UNWATCHED
    assert "--include-user" in found[99]


def test_nothing_outside_the_tree_is_listed(tmp_path):
    write_tree(tmp_path, {"10/task/10/children": ""})
    node = Machine(tmp_path, only_tree=10, scope=Scope(watches=[Watch("train.py"), Watch("11")]))
    node.start(10, "python serve.py", SHELL)
    node.start(11, variables=SHELL, age_s=5)
    assert [reasons(node, [11, 99]).keys() for _ in range(2)] == [{10}, {10}]
    assert node.scan() == {}
    assert node.discovery.health().detail == "--watch 11: the agent sees no such process"


def watching(folder, *values):
    return Machine(folder, scope=Scope(watches=[Watch.parse(value) for value in values]))


@pytest.mark.parametrize(
    ("value", "name"),
    [("11", "serve"), ("serve.py", "serve"), ("api=*serve.py --port=80*", "api"), ("chat.v2=11", "chat.v2")],
)
def test_a_named_server_is_a_job_of_one_rank_and_its_workers_are_its_helpers(tmp_path, value, name):
    node = watching(tmp_path, value)
    old = {"variables": SHELL, "torch": False, "age_s": 9}
    node.start(10, "bash -c python serve.py --port=80", **old)
    node.start(11, "python serve.py --port=80", parent=10, **old)
    node.start(12, "python serve.py --port=80", parent=11, forked=True, **old)
    node.start(13, f"python -m edge_agent --watch={value}", **old)
    node.start(14, "grep serve.py --port=80", torch=False)
    (rank,) = node.scan().values()
    assert (rank.pid, rank.rank, rank.helper_pids) == (11, 0, (12,))
    assert rank.job.name == f"root/{name}-{rank.job.id[:6]}"
    assert node.discovery.unwatched == []


def test_a_named_server_that_restarts_stays_one_job_and_its_replicas_do_not(tmp_path):
    node = watching(tmp_path, "tritonserver")
    for pid in (10, 11):
        node.start(pid, "/bin/tritonserver", SHELL, torch=False, age_s=9)
    before = node.scan()
    assert before[10].job != before[11].job
    node.end(10)
    node.scan()
    node.start(12, "/bin/tritonserver", SHELL, torch=False, parent=7)
    assert node.scan(after_s=3)[12].job == before[10].job


def test_a_named_pid_is_not_followed_to_the_next_process_that_gets_it(tmp_path):
    node = watching(tmp_path, "10")
    node.start(10, "server", SHELL, torch=False)
    assert node.numbers() == {10: 0}
    node.start(10, "server", SHELL, torch=False)
    assert node.numbers() == {}


def test_naming_a_job_that_is_found_anyway_adds_no_rank(tmp_path):
    node = watching(tmp_path, "*.py")
    node.start(10, "python start.py", SHELL, torch=False, age_s=9)
    node.start(11, variables=torch_variables(1), parent=10, age_s=9)
    node.start(12, "python upload.py", SHELL, torch=False, parent=11, age_s=9)
    assert node.numbers() == {11: 1}


@pytest.mark.parametrize("value", ["", "*", "api=", "0"])
def test_a_value_that_names_nothing_or_everything_is_refused(value):
    with pytest.raises(RankwatchError, match="--watch"):
        Watch.parse(value)


def test_doctor_lists_a_real_process_until_it_is_named(tmp_path, capsys):
    with puppet() as process:
        process.run(MAP_TORCH)
        flags = ["doctor", "--only-tree", str(process.pid), "--data-dir", str(tmp_path)]
        run(flags)
        assert f"PID {process.pid}" in capsys.readouterr().out.partition("Seen but not watched")[2]
        run([*flags, "--json", "--watch", f"api={process.pid}"])
    answer = json.loads(capsys.readouterr().out)
    assert answer["unwatched"] == []
    assert "/api-" in answer["checks"][0]["detail"]
