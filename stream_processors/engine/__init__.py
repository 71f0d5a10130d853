"""The engine: batches go in, and anomalies and summaries come out. It has no I/O and no wall clock.

`engine.py` hands each batch to the evaluator of its job or node (`evaluators/`), which runs the stages:

`ingest/` -> `clocks/` -> `steps/` -> `state/` -> `detectors/` -> `results/`

`offline/` turns a recording into batches for the same stages. `docs/concepts/engine.md` follows one batch.
"""

from stream_processors.engine.engine import Engine
from stream_processors.engine.evaluators.base import Result

__all__ = ["Engine", "Result"]
