"""The probe in real CUDA and NCCL jobs, on timed GPUs."""

import json
import re
from collections import Counter
from statistics import median

import pytest

from edge_agent.attach.target import Target
from edge_agent.probe import wire
from rankwatch.v1 import events_pb2 as events
from rankwatch.v1 import measures_pb2 as measures
from tests.edge_agent.probe.listening import JOBS, Listener, run_prefix
from tests.jobs import wait_until
from tests.timed_gpu import TimedJob

pytestmark = pytest.mark.live
ON_DEVICE = events.TIMING_DEVICE_DURATION


def pids(job):
    return [job.pid(rank) for rank in range(job.ranks)]


def answers(listener, seconds):
    """Ask each rank for device times, and return what each says."""
    asked = [listener.collector.device_timing.request(rank, seconds) for rank in listener.ranks]
    listener.until(lambda _: all(answer.done() for answer in asked), "the answers")
    return [answer.result() for answer in asked]


def queues(heard):
    return {position.device_queue for position in heard.progress.values()}


def test_device_timing_shows_a_slow_gpu_and_then_a_stuck_one(tmp_path):
    prefix = run_prefix(tmp_path, "--device-timing")
    with (
        TimedJob(tmp_path, "fsdp", "--step-s", 0.2, ranks=2, prefix=prefix) as job,
        Listener(tmp_path, pids(job)) as listener,
    ):
        job.slow_gpu(1, 1.5)
        listener.until(lambda heard: len(heard.collectives(ON_DEVICE)) > 200, "device times")
        assert listener.health.state == events.COLLECTOR_STATE_OK, listener.health.detail
        healthy, slow = (heard.collectives(ON_DEVICE) for heard in listener.heard)
        numbers = sorted(number for _, number in slow)
        assert numbers == list(range(numbers[0], numbers[-1] + 1))
        both = healthy.keys() & slow.keys()
        inside_ns = [sum(rows[key].end_ns - rows[key].start_ns for key in both) for rows in (healthy, slow)]
        assert inside_ns[0] > 3 * inside_ns[1]
        queued = listener.heard[1].collectives(events.TIMING_ENQUEUE)
        assert len(shared := queued.keys() & slow.keys()) > 50
        assert all(
            (queued[key].op, queued[key].size_bytes) == (slow[key].op, slow[key].size_bytes) for key in shared
        )
        samples = listener.heard[0].samples
        allocated = samples[measures.MEASURE_GPU_ALLOCATED_BYTES][-1]
        assert 0 < allocated <= samples[measures.MEASURE_GPU_RESERVED_BYTES][-1]

        job.stuck_gpu(1)
        listener.until(lambda heard: max(queues(heard)) >= events.DEVICE_QUEUE_NOT_STARTED, "the queues")
        assert [queues(heard) for heard in listener.heard] == [
            {events.DEVICE_QUEUE_STARTED},
            {events.DEVICE_QUEUE_NOT_STARTED},
        ]
        assert all(
            each.completed < each.entered for heard in listener.heard for each in heard.progress.values()
        )
        listener.until(lambda heard: heard.waiting_calls, "the calls")
        for heard in listener.heard:
            [(group, call)] = heard.waiting_calls.items()
            assert call.seq == heard.progress[group].completed + 1
            assert call.op in (events.OP_ALL_GATHER, events.OP_REDUCE_SCATTER, events.OP_ALL_REDUCE)
            assert call.size_bytes > 0
        for rank in range(2):
            waits = [call.function for call in job.gpus.syncs(rank) if call.thread_name == wire.THREAD_NAME]
            assert waits in ([], ["cudaHostAlloc"])


def test_a_pipeline_that_calls_the_autograd_engine_itself(tmp_path):
    with (
        TimedJob(tmp_path, "batched_pipeline", "--step-s", 0.2, ranks=2, prefix=run_prefix(tmp_path)) as job,
        Listener(tmp_path, pids(job)) as listener,
    ):
        listener.until(lambda heard: len(heard.times_of(events.MARK_STEP)) > 5, "steps")
        for heard in listener.heard:
            first, *_, last = steps = heard.times_of(events.MARK_STEP)
            passes = [each for each in heard.times_of(events.MARK_BACKWARD) if first < each < last]
            assert len(passes) >= 2 * (len(steps) - 1) and len(passes) % (len(steps) - 1) == 0
            assert not heard.collectives(ON_DEVICE)

        assert answers(listener, 60) == ["", ""]

        def messages(heard):
            return [row for row in heard.rows if row.membership.timing == ON_DEVICE and row.peer >= 0]

        listener.until(lambda heard: len(messages(heard)) > 20, "timed sends and receives")
        for rank, heard in enumerate(listener.heard):
            kinds = Counter((row.op, row.peer, row.seq) for row in messages(heard))
            assert kinds.keys() == {(events.OP_SEND, 1 - rank, -1), (events.OP_RECV, 1 - rank, -1)}


