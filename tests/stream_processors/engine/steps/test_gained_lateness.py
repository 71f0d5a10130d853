"""Whose doing it is when a host's next call is late."""

import numpy as np
import pytest

from rankwatch.v1.events_pb2 import Op, Timing
from stream_processors.engine.steps.gained_lateness import gained_lateness
from stream_processors.engine.steps.matching import match

# Ranks 0 and 1, and 2 and 3, are tensor groups. Ranks 0 and 2, and 1 and 3, are data groups.
WORLD, TENSOR, DATA = [0, 0, 0, 0], [1, 1, 2, 2], [3, 4, 3, 4]
MESSAGES = [5, 6, 5, 6]


def gained(*collectives, role=(0, 0, 0, 0)):
    """Each collective is its channel by rank, and when each rank queued it. MESSAGES are receives."""
    channel, start = (np.concatenate(column) for column in zip(*collectives, strict=True))
    operations = {
        "rank": np.tile(np.arange(4), len(collectives)),
        "seq": np.arange(len(collectives)).repeat(4),
        "op": np.where(np.isin(channel, MESSAGES), Op.OP_RECV, Op.OP_ALL_REDUCE),
        "size": np.zeros(len(start)),
        "channel": channel,
        "start": start + 1.0,
        "end": start + 1.0,
    }
    matched = match(operations, np.array([0.0, 100.0]), Timing.TIMING_ENQUEUE)
    return gained_lateness(operations, matched, (1, 4), np.array(role))[0].round(9).tolist()


def test_a_host_that_sleeps_gains_it_and_one_that_waits_for_its_gpu_behind_it_does_not():
    # Rank 0 sleeps. Rank 1 queues two collectives on time, and then waits for the first, which it shares.
    calls = (WORLD, [0, 0, 0, 0]), (TENSOR, [9, 1, 1, 1]), (DATA, [10, 2, 2, 2]), (WORLD, [11, 10, 3, 3])
    assert gained(*calls) == pytest.approx([8, 0, 0, 0])


def test_lateness_that_a_host_had_already_is_not_gained():
    assert gained((WORLD, [5, 0, 0, 0]), (WORLD, [6, 1, 1, 1])) == pytest.approx([0, 0, 0, 0])


def test_it_is_gained_anew_once_the_others_have_waited_for_that_host():
    assert gained((WORLD, [5, 0, 0, 0]), (WORLD, [11, 6, 6, 6])) == pytest.approx([5, 0, 0, 0])


def test_making_up_for_lateness_is_no_negative_gain():
    assert gained((WORLD, [5, 0, 0, 0]), (WORLD, [6, 6, 6, 6])) == pytest.approx([0, 0, 0, 0])


def test_stages_are_compared_each_within_itself():
    calls = (WORLD, [0, 0, 0, 0]), (TENSOR, [1, 1, 7, 5])
    assert gained(*calls, role=(0, 0, 1, 1)) == pytest.approx([0, 0, 2, 0])


def test_a_stage_that_may_be_waiting_for_a_receive_gains_nothing():
    # Rank 0 sends late. Rank 2 queues its receive and a collective on time, and then reads the loss.
    calls = (WORLD, [0, 0, 0, 0]), (MESSAGES, [9, 1, 1, 1]), (TENSOR, [10, 2, 2, 2]), (WORLD, [11, 3, 11, 3])
    assert gained(*calls, role=(0, 0, 1, 1)) == pytest.approx([8, 0, 0, 0])
