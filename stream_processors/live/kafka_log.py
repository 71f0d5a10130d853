"""A partition's envelopes and checkpoints in Kafka."""

import asyncio
import contextlib
import json
import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass

from aiokafka import AIOKafkaProducer, TopicPartition
from prometheus_client import Counter

from rankwatch._internal.kafka import topics
from rankwatch._internal.kafka.consumer import Consumer
from rankwatch._internal.versions import check_version
from rankwatch.errors import FormatError, NewerFormatError
from stream_processors.live.checkpoint import Checkpoint, DamagedCheckpointError

# Half of Kafka's default limit for a message.
CHUNK_BYTES = 500_000
# A large job fills the default megabyte in 40 ms: less than a fetch takes while the engine is busy.
FETCH_BYTES = 8 << 20
_MANIFEST = b"manifest/"
_MANIFEST_VERSION = 1
# Bounds the memory that a flood of bad messages takes while their topic is slow.
_MAX_COPIES_UNDER_WAY = 64


@dataclass
class KafkaLog:
    """A `PartitionLog`. It writes a checkpoint to a compacted topic, as chunks and then a manifest.

    The chunks get new keys each time, so an interrupted write leaves the previous checkpoint whole.
    Each owner has its own manifest and deletes only what it has found or written. The checkpoint with the
    highest offset wins. So a former owner that still writes does no harm.
    """

    # The partition, both in the events topic and in the checkpoints topic.
    _number: int
    _reader: Consumer
    _producer: AIOKafkaProducer
    # Raises `OSError` once the group has given the partition to another processor.
    _commit: Callable[[int], Awaitable[object]]
    _uncopied: Counter

    def __post_init__(self) -> None:
        self._manifest_key = _MANIFEST + secrets.token_hex(8).encode()
        self._stored: set[bytes] = set()
        self._copying: set[asyncio.Task[None]] = set()

    async def read(self, start: int, stop: int) -> AsyncGenerator[tuple[int, bytes], None]:
        partition = TopicPartition(topics.EVENTS, self._number)
        async with contextlib.aclosing(self._reader.read_range(partition, start, stop)) as batches:
            async for messages in batches:
                for message in messages:
                    yield message.offset, message.value or b""

    async def end_offset(self) -> int:
        [end] = (await self._reader.end_offsets(topics.EVENTS, [self._number])).values()
        return end

    async def load_checkpoint(self) -> bytes | None:
        latest: dict[bytes, bytes] = {}
        [(partition, end)] = (await self._reader.end_offsets(topics.CHECKPOINTS, [self._number])).items()
        async for messages in self._reader.read_range(partition, 0, end):
            for message in messages:
                latest.pop(message.key, None)
                if message.key and message.value is not None:
                    latest[message.key] = message.value
        self._stored = set(latest)
        manifests = [value for key, value in latest.items() if key.startswith(_MANIFEST)]
        # Among checkpoints with the same offset, the one written last wins.
        whole = [found for manifest in reversed(manifests) if (found := _assembled(manifest, latest))]
        if manifests and not whole:
            raise DamagedCheckpointError("the checkpoint lacks a chunk or has a damaged manifest")
        return max(whole, key=lambda found: found[0])[1] if whole else None

    async def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        # The commit can safely come first: the next owner resumes from the checkpoint, not from this offset.
        await self._commit(checkpoint.next_offset)
        data, name = checkpoint.encode(), secrets.token_hex(8)
        starts = range(0, len(data), CHUNK_BYTES)
        chunks = {f"{name}/{at}".encode(): data[at : at + CHUNK_BYTES] for at in starts}
        manifest = {
            "format_version": _MANIFEST_VERSION,
            "next_offset": checkpoint.next_offset,
            "chunks": [key.decode() for key in chunks],
        }
        current = {*chunks, self._manifest_key}
        self._stored |= current
        await self._put(dict(chunks))
        await self._put({self._manifest_key: json.dumps(manifest).encode()})
        await self._put(dict.fromkeys(self._stored - current))
        self._stored = current

    async def _put(self, values: dict[bytes, bytes | None]) -> None:
        messages = ((topics.CHECKPOINTS, value, key, self._number) for key, value in values.items())
        await topics.send_all(self._producer, messages)

    def reject(self, data: bytes, reason: str) -> None:
        if len(self._copying) >= _MAX_COPIES_UNDER_WAY:
            self._uncopied.inc()
            return
        copying = asyncio.create_task(self._copy(data, reason))
        self._copying.add(copying)
        copying.add_done_callback(self._copying.discard)

    async def _copy(self, data: bytes, reason: str) -> None:
        try:
            await topics.send_rejected(self._producer, data, reason, "processor")
        except OSError:
            self._uncopied.inc()


def _assembled(manifest: bytes, chunks: dict[bytes, bytes]) -> tuple[int, bytes] | None:
    """Return a checkpoint's next offset and its content, or None if a part is missing."""
    try:
        document = json.loads(manifest)
        check_version("checkpoint's manifest", document["format_version"], _MANIFEST_VERSION)
        return int(document["next_offset"]), b"".join(chunks[key.encode()] for key in document["chunks"])
    except NewerFormatError:
        raise
    except (AttributeError, FormatError, KeyError, TypeError, ValueError):
        return None
