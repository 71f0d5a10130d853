"""Writing to one agent's stream."""

import asyncio
from typing import Any

from rankwatch.v1.ingest_pb2 import Ack, Acks, ConnectResponse

# Half of what gRPC costs a gateway is writing. So a busy one answers five seconds' batches at once, which an
# agent's window of 32 leaves room for. They are stored by then: a crash only makes the agent repeat them.
_HELD_ACKS = 8
_HELD_S = 4.5


class ResponseWriter:
    """Writes one response at a time. Any task may call it."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._writing = asyncio.Lock()
        self._held: list[Ack] = []
        self._release: asyncio.Event | None = None

    async def write(self, response: ConnectResponse) -> None:
        """Return once gRPC has taken the response."""
        async with self._writing:
            await self._context.write(response)

    async def acknowledge(self, acks: list[Ack], *, may_wait: bool) -> None:
        """Write acknowledgements, or hand them to an earlier call that is waiting for more."""
        self._held += acks
        urgent = not may_wait or len(self._held) >= _HELD_ACKS
        if self._release:
            if urgent:
                self._release.set()
            return
        if not urgent:
            self._release = release = asyncio.Event()
            timer = asyncio.get_running_loop().call_later(_HELD_S, release.set)
            try:
                await release.wait()
            finally:
                timer.cancel()
                self._release = None
        held, self._held = self._held, []
        await self.write(ConnectResponse(acks=Acks(acks=held)))
