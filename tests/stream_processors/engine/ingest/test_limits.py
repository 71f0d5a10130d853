"""Limits on a job and on a partition. Each is lowered, so that little input goes past it."""

import pytest

from rankwatch._internal.model.limits import LimitError
from rankwatch.v1.events_pb2 import Batch, Job
from stream_processors.engine import Engine, engine
from stream_processors.engine.evaluators import job as evaluator
from stream_processors.engine.ingest import topology
from stream_processors.simulator import Scenario, simulate
from tests.stream_processors.engine.feeding import feed, incidents, job_summaries

HOUR_NS = 3600 * 10**9


def batch(job, node):
    return Batch(node=node, job=job and Job(id=job, name=job))


@pytest.mark.parametrize(
    ("module", "setting", "batches", "reason"),
    [
        (engine, "MAX_JOBS_PER_PARTITION", [batch(job, "n") for job in "abc"], "partition has 3 jobs"),
        (engine, "MAX_NODES_PER_PARTITION", [batch(None, node) for node in "abc"], "partition has 3 nodes"),
        (evaluator, "MAX_NODES_PER_JOB", [batch("j", node) for node in "abc"], "job has 3 nodes"),
    ],
)
def test_one_too_many_is_refused_until_there_is_room(monkeypatch, module, setting, batches, reason):
    monkeypatch.setattr(module, setting, 2)
    *admitted, extra = batches
    evaluation = Engine()
    feed(admitted, evaluation, finish=False)
    keys = evaluation.keys()
    with pytest.raises(LimitError, match=f"{reason} and the limit is 2"):
        evaluation.ingest(extra, 0)
    feed(admitted, evaluation, finish=False)
    assert evaluation.keys() == keys
    evaluation.advance(HOUR_NS)
    evaluation.ingest(extra, HOUR_NS)
    assert len(evaluation.keys()) == 1


@pytest.mark.parametrize(("setting", "most"), [("MAX_GROUPS_PER_JOB", 3), ("MAX_MEMBERSHIPS_PER_JOB", 10)])
def test_groups_past_the_limit_are_dropped_counted_and_named(monkeypatch, setting, most):
    monkeypatch.setattr(topology, setting, most)
    results = feed(simulate(Scenario(layout="tensor", steps=20)))
    summary = job_summaries(results)[-1]
    assert summary.dropped_events > 0
    assert any("operations in the rest are dropped" in warning for warning in summary.warnings)
    assert incidents(results) == []
