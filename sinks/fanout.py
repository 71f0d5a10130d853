"""Several sinks as one."""

from collections.abc import Sequence

from sinks.base import Result, Sink


class Fanout:
    """Writes to each sink in turn. If one fails, the retry repeats the write for those before it."""

    def __init__(self, sinks: Sequence[Sink]) -> None:
        self._sinks = sinks

    async def write(self, results: Sequence[Result]) -> None:
        for sink in self._sinks:
            await sink.write(results)
