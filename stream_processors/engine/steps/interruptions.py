"""Tells a step that evaluation, logging or checkpoints interrupt from a layer or a microbatch.

In a job that does these regularly, only the whole cycle repeats exactly. The step is a shorter pattern that
holds the training, so that what comes between its runs is something else.
"""

from collections.abc import Iterator

import numpy as np

from rankwatch._internal.model.columns import Array, Columns
from stream_processors.engine.steps.period import find_period, shortest_repeat

# Backward passes are added to a rank's operations, with this as their channel and token.
BACKWARD = -1
# A step holds this share of the training. The rest allows for start-up and for lost rows.
_MOST = 0.8
# The backward half of a pipeline's step has half of its messages, so a whole step must have clearly more.
_MOST_MESSAGES = 2 / 3
# With no backward passes or messages to go by, a cycle is taken apart only if it is too long to judge
# quickly, and only into many parts that each take longer than a layer usually does.
_LONG_CYCLE_S = 5.0
_STEPS_IN_CYCLE = 4
_SHORTEST_STEP_S = 0.1
_SHORTEST_TAIL = 8


def signatures(tokens: Array, period: int) -> Array:
    """Return a hash of each run of `period` operations. It is the same wherever in a pattern a run starts."""
    mixed = (tokens.astype(np.uint64) + np.uint64(2)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return _window_sums(mixed ^ (mixed >> np.uint64(32)), period)


def usual_signature(history: Columns, period: int) -> int:
    """Return the signature that fills the most time. If there are backward passes, it has one."""
    token, start = history["token"], history["start"]
    weight = np.diff(start[period - 1 :], append=start[-1])
    if (is_pass := token == BACKWARD).any():
        weight = weight * (_window_sums(is_pass, period) > 0)
    kinds, kind = np.unique(signatures(token, period), return_inverse=True)
    return int(kinds[np.bincount(kind, weight).argmax()])


def interrupted_step(history: Columns, channels: Array, present: int | None, found: int | None) -> int | None:
    """Return the period of a step that uses these channels, if there is a better one than `found`.

    `found` fits the whole history best, and `present` is in use.
    """
    start = history["start"]
    if found and found == present:
        return None
    cycle_s = None
    if not ((history["token"] == BACKWARD).any() or history["p2p"].any()):
        cycle_s = found and (start[-1] - start[0]) * found / len(start)
        if not cycle_s or cycle_s < _LONG_CYCLE_S:
            return None
    for period in _candidates(history, present, found):
        if cycle_s and found and period * _STEPS_IN_CYCLE > found:
            continue
        inside = _runs_of(history, period)
        if not inside.any() or not np.isin(channels, history["channel"][inside]).all():
            continue
        if _fills(start, inside, period, cycle_s) if cycle_s else _holds_training(history, inside, period):
            return period
    return None


def _candidates(history: Columns, present: int | None, found: int | None) -> Iterator[int]:
    """Yield periods to try. The present one is early, because a change drops the steps seen so far."""
    if present:
        if found and present % found == 0:
            yield found
        yield present
    periods = {found}
    if len(passes := np.flatnonzero(history["token"] == BACKWARD)) > 1:
        periods.add(int(np.bincount(np.diff(passes)).argmax()))
    # Some recent stretch lies between two interruptions.
    length = len(history["token"])
    while (length := length // 2) >= _SHORTEST_TAIL:
        periods.add(find_period(*(history[name][-length:] for name in ("token", "start", "end"))))
    yield from sorted(period for period in periods if period and period != present)


def _runs_of(history: Columns, period: int) -> Array:
    """Return which operations lie where the usual pattern of this length comes at least twice in a row."""
    token = history["token"]
    if len(token) < 2 * period:
        return np.zeros(len(token), bool)
    twice = _window_sums(token[period:] == token[:-period], period) == period
    twice &= signatures(token, period)[: len(twice)] == np.uint64(usual_signature(history, period))
    return _window_sums(np.pad(twice, 2 * period - 1), 2 * period) > 0


def _holds_training(history: Columns, inside: Array, period: int) -> bool:
    token, is_message = history["token"], history["p2p"]
    is_pass = token == BACKWARD
    if is_pass[inside].all() or is_pass[inside].sum() < _MOST * is_pass.sum():
        return False
    # Several passes in one pattern are all the microbatches of a step, however long the evaluation is.
    pattern = token[inside][:period]
    has_microbatches = np.count_nonzero(pattern[: shortest_repeat(pattern, period)] == BACKWARD) > 1
    if not has_microbatches and is_message[inside].sum() < _MOST_MESSAGES * is_message.sum():
        return False
    # Between two runs of microbatches a pipeline drains and fills, with backward passes and messages both
    # ways. Evaluation has only forward passes.
    training = [BACKWARD] if is_pass.any() else np.unique(token[inside & is_message])
    edges = np.flatnonzero(np.diff(inside))[int(not inside[0]) :] + 1
    gaps = [token[begin:end] for begin, end in zip(edges[::2], edges[1::2], strict=False)]
    # Two runs can also meet with nothing between them. That is no interruption, but a longer pattern.
    if not gaps and np.any((token[period:] != token[:-period]) & inside[period:] & inside[:-period]):
        return False
    return 2 * sum(bool(np.isin(training, gap).all()) for gap in gaps) < max(len(gaps), 1)


def _fills(start: Array, inside: Array, period: int, cycle_s: float) -> bool:
    """Tell whether a pattern fills most of a cycle. A burst of calls before a long gap does not."""
    took = np.diff(start)
    steady = inside[:-1] & (took <= cycle_s / (2 * _STEPS_IN_CYCLE))
    lengths = (start[period:] - start[:-period])[steady[: len(start) - period]]
    share = took[steady].sum() / took.sum()
    if share < 0.5 or max(share, inside.mean()) < _MOST:
        return False
    # Weighted by time, so that many short batches of evaluation do not count for much.
    return bool((lengths**2).sum() >= _SHORTEST_STEP_S * lengths.sum())


def _window_sums(values: Array, length: int) -> Array:
    total = np.pad(values.cumsum(), (1, 0))
    return np.asarray(total[length:] - total[:-length])
