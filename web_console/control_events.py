"""Control events, which the console sends to the engine. Only the engine writes anomalies."""

import time
from collections.abc import Sequence
from typing import Protocol

from rankwatch._internal.model.batches import FORMAT_VERSION
from rankwatch.v1.events_pb2 import Envelope, Note

# The largest silence takes about 8 KB, so this many fit in one Kafka message.
_NOTES_PER_ENVELOPE = 100


class Publish(Protocol):
    async def __call__(self, envelope: bytes, key: str | None) -> None:
        """Store an envelope in the partition of `key`, or in every partition if `key` is None.

        The silence store and the diagnosis loop await this on the event loop, so it must not block. It
        returns once the envelope is stored. After an `OSError`, the caller tries again.
        """


async def publish_events(publish: Publish, notes: Sequence[Note], key: str | None = None) -> None:
    """Return once the events are stored for the engine."""
    for first in range(0, len(notes), _NOTES_PER_ENVELOPE):
        some = notes[first : first + _NOTES_PER_ENVELOPE]
        envelope = Envelope(format_version=FORMAT_VERSION, received_utc_ns=time.time_ns(), notes=some)
        await publish(envelope.SerializeToString(), key)
