"""A rank has no membership before its first call in a group. In JAX, each program starts with such a call."""

from rankwatch.v1 import events_pb2 as e
from tests.stream_processors.engine.detectors.scripted_job import ScriptedJob


def test_a_rank_that_never_makes_its_first_call_in_a_group_is_named():
    job = ScriptedJob(groups={"0": range(4), "saving": range(4)}).train()
    job.enter([0, 1, 3], "saving", e.OP_BARRIER, 0).pause(40)
    assert list(job.hang(within_s=30).ranks) == [2]
