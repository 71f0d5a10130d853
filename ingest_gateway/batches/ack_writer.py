"""Writes responses to one agent's stream, and groups acknowledgements when the gateway is busy."""

import asyncio
import time
from typing import Any

from rankwatch.v1.ingest_pb2 import Ack, Acks, ClockReply, ConnectResponse

# Writing is half of a gateway's gRPC cost. So a busy gateway acknowledges five seconds of batches at once.
# An agent may have 32 unacknowledged. The batches are already stored, so a crash only causes repeats.
_HELD_ACKS = 8
_HELD_S = 4.5
# The limit for all agents together. A burst of clock pings costs as much as one second of an agent's batches.
_PING_BURSTS_PER_S = 64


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

    async def answer_clock_ping(self, sent_ns: int, streams: int) -> None:
        """Send the gateway's time. The more streams there are, the longer the agent must pause."""
        pause_ns = streams * 10**9 // _PING_BURSTS_PER_S
        reply = ClockReply(sent_ns=sent_ns, gateway_utc_ns=time.time_ns(), pause_ns=pause_ns)
        await self.write(ConnectResponse(clock_reply=reply))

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
