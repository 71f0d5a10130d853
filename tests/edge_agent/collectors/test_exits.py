"""Real processes end in every way, under each source of exits."""

import errno
import os
import resource
import signal
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from edge_agent.collector import RankReading, Roots, Tick
from edge_agent.collectors.host.exits import ExitCollector, btf, pidfds, process_status, programs, tracepoints
from edge_agent.discovery import procfs
from rankwatch.v1.events_pb2 import CollectorState
from tests.edge_agent.collectors.test_cgroup import CONTAINER, Tree
from tests.edge_agent.collectors.ticks import need_root, puppet, rank_of, write_tree
from tests.jobs import wait_until

THREAD = "import threading, time; threading.Thread(target=time.sleep, args=[999], daemon=True).start()"
NO_CORE = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
ENDS = {
    "os._exit(0)": (0, 0),
    "sys.exit(3)": (3, 0),
    "os.kill(os.getpid(), 9)": (None, 9),
    "os.kill(os.getpid(), 15)": (None, 15),
    "import ctypes; ctypes.string_at(0)": (None, 11),
}


def read(collector, process):
    now_ns = time.monotonic_ns()
    tick = Tick(now_ns - 10**9, now_ns, {rank_of(process.pid): RankReading()})
    collector.health = collector.collect(tick)
    return tick.ranks[rank_of(process.pid)]


def outcome(reading):
    return reading.exit.status if reading.exit.HasField("status") else None, reading.exit.signal


def wait_for_zombie(process):
    wait_until(lambda: procfs.read_stat(f"/proc/{process.pid}").dead, "the process to end")


def bpf_descriptors():
    return {name for name in procfs.names("/proc/self/fd") if "bpf" in procfs.link(f"/proc/self/fd/{name}")}


@pytest.fixture
def traced():
    need_root()
    with closing(ExitCollector(Roots())) as collector:
        if (health := collector.collect(Tick(0, 1, {}))).detail:
            pytest.skip(health.detail)
        yield collector


@pytest.fixture
def untraced(tmp_path):
    """As on a kernel without BTF, or without root."""
    with closing(ExitCollector(Roots(sys=tmp_path))) as collector:
        yield collector


@pytest.mark.parametrize("line", ENDS)
def test_tracepoints_give_the_status_and_time_of_a_process_that_was_reaped(traced, line):
    with puppet() as process:
        process.run(f"{THREAD}; {NO_CORE}")
        assert read(traced, process).exit is None
        before_ns = time.monotonic_ns()
        process.run(line)
        process.wait()
        after_ns = time.monotonic_ns()
        reading = read(traced, process)
    assert outcome(reading) == ENDS[line]
    assert before_ns < reading.exit.time_ns < after_ns
    assert (reading.exit.error_ns, reading.exit.stop_signal_unknown, reading.exit.was_stopped) == (
        0,
        False,
        False,
    )


def test_the_helper_of_old_kernels_reads_the_same(traced, monkeypatch):
    monkeypatch.setattr(programs, "READ_HELPERS", (100_000, 4))
    with puppet() as process:
        read(traced, process)
        if "Linux 4.17" in traced.health.detail:
            pytest.skip("this architecture no longer has the old helper")
        process.run("sys.exit(3)")
        process.wait()
        assert (outcome(reading := read(traced, process)), reading.exit.error_ns) == ((3, 0), 0)


def test_an_old_kernel_that_counts_the_map_as_locked_memory_is_traced(traced, monkeypatch):
    limits, bpf = {}, tracepoints.bpf

    def old_bpf(*arguments):
        if limits.get(resource.RLIMIT_MEMLOCK) != (resource.RLIM_INFINITY,) * 2:
            raise OSError(errno.EPERM, "Operation not permitted")
        return bpf(*arguments)

    monkeypatch.setattr(resource, "setrlimit", limits.__setitem__)
    monkeypatch.setattr(tracepoints, "bpf", old_bpf)
    with puppet() as process:
        read(traced, process)
    assert traced.health.detail == ""


def test_the_end_of_a_thread_or_a_child_is_no_exit(traced):
    with puppet() as process:
        read(traced, process)
        process.run("import threading; thread = threading.Thread(); thread.start(); thread.join()")
        process.run("os.system('exit 4')")
        assert read(traced, process).exit is None


@pytest.mark.parametrize("handler", ["lambda *_: None", "signal.SIG_IGN"])
def test_a_stop_signal_is_seen_though_the_process_goes_on(traced, handler):
    with puppet() as process, puppet() as unwatched:
        process.run(f"import signal; [signal.signal(each, {handler}) for each in (10, 15, 28)]")
        read(traced, process)
        unwatched.terminate()
        process.send_signal(signal.SIGWINCH)
        assert read(traced, process).stop_signal_ns is None
        before_ns = time.monotonic_ns()
        process.send_signal(signal.SIGUSR1)
        after_ns = time.monotonic_ns()
        reading = read(traced, process)
    assert reading.exit is None
    assert before_ns < reading.stop_signal_ns < after_ns


