"""Seeded synthetic jobs with planted faults, for benchmarks, tests and `rankwatch simulate`."""

from stream_processors.simulator.runs import Run, run, simulate, watch
from stream_processors.simulator.scenario import Fault, Scenario

__all__ = ["Fault", "Run", "Scenario", "run", "simulate", "watch"]
