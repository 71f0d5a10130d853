"""Finds the loop in a sequence of names, for recordings that have no step markers."""

import numpy as np

from rankwatch._internal.model.columns import Array

# Two similar halves are often no loop: they may be forward and backward, or a warm-up and a run.
_MIN_REPEATS = 3
# The loop must be most of the recording, or it is a loop inside one step, such as a model's layers.
_MIN_COVERAGE = 0.7
# A shorter period is the step only if it contains nearly all the names. Logging in every tenth step adds few
# names, whereas one layer of a model lacks many.
_MIN_NAME_SHARE = 0.9
# Only this many of the rarest names are tried. They mark the longest periods, which include the step.
_MAX_CANDIDATES = 16
# A period of one or two calls is a loop inside an operator or an optimizer.
_MIN_PERIOD = 3


def find_repeats(names: Array) -> Array:
    """Return the index where each iteration starts, then the end of the last. Empty if there is no loop."""
    distinct, first, counts = np.unique(names, return_index=True, return_counts=True)
    best = np.zeros(0, np.int64)
    for count in np.unique(counts[counts >= _MIN_REPEATS])[:_MAX_CANDIDATES].tolist():
        anchor = distinct[counts == count][first[counts == count].argmin()]
        starts = np.flatnonzero(names == anchor)
        lengths = np.diff(starts)
        length = int(np.sort(lengths)[(len(lengths) - 1) // 2])
        whole = starts[:-1][lengths == length]
        iterations = names[whole[:, None] + np.arange(length)]
        typical = iterations[len(iterations) // 2]
        alike = whole[(iterations == typical).all(axis=1)]
        if length < _MIN_PERIOD or count * length < _MIN_COVERAGE * len(names):
            continue
        best_names = len(np.unique(names[best[0] : best[-1]])) if len(best) else 0
        if len(alike) < max(2, len(lengths) / 2) or len(np.unique(typical)) < _MIN_NAME_SHARE * best_names:
            continue
        # `starts` may lie inside the iterations, so move them back over names that always come before.
        lead, max_lead = 0, min(starts[0], lengths.min() - 1)
        while lead < max_lead and (names[starts - lead - 1] == typical[-lead - 1]).all():
            lead += 1
        best = np.append(starts, min(starts[-1] + length, len(names) + lead)) - lead
    return best