def test_a_process_that_is_killed_with_its_container_was_stopped(traced):
    with puppet(["unshare", "--pid", "--fork", "sh", "-c", '"$@"; exit', "sh"]) as container:
        init, process = psutil.Process(container.pid).children(recursive=True)
        read(traced, process)
        init.kill()
        container.wait()
        reading = read(traced, process)
    assert (outcome(reading), reading.exit.was_stopped) == ((None, 9), True)


@pytest.mark.parametrize(("line", "was_stopped"), [("os._exit(1)", True), ("os.kill(os.getpid(), 9)", False)])
def test_the_status_with_which_ray_ends_a_worker_is_a_stop(untraced, line, was_stopped):
    with puppet() as process:
        process.run("open('/proc/self/comm', 'wb', 0).write(b'ray::Worker')")
        read(untraced, process)
        process.run(line)
        wait_for_zombie(process)
        assert read(untraced, process).exit.was_stopped == was_stopped


def test_nothing_stays_attached_without_ranks_or_while_detached(traced):
    before = bpf_descriptors()
    with puppet() as process:
        read(traced, process)
        assert bpf_descriptors() > before
        traced.detached = True
        read(traced, process)
        assert bpf_descriptors() == before
        traced.detached = False
        read(traced, process)
    traced.collect(Tick(0, 1, {}))
    assert bpf_descriptors() == before


@pytest.mark.parametrize("line", ENDS)
@pytest.mark.parametrize("has_pidfds", [True, False])
def test_without_bpf_the_status_is_read_before_the_parent_reaps(untraced, monkeypatch, line, has_pidfds):
    monkeypatch.setattr(pidfds, "_reaped_code", lambda descriptor: None)
    if not has_pidfds:
        monkeypatch.delattr(os, "pidfd_open")
    with puppet() as process:
        process.run(f"{THREAD}; {NO_CORE}")
        assert read(untraced, process).exit is None
        before_ns = time.monotonic_ns()
        process.run(line)
        wait_for_zombie(process)
        if has_pidfds:
            wait_until(lambda: untraced._pidfds._ended, "the waiting thread")
            process.wait()
        reading = read(untraced, process)
    assert outcome(reading) == ENDS[line]
    assert reading.exit.time_ns > before_ns and reading.exit.error_ns > 0
    assert untraced.health.state == CollectorState.COLLECTOR_STATE_DEGRADED


def test_without_bpf_a_new_kernel_keeps_the_status_after_the_parent_reaps(untraced, monkeypatch):
    if tuple(map(int, os.uname().release.split(".")[:2])) < (6, 15):
        pytest.skip("this needs Linux 6.15")
    with puppet() as process:
        read(untraced, process)
        with untraced._pidfds._lock:
            process.run("sys.exit(3)")
            process.wait()
        assert outcome(read(untraced, process)) == (3, 0)


def test_a_status_that_was_missed_is_left_out_and_not_sent_as_zero(untraced, monkeypatch):
    monkeypatch.delattr(os, "pidfd_open")
    with puppet() as process:
        read(untraced, process)
        process.run("sys.exit(3)")
        process.wait()
        assert outcome(read(untraced, process)) == (None, 0)


def test_the_zero_shown_for_another_users_process_is_no_status(tmp_path):
    write_tree(tmp_path, {"7/stat": "7 (a) b) S " + "0 " * 49})
    process = process_status.find(Roots(tmp_path), 7)
    write_tree(tmp_path, {"7/stat": "7 (a) b) Z " + "0 " * 49})
    assert process_status.read(process) == (True, True, None)


@pytest.mark.parametrize(("setup", "unknown"), [("", False), ("signal.signal(15, print)", True)])
def test_without_bpf_a_handler_means_that_a_stop_signal_may_have_been_missed(untraced, setup, unknown):
    with puppet() as process:
        process.run(f"import signal; {setup}")
        read(untraced, process)
        process.run("sys.exit(1)")
        process.wait()
        assert read(untraced, process).exit.stop_signal_unknown == unknown


@pytest.mark.parametrize("data", [b"", b"not BTF" * 9, b"\x9f\xeb\1\0" + b"\x18\0\0\0" * 5])
def test_damaged_type_information_is_refused(tmp_path, data):
    Path(tmp_path, "vmlinux").write_bytes(data)
    with pytest.raises(ValueError, match=r"^it "):
        btf.field_offsets(tmp_path / "vmlinux", "task_struct", ("tgid",))


@pytest.mark.parametrize(("own_counter", "killed"), [(None, True), ("oom_kill 0\n", False)])
def test_the_hosts_oom_counter_is_used_only_if_the_cgroup_has_none(tmp_path, own_counter, killed):
    tree = Tree(tmp_path, f"0::/{CONTAINER}\n")
    tree.write("", {"cgroup.controllers": "memory"})
    tree.write(CONTAINER, {"memory.events": own_counter} if own_counter else {"memory.max": "max"})
    write_tree(tmp_path, {"proc/vmstat": "pgfault 9\noom_kill 4\n"})
    tree.read(0)
    write_tree(tmp_path, {"proc/vmstat": "pgfault 9\noom_kill 5\n", "proc/7/statm": "0 0 0"})
    assert tree.read(1).out_of_memory == killed
    assert not tree.read(9).out_of_memory
