"""Limits how fast one stream may send."""

import time
from collections.abc import Callable

from rankwatch._internal.model import limits
from rankwatch._internal.model.limits import LimitError


class RateLimiter:
    """A token bucket each for messages and bytes, counted in seconds of sending at the limit."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # The time at which everything so far would have been sent, at exactly the allowed rate.
        self._messages_until_s = self._bytes_until_s = clock()

    def spend(self, size: int, messages: int = 1) -> None:
        """Count some messages and their bytes, and raise `LimitError` if they are too many."""
        now_s = self._clock()
        self._messages_until_s = max(self._messages_until_s, now_s) + messages / limits.MAX_MESSAGES_PER_S
        self._bytes_until_s = max(self._bytes_until_s, now_s) + size / limits.MAX_BYTES_PER_S
        if max(self._messages_until_s, self._bytes_until_s) > now_s + limits.BURST_S:
            raise LimitError(
                "rate",
                f"the stream sends over {limits.MAX_MESSAGES_PER_S:,} messages or "
                f"{limits.MAX_BYTES_PER_S >> 20} MiB a second: send the rest on a new one",
            )
