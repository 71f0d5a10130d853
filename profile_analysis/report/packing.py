"""Reduces data to a size that a page can hold, however large the profile is."""

from typing import Any

import numpy as np

from profile_analysis.model.frames import StackFrame, brief, is_native, is_user_code
from profile_analysis.per_rank.stacks import CallTree
from rankwatch._internal.model.columns import Array


class Strings:
    """The page's string table. All other data refers to text by its index here."""

    # C++ templates run to kilobytes, and nobody reads past this.
    _MAX_LENGTH = 600

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def number(self, text: str) -> int:
        return self._numbers.setdefault(text[: self._MAX_LENGTH], len(self._numbers))

    def numbers(self, names: list[str], indexes: Array) -> list[int]:
        used, place = np.unique(indexes, return_inverse=True)
        return listed(np.array([self.number(names[index]) for index in used.tolist()], np.int64)[place])

    def table(self) -> list[str]:
        return list(self._numbers)


def listed(values: Array, decimals: int = 2) -> list[Any]:
    return list(np.round(values, decimals).tolist())


def largest(weights: Array, budget: int) -> Array:
    """Return a mask of the heaviest rows."""
    kept = np.zeros(len(weights), bool)
    kept[np.argsort(-weights, kind="stable")[:budget]] = True
    return kept


def downsample(values: Array, budget: int) -> Array:
    """Return the rows that draw a curve within the budget: the lowest and the highest of each stretch."""
    if len(values) <= budget:
        return np.arange(len(values))
    width = -(-2 * len(values) // budget)
    stretches = np.pad(values, (0, -len(values) % width), "edge").reshape(-1, width)
    first = np.arange(len(stretches)) * width
    rows = np.concatenate([first + stretches.argmin(1), first + stretches.argmax(1), [0, len(values) - 1]])
    return np.unique(rows.clip(max=len(values) - 1))


def pruned(tree: CallTree, weights: Array, budget: int, strings: Strings) -> tuple[dict[str, object], Array]:
    """Return the heaviest part of a tree, and for each node the new number of its nearest kept ancestor."""
    totals = weights.tolist()
    for node in range(len(totals) - 1, 0, -1):
        totals[tree.parent[node]] += totals[node]
    # A parent weighs at least as much as its child and comes first, so every kept node's parent is kept.
    kept = largest(np.array(totals), budget) & (np.array(totals) > 0)
    kept[0] = True
    number = (np.cumsum(kept) - 1).tolist()
    for node in np.flatnonzero(~kept).tolist():
        number[node] = number[tree.parent[node]]
    nodes = np.flatnonzero(kept).tolist()
    frames = [tree.frame[node] for node in nodes]
    packed: dict[str, object] = {
        "parent": [-1] + [number[tree.parent[node]] for node in nodes[1:]],
        "name": [strings.number(brief(frame)) for frame in frames],
        "kind": [_kind(frame) for frame in frames],
    }
    return packed, np.array(number)


def _kind(frame: StackFrame) -> str:
    """Return a colour class: `u` for user code, `l` for a library, `n` for native code or an operator."""
    return "u" if is_user_code(frame) else "n" if is_native(frame) or not frame.file else "l"
