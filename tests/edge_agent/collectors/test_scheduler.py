import os
import time

import pytest

from edge_agent.collector import Roots
from edge_agent.collectors.host.scheduler import SchedulerCollector
from rankwatch.v1 import events_pb2 as e
from rankwatch.v1 import measures_pb2 as m
from tests.edge_agent.collectors.ticks import collect, puppet, rank_of, write_tree
from tests.edge_agent.discovery.machine import stat_line

RANK = rank_of(7, helper_pids=(8,))


def test_a_rank_that_shares_its_core_waits_in_the_run_queue():
    collector, core = SchedulerCollector(Roots()), min(os.sched_getaffinity(0))
    with puppet() as crowded, puppet() as neighbour, puppet() as idle:
        ranks = [rank_of(crowded.pid), rank_of(idle.pid)]
        for each in (crowded, neighbour):
            os.sched_setaffinity(each.pid, {core})
        print("while True: pass", file=neighbour.stdin, flush=True)
        collect(collector, ranks, time.monotonic())
        crowded.run("import time; end = time.process_time() + 0.2")
        crowded.run("while time.process_time() < end: pass")
        tick, _ = collect(collector, ranks, time.monotonic())
    busy, resting = (reading.samples for reading in tick.ranks.values())
    assert busy[m.MEASURE_RUN_QUEUE_RATIO] > busy[m.MEASURE_CPU_USED_RATIO] / 2 > 0
    assert resting[m.MEASURE_RUN_QUEUE_RATIO] < busy[m.MEASURE_RUN_QUEUE_RATIO]
    assert resting[m.MEASURE_CPU_USED_RATIO] < busy[m.MEASURE_CPU_USED_RATIO]


@pytest.mark.parametrize(("own", "helper", "expected"), [(30, 0, 0.3), (0, 80, 0.8)])
def test_the_kernels_count_of_blocked_time_is_used_where_it_is_on(tmp_path, own, helper, expected):
    collector = SchedulerCollector(Roots(proc=tmp_path))
    for second in range(12):
        files = {
            "7/stat": stat_line(7, io_ticks=own * second),
            "8/stat": stat_line(8, io_ticks=helper * second),
        }
        write_tree(tmp_path, files | {"sys/kernel/task_delayacct": 1, "7/schedstat": "0 0 0"})
        tick, health = collect(collector, [RANK], second)
    assert tick.ranks[RANK].samples[m.MEASURE_IO_WAIT_RATIO] == pytest.approx(expected)
    assert m.MEASURE_RUN_QUEUE_RATIO not in tick.ranks[RANK].samples
    assert health.state == e.COLLECTOR_STATE_OK


def test_elsewhere_blocked_time_is_sampled_and_it_says_so(tmp_path):
    collector, seen = SchedulerCollector(Roots(proc=tmp_path)), []
    for second in range(10):
        write_tree(tmp_path, {"sys/kernel/task_delayacct": 0, "7/stat": stat_line(7, state="DS"[second % 2])})
        tick, health = collect(collector, [RANK], second)
        seen.append(tick.ranks[RANK].samples.get(m.MEASURE_IO_WAIT_RATIO))
    assert seen == [None] * 9 + [0.5]
    assert "task_delayacct=1" in health.detail
