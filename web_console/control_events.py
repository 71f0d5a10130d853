"""The console's way to the engine, which alone writes anomalies."""

import time
from collections.abc import Sequence
from typing import Protocol

from rankwatch._internal.model.batches import FORMAT_VERSION
from rankwatch.v1.events_pb2 import Envelope, Note

# The largest silence has about 8 KB, so these fit a Kafka message.
_NOTES_PER_ENVELOPE = 100


class Publish(Protocol):
    async def __call__(self, envelope: bytes, key: str | None) -> None:
        """Store an envelope for the partition of a key, or with none for all. `OSError` means try again."""


async def publish_events(publish: Publish, notes: Sequence[Note], key: str | None = None) -> None:
    """Return once the engine is sure to get the notes."""
    for first in range(0, len(notes), _NOTES_PER_ENVELOPE):
        some = notes[first : first + _NOTES_PER_ENVELOPE]
        envelope = Envelope(format_version=FORMAT_VERSION, received_utc_ns=time.time_ns(), notes=some)
        await publish(envelope.SerializeToString(), key)