def test_timing_never_waits_for_the_gpu_or_breaks_a_capture(tmp_path):
    prefix = run_prefix(tmp_path, "--device-timing")
    with (
        TimedJob(tmp_path, JOBS / "graph_captures.py", ranks=1, prefix=prefix) as job,
        Listener(tmp_path, pids(job)) as listener,
    ):

        def has_enough(heard):
            assert job.running(), job.log(0)
            return len(heard.collectives(ON_DEVICE)) > 50 and heard.samples[measures.MEASURE_LOSS]

        listener.until(has_enough, "device times and the loss")
        assert job.gpus.capture_breaks(0) == []
        assert listener.heard[0].times_of(events.MARK_GRAPH_LAUNCH)


def test_reading_the_flight_recorder_brings_on_no_full_garbage_collection(tmp_path):
    with TimedJob(tmp_path, JOBS / "many_dumps.py", ranks=1) as job:
        wait_until(lambda: not job.running(), "the job to end")
        counts = {name: int(count) for name, count in re.findall(r"(\w+)=(\d+)", job.log(0))}
        assert "Error" not in job.log(0)
    assert (counts["dumps"], counts["full"]) == (30, 0)
    assert counts["timed"] > 1000 and counts["middle"] <= 3


def test_a_running_job_is_timed_for_a_while_by_a_probe_that_then_leaves(tmp_path):
    with (
        TimedJob(tmp_path, "tensor_parallel", "--step-s", 0.1, ranks=2) as job,
        Listener(tmp_path, pids(job)) as listener,
    ):
        job.wait_for_steps(3)
        assert answers(listener, 3) == ["", ""]
        listener.until(lambda _: not any(Target(pid).has_probe() for pid in pids(job)), "the probes to leave")
        for heard in listener.heard:
            # DTensor's collectives come from C++. Nothing else is reported, so the job's other feed goes on.
            assert {row.membership.timing for row in heard.rows} == {ON_DEVICE}
            assert median(row.end_ns - row.start_ns for row in heard.rows) > 0
            assert not (heard.marks or heard.progress or any(heard.partial))
        job.wait_for_steps(3)

        assert answers(listener, 600) == ["", ""]
        listener.collector.detached = True
        listener.tick()
        wait_until(lambda: not any(Target(pid).has_probe() for pid in pids(job)), "the probes to leave")


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("TORCH_FR_BUFFER_SIZE", "0", "Flight Recorder is off"),
        ("TORCH_NCCL_BLOCKING_WAIT", "1", "BLOCKING_WAIT"),
    ],
)
def test_a_job_that_cannot_be_timed_says_why(tmp_path, variable, value, cause):
    with (
        TimedJob(tmp_path, "ddp", "--step-s", 0.05, ranks=1, environment={variable: value}) as job,
        Listener(tmp_path, pids(job)) as listener,
    ):
        job.wait_for_steps(5)
        [answer] = answers(listener, 5)
        assert cause in answer
        assert cause in listener.health.detail


def test_no_call_is_made_that_could_hang_the_job(tmp_path):
    with TimedJob(tmp_path, JOBS / "refusals.py", ranks=1) as job:
        wait_until(lambda: not job.running(), "the job to end")
        seen = json.loads(re.search(r"^seen (.*)", job.log(0), re.MULTILINE)[1])
    assert (seen["cuda"]["dumps"], seen["cuda"]["refusal"]) == (2, "")
    assert seen["rocm"]["calls"] == 0 and "ROCm" in seen["rocm"]["refusal"]
    assert seen["ncclx"]["calls"] == 1 and "each communicator" in seen["ncclx"]["refusal"]
    # The allocator's lock can be held for as long as the GPU hangs, and asking holds the GIL.
    assert seen["askers"] == ["MainThread"]
    assert seen["gauges"]["gpu_allocated_bytes"] > 0
