"""The call in which a rank waits. test_in_jobs.py has DDP's calls, and test_device.py has NCCL's."""

import linecache

import pytest

from rankwatch.v1 import events_pb2 as events
from tests.edge_agent.probe.listening import JOBS, Listener, run_prefix
from tests.jobs import Job


@pytest.mark.live
def test_ranks_in_different_collectives_each_report_their_own(tmp_path, job_python):
    prefixes = dict.fromkeys(range(2), run_prefix(tmp_path))
    with (
        Job(tmp_path, script=JOBS / "mismatched.py", prefixes=prefixes, python=job_python) as job,
        Listener(tmp_path, [job.pid(0), job.pid(1)]) as listener,
    ):
        listener.until(lambda heard: any(call.seq == 2 for call in heard.waiting_calls.values()), "the calls")
        assert "_inductor" not in job.log(0)
    reducing, gathering = calls = [heard.waiting_calls["0"] for heard in listener.heard]
    assert (reducing.op, reducing.size_bytes) == (events.OP_ALL_REDUCE, 20)
    assert (gathering.op, gathering.size_bytes) == (events.OP_ALL_GATHER, 6)
    for call, name in zip(calls, ("all_reduce", "all_gather"), strict=True):
        assert f"dist.{name}(" in linecache.getline(call.location.file, call.location.line)
