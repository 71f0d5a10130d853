"""The Kafka topics, and connecting to the cluster that holds them."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterable
from typing import Any

from aiokafka import AIOKafkaProducer, errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.errors import KafkaConnectionError, KafkaError

from rankwatch._internal.backoff import Backoff, retry
from rankwatch._internal.kafka.brokers import Brokers
from rankwatch.errors import RankwatchError

_log = logging.getLogger(__name__)

EVENTS = "rankwatch.events"
ANOMALIES = "rankwatch.anomalies"
SUMMARIES = "rankwatch.summaries"
REJECTED = "rankwatch.rejected"
CHECKPOINTS = "rankwatch.checkpoints"
ORDERS = "rankwatch.orders"
SPANS = "rankwatch.spans"
SERVICES = "rankwatch.services"

# The most processors that can share the work. For more, create `rankwatch.events` beforehand.
DEFAULT_PARTITIONS = 12
# A cluster that takes longer than this to answer is treated as unreachable.
TIMEOUT_S = 15.0
# aiokafka retries at a fixed interval, by default ten times a second.
RETRY_BACKOFF_MS = 250
_STOP_TIMEOUT_S = 5.0
_MAX_REFUSALS = 3
# Enough of a rejected message to debug it, and with its headers still within Kafka's limit.
_MAX_REJECTED_BYTES = 900_000
_REJECTED_VERSION = b"1"
_MAX_REASON_LENGTH = 1000
_HOUR_MS = 3_600_000
_DAY_MS = 24 * _HOUR_MS


class ClientRefusedError(RankwatchError):
    """Kafka answers, but does not let a client start."""


# A processor reads a whole partition when it takes over, and Kafka never compacts the newest segment.
_SMALL_SEGMENTS = {"segment.bytes": 32 << 20, "segment.ms": 600_000, "delete.retention.ms": 600_000}
# For each topic: its number of partitions (None: as many as the events topic has), and its settings.
_LAYOUTS: dict[str, tuple[int | None, dict[str, object]]] = {
    EVENTS: (None, {"retention.ms": _DAY_MS}),
    ANOMALIES: (3, {"retention.ms": 30 * _DAY_MS}),
    SUMMARIES: (None, {"retention.ms": _DAY_MS}),
    REJECTED: (1, {"retention.ms": 7 * _DAY_MS, "retention.bytes": 1 << 30}),
    ORDERS: (1, {"retention.ms": _HOUR_MS}),
    SPANS: (None, {"retention.ms": 6 * _HOUR_MS}),
    SERVICES: (3, {"retention.ms": _DAY_MS}),
    CHECKPOINTS: (None, {"cleanup.policy": "compact", **_SMALL_SEGMENTS}),
}


async def create_topics(brokers: Brokers) -> None:
    """Create the topics that are missing, with the cluster's default replication. Wait while it is down."""
    backoff, refusals = Backoff(), 0
    while True:
        try:
            await brokers.check_admission()
        except RankwatchError:
            # A broker that is starting or stopping hangs up too.
            if (refusals := refusals + 1) == _MAX_REFUSALS:
                raise
        else:
            refusals = 0
            try:
                return await _create_missing(brokers)
            except (KafkaConnectionError, OSError):
                advice = "Check --kafka, or start a local one with `rankwatch stack up`."
                _log.warning("Cannot reach Kafka at %s; waiting for it. %s", brokers, advice)
            except KafkaError as error:
                _log.warning("Kafka at %s cannot create the topics yet (%s); waiting for it.", brokers, error)
        await backoff.wait()


async def _create_missing(brokers: Brokers) -> None:
    admin = AIOKafkaAdminClient(**brokers.options(), request_timeout_ms=int(TIMEOUT_S * 1000))
    try:
        async with asyncio.timeout(2 * TIMEOUT_S):
            await admin.start()
            while missing := await _missing_topics(admin):
                await _create(admin, missing)
                # Brokers learn of a new topic a moment after the controller.
                await asyncio.sleep(0.2)
    finally:
        await admin.close()


