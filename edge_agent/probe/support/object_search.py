"""Searches the job's objects without running any of the job's code."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

# A search holds the GIL for up to 50 ns per block. A process with Transformers loaded has 2.5 million blocks.
_MAX_BLOCKS = 6_000_000


def instances(*classes: type) -> list[Any] | None:
    """Return the objects of exactly these Python classes, or None if there are too many objects to search.

    The search misses objects that `gc.freeze` has hidden. It avoids `gc.get_objects`, which also returns
    tuples that other threads are still building. A second reference breaks such a tuple.
    """
    if sys.getallocatedblocks() > _MAX_BLOCKS:
        return None
    wanted = set(map(id, classes))
    return [each for each in gc.get_referrers(*classes) if id(type(each)) in wanted]


def with_subclasses(base: type) -> list[type]:
    children: list[type] = type.__subclasses__(base)
    return [base, *(each for child in children for each in with_subclasses(child))]


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object and all code objects that are defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)
