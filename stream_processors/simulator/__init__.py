"""Seeded synthetic jobs with planted faults, for benchmarks, tests and `rankwatch simulate`."""

from stream_processors.simulator.runs import SimulatedJob, run, simulate, watch
from stream_processors.simulator.scenario import Fault, Scenario

__all__ = ["Fault", "Scenario", "SimulatedJob", "run", "simulate", "watch"]
