"""A job that restarts with other ranks or nodes is judged as it is now."""

import pytest

from rankwatch._internal.model.batches import key_of
from stream_processors.engine import Engine
from stream_processors.engine.support import state_codec
from stream_processors.simulator import Fault
from tests.stream_processors.engine.dying import JOB, SECOND, Fate, deliver, dying, results_of
from tests.stream_processors.engine.feeding import feed, incidents, job_summaries, records, utc_ns, verdicts

STOPPED = Fate(0, signal=15)
SECOND_START_S = JOB.start_utc_s + 30


def attempts(before, after, *, fates=None, others=STOPPED, old_watched_s=12, **second):
    first, _ = dying(fates or {}, others, ranks=before, ranks_per_node=8, watched_s=old_watched_s)
    second = {"watched_s": 3, "ranks_per_node": 8, "start_utc_s": SECOND_START_S} | second
    return first, dying({}, ranks=after, attempt=1, **second)[0]


def joined(first, second):
    """A node reports only the new processes once they have started."""
    started = {batch.node: utc_ns(batch) for batch in reversed(second)}
    old = [batch for batch in first if utc_ns(batch) < started.get(batch.node, utc_ns(batch) + 1)]
    return sorted(old + second, key=utc_ns)


ENDS = {
    "exited": {},
    "an old agent saw them exit": {"others": Fate(0, old_agent=True)},
    "their node died": {"fates": dict.fromkeys(range(24, 32), Fate()), "old_watched_s": 2},
    "they linger": {"fates": dict.fromkeys(range(24, 32), Fate()), "old_watched_s": 200},
}


@pytest.mark.parametrize("end", ENDS)
def test_the_ranks_that_left_are_not_blamed_for_a_later_hang(end):
    first, _ = attempts(32, 24, **ENDS[end])
    hung, _ = dying(
        {}, ranks=24, ranks_per_node=8, attempt=1, absent=(11,), watched_s=190, start_utc_s=SECOND_START_S - 8
    )
    results = results_of(joined(first, hung), 1)
    assert verdicts(incidents(results)) == [("hang", [11])]
    summary = job_summaries(results)[-1]
    assert (summary.job.world_size, summary.ranks_reporting, summary.restarts) == (24, 24, 1)
    assert (summary.warnings, len(summary.clocks)) == ([], 3)
    hang = incidents(results)[0]
    assert hang.evidence["gpu_hours_lost"] == pytest.approx(24 * hang.evidence["stalled_s"] / 3600, rel=0.02)


@pytest.mark.parametrize(("before", "after"), [(32, 24), (24, 32), (16, 16)])
def test_a_straggler_is_found_in_the_new_attempt(before, after):
    rank = after - 2
    batches = joined(*attempts(before, after, steps=70, faults=(Fault("slow_gpu", (rank,), 0.4, 30),)))
    results = results_of(batches, 1)
    assert verdicts(incidents(results)) == [("straggler", [rank])]
    assert "not_seen" not in incidents(results)[0].evidence
    assert {summary.state for summary in job_summaries(results)} <= {
        "unmeasured",
        "healthy",
        "ended",
        "anomalous",
    }


def test_a_job_that_shrinks_and_grows_again_has_all_its_ranks():
    first, _ = attempts(32, 24)
    second, _ = dying({}, STOPPED, ranks=24, ranks_per_node=8, attempt=1, start_utc_s=SECOND_START_S)
    third, _ = dying({}, ranks=32, ranks_per_node=8, attempt=2, watched_s=3, start_utc_s=SECOND_START_S + 30)
    summary = job_summaries(results_of(first + second + third, 1))[-1]
    assert (summary.state, summary.ranks_reporting, summary.restarts) == ("healthy", 32, 2)


def test_a_node_that_was_replaced_is_neither_reported_nor_waited_for():
    first, second = attempts(16, 16, others=Fate(), old_watched_s=2)
    for batch in first:
        batch.partial = batch is first[-1]
    for batch in second:
        batch.node = batch.node.replace("sim-0001", "spare")
    at_s, last = [(at_s, each) for at_s, each in deliver(first + second, 0) if each.HasField("job")][-1]
    assert (last.job.warnings, [clock.node for clock in last.job.clocks]) == ([], ["sim-0000", "spare"])
    assert at_s - last.time_utc_ns / SECOND <= 2


def test_ranks_that_moved_to_an_unwatched_node_are_not_blamed():
    first, second = attempts(24, 24, uncovered_nodes=(2,), absent=(3,), watched_s=190)
    assert verdicts(incidents(results_of(first + second, 1))) == [("hang", [3])]


@pytest.mark.parametrize("after_s", [-3, 2, 5, 40])
def test_a_takeover_does_not_bring_the_ranks_back(after_s):
    batches = joined(*attempts(32, 24, absent=(11,), watched_s=190))
    results = results_of(batches, 1, takeover_at_s=SECOND_START_S + after_s)
    assert verdicts(incidents(results)) == [("hang", [11])]
    assert job_summaries(results)[-1].restarts == 1


def test_a_checkpoint_of_the_first_release_loses_the_ranks_that_had_left(monkeypatch):
    batches = joined(*attempts(32, 24, absent=(11,), watched_s=190))
    early = [batch for batch in batches if utc_ns(batch) < (SECOND_START_S + 10) * SECOND]
    key, engine, successor = key_of(batches[0]), Engine(), Engine()
    with monkeypatch.context() as patch:
        patch.setattr("stream_processors.engine.evaluators.job.follow_restart", lambda *_, **__: ())
        feed(early, engine, finish=False)
    saved = state_codec.decode(engine.checkpoint(key))
    del saved["crashes"]
    for name in ("world_size", "newest_node", "awaited", "departed"):
        del saved["members"][name]
    assert len(saved["members"]["ranks"]) == 32
    successor.restore(key, state_codec.encode(saved))
    results = feed([batch for batch in batches if utc_ns(batch) >= engine.replay_from_ns(key)], successor)
    assert {tuple(record.ranks) for record in records(results)} == {(11,)}
