"""Validates the uploads of many streams together, which takes half the time of doing it one by one."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TypeAlias

from rankwatch._internal.model.batches import MAX_ENVELOPE_BYTES, decode_batches
from rankwatch.errors import FormatError
from rankwatch.v1.events_pb2 import Batch

# Called on the event loop with each upload, and its batch or its error. It must not block.
OnChecked: TypeAlias = Callable[[bytes, Batch | FormatError], None]


class BatchValidator:
    """Gathers uploads until they would fill an envelope, or until the first has waited long enough."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Sequence[bytes], OnChecked, asyncio.Future[None]]] = []
        self._size = 0
        self._timer: asyncio.TimerHandle | None = None

    def check(self, uploads: Sequence[bytes], take: OnChecked, wait_s: float) -> asyncio.Future[None]:
        """Return a future that is done once `take` got every upload. Cancel it to withdraw the uploads."""
        loop = asyncio.get_running_loop()
        taken: asyncio.Future[None] = loop.create_future()
        self._waiting.append((uploads, take, taken))
        self._size += sum(map(len, uploads))
        if not wait_s or self._size >= MAX_ENVELOPE_BYTES:
            self._run()
        elif self._timer is None:
            self._timer = loop.call_later(wait_s, self._run)
        return taken

    def _run(self) -> None:
        if self._timer:
            self._timer.cancel()
        waiting = [each for each in self._waiting if not each[2].cancelled()]
        self._waiting, self._size, self._timer = [], 0, None
        try:
            outcomes = decode_batches([data for uploads, _, _ in waiting for data in uploads])
            for uploads, take, taken in waiting:
                for data in uploads:
                    take(data, next(outcomes))
                taken.set_result(None)
        except Exception as error:
            # Fail the streams, so that their agents send again. Otherwise the agents would wait for ever.
            for _, _, taken in waiting:
                if not taken.done():
                    taken.set_exception(error)
