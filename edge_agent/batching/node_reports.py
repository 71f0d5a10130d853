"""Decides when the node's own batch is sent, and merges the ticks until then."""

from collections.abc import Sequence
from dataclasses import replace

from edge_agent.collector import DeviceReading, Tick
from edge_agent.support.clock import NS_PER_S
from rankwatch._internal.model.batches import NODE_BATCH_PERIOD_S
from rankwatch.v1.events_pb2 import CollectorHealth

# Half a second early, because ticks are not exactly one second long.
_DUE_NS = NODE_BATCH_PERIOD_S * NS_PER_S - NS_PER_S // 2


class NodeReports:
    """After a change, reports at every tick for a while: the engine judges a batch only after later ones."""

    def __init__(self) -> None:
        self._start_ns: int | None = None
        self._changed_ns = 0
        self._state: object = None
        self._readings: dict[str, DeviceReading] = {}

    def add(self, tick: Tick, health: Sequence[CollectorHealth]) -> Tick | None:
        """Add a tick. If a report is due, return all ticks since the last report, merged into one."""
        start_ns = tick.start_ns if self._start_ns is None else self._start_ns
        jobs = {rank.job.id for rank in tick.ranks}
        state = (set(tick.devices), jobs, [(each.name, each.state) for each in health])
        if state != self._state or any(reading.events for reading in tick.devices.values()):
            self._state, self._changed_ns = state, tick.end_ns
        readings = dict(tick.devices)
        # Some measures are not read in every tick.
        for name in readings.keys() & self._readings.keys():
            samples = self._readings[name].samples | readings[name].samples
            readings[name] = replace(readings[name], samples=samples)
        if tick.end_ns - start_ns < _DUE_NS < tick.end_ns - self._changed_ns:
            self._start_ns, self._readings = start_ns, readings
            return None
        self._start_ns, self._readings = None, {}
        return replace(tick, start_ns=start_ns, devices=readings)
