"""Real processes that wait in the ways that a paused rank does."""

import contextlib
import itertools
import sys

import psutil
import pytest

from edge_agent.collector import RankReading, Roots, Tick
from edge_agent.collectors.host.scheduler import SchedulerCollector
from rankwatch.v1 import events_pb2 as e
from rankwatch.v1 import measures_pb2 as m
from tests.edge_agent.collectors.ticks import collect, puppet, rank_of, write_tree
from tests.edge_agent.discovery.machine import stat_line
from tests.jobs import wait_until

AS_WORKER = "import os; os.write(os.open('/proc/self/comm', os.O_WRONLY), b'pt_data_worker'); "


def child(code):
    return f"import subprocess; child = subprocess.Popen([{sys.executable!r}, '-S', '-c', {code!r}])"


@contextlib.contextmanager
def paused_rank(*lines):
    """Yield a function that waits until a measure meets a condition, and returns all samples."""
    collector, times_s = SchedulerCollector(Roots()), itertools.count(0, 1000)
    with puppet() as process:
        print(*lines, sep="\n", file=process.stdin, flush=True)
        helpers = psutil.Process(process.pid).children

        def read(measure, condition):
            rank = rank_of(process.pid, helper_pids=tuple(each.pid for each in helpers(recursive=True)))
            samples = collect(collector, [rank], next(times_s))[0].ranks[rank].samples
            return measure in samples and condition(samples[measure]) and samples

        try:
            yield lambda *wanted: wait_until(lambda: read(*wanted), m.Measure.Name(wanted[0]))
        finally:
            for each in helpers(recursive=True):
                each.kill()


def test_a_rank_that_waits_for_a_child_shows_that_and_the_childs_work():
    work = "out = open('/dev/null', 'wb')\nwhile True: out.write(bytes(1 << 20))"
    with paused_rank(child(work), "child.wait()") as until:
        until(m.MEASURE_CHILD_CPU_USED_RATIO, lambda used: used > 0)
        until(m.MEASURE_IO_WRITE_BYTES_PER_S, lambda rate: rate > 1000)
        samples = until(m.MEASURE_CHILD_AGE_S, lambda age: age == 0)
    assert m.MEASURE_LOADER_CPU_USED_RATIO not in samples
    assert samples[m.MEASURE_WAITS_FOR_USER] == 0


def test_a_child_that_is_not_waited_for_shows_its_age():
    with paused_rank(child("import time; time.sleep(600)")) as until:
        assert until(m.MEASURE_CHILD_AGE_S, lambda age: age > 0)[m.MEASURE_CHILD_AGE_S] < 600
        until(m.MEASURE_WAITS_FOR_USER, bool)


@pytest.mark.parametrize(
    ("wait", "blocked"),
    [("import time; time.sleep(600)", 1), ("import select; select.poll().poll(600e3)", 0)],
)
def test_a_loader_worker_is_no_child_and_is_blocked_unless_it_polls_its_queue(wait, blocked):
    with paused_rank(child(AS_WORKER + wait), "child.wait()") as until:
        until(m.MEASURE_LOADER_CPU_USED_RATIO, lambda used: used == 0)
        assert m.MEASURE_CHILD_AGE_S not in until(
            m.MEASURE_LOADER_BLOCKED_RATIO, lambda share: share == blocked
        )


@pytest.mark.parametrize(
    "wait",
    ["select.epoll().poll()", "socket.create_server(('127.0.0.1', 0)).accept()"],
    ids=["loop", "accept"],
)
def test_a_server_waits_for_requests(wait):
    with paused_rank(f"import select, socket; {wait}") as until:
        until(m.MEASURE_WAITS_FOR_REQUESTS, bool)


def samples_in(folder, files):
    write_tree(folder, {"7/stat": stat_line(7), "8/stat": stat_line(8, "pt_data_worker", parent=7)} | files)
    collector, rank = SchedulerCollector(Roots(proc=folder)), rank_of(7, helper_pids=(8, 9))
    return [collect(collector, [rank], at_s)[0].ranks[rank].samples for at_s in (0, 1000)][-1]


@pytest.mark.parametrize(
    ("files", "on_storage"),
    [
        ({}, 0),
        ({"7/stat": stat_line(7, state="D")}, 1),
        ({"8/wchan": "request_wait_answer"}, 1),
        ({"9/stat": stat_line(9, "ffmpeg", state="D", parent=8)}, 1),
        ({"9/stat": stat_line(9, "logger", state="D", parent=7)}, 0),
    ],
)
def test_a_wait_for_storage_is_seen_while_it_lasts(tmp_path, files, on_storage):
    assert samples_in(tmp_path, files)[m.MEASURE_BLOCKED_ON_STORAGE] == on_storage


@pytest.mark.parametrize(
    ("command", "interactive"),
    [
        ("/env/bin/python3 -Xfrozen_modules=off -m ipykernel_launcher -f kernel.json", 1),
        ("python", 1),
        ("python -i train.py", 1),
        ("python /env/bin/ipython", 1),
        ("python -u train.py -i data", 0),
    ],
)
def test_a_notebook_or_a_prompt_waits_for_its_user(tmp_path, command, interactive):
    files = {"7/cmdline": command.replace(" ", "\0") + "\0"}
    assert samples_in(tmp_path, files)[m.MEASURE_WAITS_FOR_USER] == interactive


@pytest.mark.parametrize(("title", "serves"), [("VLLM::Worker_TP1", 1), ("ray::RayTrainWorker", 0)])
def test_a_servers_worker_is_known_by_its_title(tmp_path, title, serves):
    assert samples_in(tmp_path, {"7/cmdline": title + "\0"})[m.MEASURE_WAITS_FOR_REQUESTS] == serves


def test_a_rank_that_steps_is_not_read(tmp_path):
    write_tree(tmp_path, {"7/stat": stat_line(7)})
    collector, rank = SchedulerCollector(Roots(proc=tmp_path)), rank_of(7)
    for end_ns in range(0, 10**13, 10**12):
        reading = RankReading(marks=[(e.MARK_BACKWARD, end_ns)])
        collector.collect(Tick(end_ns, end_ns, {rank: reading}))
        assert m.MEASURE_BLOCKED_ON_STORAGE not in reading.samples
