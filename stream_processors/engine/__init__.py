"""Batches in, results out: plain Python and NumPy, with no I/O and no wall clock."""

from stream_processors.engine.engine import Engine
from stream_processors.engine.evaluators.base import Result

__all__ = ["Engine", "Result"]
