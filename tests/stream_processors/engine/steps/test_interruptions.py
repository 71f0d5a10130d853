"""Regular evaluation, logging and checkpoints change neither a job's step nor the order of its stages."""

import numpy as np
import pytest

from rankwatch.v1.events_pb2 import Mark, Op
from stream_processors.engine.steps.stage_order import traffic
from stream_processors.engine.steps.step_cuts import StepCutter

# A letter is a call: S sends, R receives, B is a backward pass, and the others are collectives.
ONE_F_ONE_B = "SSSRBSRBRBRBa"
GPIPE = "SSSSRBRBRBRBa"


def calls(letters, seconds):
    return [(letter, seconds / len(letters)) for letter in letters]


def lengths(program):
    """Feed a cutter every two seconds, and return the lengths of the steps since its rule last changed."""
    letter, took = (np.array(column) for column in zip(*program, strict=True))
    start = (took * np.random.default_rng(0).normal(1, 0.02, len(took))).cumsum()
    token = np.array([ord(each) for each in letter])
    cutter, cuts = StepCutter(0), []
    for batch in np.split(np.arange(len(start)), np.flatnonzero(np.diff(start // 2)) + 1):
        passes, rows = batch[letter[batch] == "B"], batch[letter[batch] != "B"]
        operations = {"channel": 0 * rows, "token": token[rows], "p2p": np.isin(letter[rows], ["S", "R"])}
        operations |= {"start": start[rows], "end": start[rows] + 1e-4}
        cutter.add(operations, {"mark": np.full(len(passes), Mark.MARK_BACKWARD), "time": start[passes]})
        ends, changed = cutter.cuts(lambda: np.zeros(0, np.int64), final=False)
        cuts = [*([] if changed else cuts), *ends]
    return np.diff(cuts)


@pytest.mark.parametrize(
    ("step", "every", "interruption"),
    [
        (ONE_F_ONE_B, 60, calls("SSSS" * 8, 2) + calls("z", 3)),
        (ONE_F_ONE_B, 20, calls("SSSS" * 50, 8)),
        (ONE_F_ONE_B.replace("B", ""), 60, calls("SSSS" * 8, 2)),
        (GPIPE, 30, calls("SSSS" * 8, 2)),
        ("ggBgrgra", 10, calls("l", 0.001)),
        ("ggBgrgra", 3, calls("l", 0.001)),
        ("Baaa", 12, calls("ggl" * 10, 1)),
        ("gra", 15, calls("gl" * 4, 0.5) + calls("z", 0.5)),
        ("a", 12, calls("a" * 20, 0.4) + calls("a", 2)),
    ],
)
def test_the_step_is_not_the_cycle(step, every, interruption):
    found = lengths((calls(step, 0.4) * every + interruption) * 7)
    assert np.quantile(found, 0.8 if step == "a" else 0.5) == pytest.approx(0.4, rel=0.05)
    assert len(found) >= 4 * every


def test_an_evaluation_is_one_long_step_where_backward_passes_are_seen():
    found = lengths((calls("gBra", 0.4) * 100 + calls("gl" * 200, 10)) * 2)
    assert found.min() > 0.3
    assert np.count_nonzero(found > 1) == 1


@pytest.mark.parametrize("step", ["ggrra", "ggBra", ONE_F_ONE_B])
@pytest.mark.parametrize("batches", [100, 400])
def test_a_job_that_is_first_seen_during_evaluation(step, batches):
    found = lengths(calls("SS" if "S" in step else "gl", 0.1) * batches + calls(step, 0.4) * 300)
    assert np.quantile(found, [0.1, 0.9]) == pytest.approx(0.4, rel=0.05)


@pytest.mark.parametrize(
    "step",
    [
        "SSS" + "RBS" * 40 + "RBRBRBa",
        "SS" + "RBS" * 40 + "RBRB",
        "SS" + "RS" * 40 + "RRa",
        "S" * 40 + "RB" * 40 + "a",
        "SR" * 40 + "RBS" * 40 + "a",
        "B" * 16 + "a",
    ],
)
def test_a_microbatch_is_not_the_step(step):
    assert np.median(lengths(calls(step, 6) * 12)) == pytest.approx(6, rel=0.05)


def test_a_burst_of_calls_is_not_the_step():
    assert np.median(lengths((calls("a" * 20, 2.5) + calls("a", 4)) * 12)) == pytest.approx(6.5, rel=0.05)


@pytest.mark.parametrize(("first", "last"), [("SSSRSRRR", "RSRSRSRS"), ("SSSSRRRR", "RRRRSSSS")])
@pytest.mark.parametrize("steps", [0, 1, 3])
@pytest.mark.parametrize("behind", [0, 3])
def test_forward_only_traffic_does_not_turn_a_pipeline_around(first, last, steps, behind):
    sides = ("S" * 16 + first * steps, "R" * (16 + behind) + last * steps)
    rank = np.repeat([0, 1], [len(side) for side in sides])
    op = np.array([Op.OP_SEND if each == "S" else Op.OP_RECV for each in "".join(sides)])
    start = np.arange(len(rank), dtype=float)
    found = traffic({"rank": rank, "link": rank, "op": op, "start": start, "end": start + 0.1}, 2, 2)
    assert found.lead([0]) > found.lead([1])
