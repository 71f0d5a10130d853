"""Pauses between attempts to reach a server."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable

_log = logging.getLogger(__name__)

# An attempt that lasts this long before it fails, such as a read loop, starts again from the shortest pause.
_WORKED_S = 60.0


class Backoff:
    """Exponential backoff with jitter, so that a fleet does not reconnect all at once."""

    def __init__(self, first_s: float = 0.25, longest_s: float = 5.0) -> None:
        self._first_s = self._next_s = first_s
        self._longest_s = longest_s

    async def wait(self) -> None:
        pause_s, self._next_s = self._next_s, min(2 * self._next_s, self._longest_s)
        await asyncio.sleep(pause_s * random.uniform(0.5, 1))

    def reset(self) -> None:
        """Go back to the shortest pause, after a success."""
        self._next_s = self._first_s


async def retry(action: Callable[[], Awaitable[object]], consequence: str, *errors: type[Exception]) -> None:
    """Call the action until it returns. After one of `errors`, by default `OSError`, log and pause."""
    backoff, errors = Backoff(), errors or (OSError,)
    while True:
        began_s = time.monotonic()
        try:
            await action()
            return
        except errors as error:
            # Services limit repeated warnings by their line in the source, so name the caller's line.
            _log.warning("%s. %s", str(error).rstrip("."), consequence, stacklevel=2)
        if time.monotonic() - began_s > _WORKED_S:
            backoff.reset()
        await backoff.wait()
