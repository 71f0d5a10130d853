"""How each rank ended."""

from edge_agent.collector import Collector, Health, Roots, Tick
from edge_agent.discovery import procfs
from rankwatch.v1.events_pb2 import Exit


class ExitCollector(Collector):
    name = "exits"

    def __init__(self, roots: Roots) -> None:
        self._proc = roots.proc

    def collect(self, tick: Tick) -> Health:
        for rank, reading in tick.ranks.items():
            if not procfs.read_text(f"{self._proc}/{rank.pid}/cmdline"):
                reading.exit = Exit(time_ns=tick.end_ns)
        return Health()
