"""Production traces replay as they were recorded, and slow ranks that are planted in them are named."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.bench_real_traces import ONSET, STEPS, healed, planted, read_trace


@pytest.fixture(scope="module")
def traces(data):
    return {name: read_trace(data, f"straggler_{name}") for name in ("AR", "ST")}


@pytest.mark.parametrize("name", ["AR", "ST"])
def test_an_unchanged_replay_is_the_trace(traces, name):
    trace = traces[name]
    tables = (trace.recording.operations, trace.replay()[0].operations)
    recorded, replayed = (
        np.array([t.rank, t.op, t.group, t.peer, t.seq, t.start_ns, t.end_ns])[
            :, np.lexsort((t.seq, t.peer, t.group, t.op, t.rank))
        ]
        for t in tables
    )
    assert np.array_equal(recorded[:5], replayed[:5])
    assert np.abs(recorded[5:] - replayed[5:]).max() < 1000
    # That holds with wrong dependencies too. With the right ones, no transfer is negative or hides a wait.
    assert trace.transfer.min() > 0
    usual = replace(trace, transfer=np.broadcast_to(np.median(trace.transfer, axis=0), trace.work.shape))
    assert usual.replay()[1][-1] == pytest.approx(trace.replay()[1][-1], rel=0.02)


def test_healing_the_slow_worker_gains_what_the_authors_estimate(traces):
    assert traces["AR"].replay()[1][-1] / healed(traces["AR"]).replay()[1][-1] == pytest.approx(
        1.97, rel=0.05
    )


@pytest.mark.parametrize(
    ("name", "culprit"), [("AR", None), ("AR", 8), ("AR", 52), ("ST", None), ("ST", 3), ("ST", 6)]
)
def test_a_planted_rank_is_named_with_its_excess(traces, name, culprit):
    trace = (healed(traces[name]) if name == "AR" else traces[name]).extended(STEPS, np.random.default_rng(0))
    outcome = planted(trace, culprit, 0.1, ONSET)
    assert outcome.blamed["rankwatch"] == {culprit} - {None}
    assert culprit is None or outcome.excess_ratio == pytest.approx(0.1, abs=0.025)