async def _missing_topics(admin: Any) -> list[NewTopic]:
    # List all topics, because asking for one by name can create it.
    counts = {topic["topic"]: len(topic["partitions"]) for topic in await admin.describe_topics()}
    partitions = counts.get(EVENTS) or DEFAULT_PARTITIONS
    if counts.get(CHECKPOINTS, partitions) < partitions:
        raise RankwatchError(
            f"{EVENTS} has {partitions} partitions and {CHECKPOINTS} has {counts[CHECKPOINTS]}: "
            "give both the same number."
        )
    missing = []
    for name, (count, settings) in _LAYOUTS.items():
        if not counts.get(name):
            configs = {key: str(value) for key, value in settings.items()}
            topic = NewTopic(name, count or partitions, 1, topic_configs=configs)
            # For Kafka, -1 means the cluster's default. NewTopic's constructor refuses that value.
            topic.replication_factor = -1
            missing.append(topic)
    return missing


async def _create(admin: Any, topics: list[NewTopic]) -> None:
    for name, code, message in (await admin.create_topics(topics)).topic_errors:
        error = errors.for_code(code)
        # Too few brokers are up for the replication, as while a cluster starts.
        if error.retriable or error is errors.InvalidReplicationFactorError:
            raise error(message)
        if code and error is not errors.TopicAlreadyExistsError:
            raise RankwatchError(f"Kafka refused to create {name}: {message or error.__name__}.")


@contextlib.asynccontextmanager
async def connected(client: Any) -> AsyncIterator[Any]:
    """Start a producer or consumer once the cluster is up, and stop it afterwards."""
    try:
        try:
            # A client connects before it does anything else, so after that fails it can be started again.
            await retry(client.start, "Lost Kafka while starting; waiting for it.", KafkaConnectionError)
        except KafkaError as error:
            raise ClientRefusedError(f"Kafka refused a client: {error}") from error
        yield client
    finally:
        # Do not wait for a cluster that is down. During a retry, `stop` also raises a task's cancellation.
        await asyncio.gather(asyncio.wait_for(client.stop(), _STOP_TIMEOUT_S), return_exceptions=True)


@contextlib.asynccontextmanager
async def kafka_timeout(timeout_s: float = TIMEOUT_S) -> AsyncIterator[None]:
    """Raise `ConnectionError` if the calls to Kafka inside fail or take too long: some retry for ever."""
    try:
        async with asyncio.timeout(timeout_s):
            yield
    except KafkaError as error:
        raise ConnectionError(f"Kafka is unavailable ({type(error).__name__})") from error
    except TimeoutError as error:
        raise ConnectionError(f"Kafka did not answer within {timeout_s:g} s") from error


def new_producer(brokers: Brokers) -> AIOKafkaProducer:
    """Return a producer whose sends succeed only once every replica in sync has the message."""
    return AIOKafkaProducer(
        **brokers.options(),
        acks="all",
        # With idempotence, one send that expires leaves a gap in a partition's numbers, and the broker then
        # refuses every later one. aiokafka keeps the order without it, and all readers drop repeats.
        enable_idempotence=False,
        retry_backoff_ms=RETRY_BACKOFF_MS,
        max_batch_size=256 << 10,
        request_timeout_ms=int(TIMEOUT_S * 1000),
    )


async def send_all(producer: AIOKafkaProducer, messages: Iterable[tuple[Any, ...]]) -> None:
    """Return once Kafka has every (topic, value, key[, partition]). Raise `OSError` while it is down."""
    async with kafka_timeout():
        await asyncio.gather(*[await producer.send(*message) for message in messages])


async def send_rejected(producer: AIOKafkaProducer, data: bytes, reason: str, source: str) -> None:
    """Keep a message that could not be used, with the reason in its headers."""
    headers = [
        ("format_version", _REJECTED_VERSION),
        ("reason", reason[:_MAX_REASON_LENGTH].encode()),
        ("source", source.encode()),
    ]
    async with kafka_timeout():
        await producer.send_and_wait(REJECTED, data[:_MAX_REJECTED_BYTES], headers=headers)
