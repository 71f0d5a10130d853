"""Reading the anomaly topic, for programs outside rankwatch."""

import json
import logging
from collections.abc import AsyncIterator
from typing import Any

from rankwatch.anomalies import Anomaly, from_dict
from rankwatch.errors import FormatError, NewerFormatError

_log = logging.getLogger(__name__)


async def anomalies_from_kafka(
    servers: str, *, group: str | None = None, from_start: bool = False, **options: Any
) -> AsyncIterator[Anomaly]:
    """Yield every revision on the anomaly topic. It needs the `server` extra.

    With a `group`, it resumes where it stopped. A record counts as read once the next one is requested.
    `options` go to aiokafka's consumer, for TLS and SASL.
    """
    # Imported here, so that the rest of the client works without aiokafka.
    from rankwatch._internal.kafka import topics
    from rankwatch._internal.kafka.brokers import Brokers
    from rankwatch._internal.kafka.consumer import open_consumer

    options |= {"bootstrap_servers": servers, "auto_offset_reset": "earliest" if from_start else "latest"}
    # aiokafka's own default: if the caller is stuck for five minutes, another member of its group takes over.
    options.setdefault("max_poll_interval_ms", 300_000)
    async with open_consumer(Brokers(()), [topics.ANOMALIES], group, **options) as consumer:
        async for [message] in consumer.batches(max_records=1):
            try:
                anomaly = from_dict(json.loads(message.value or b""))
            except NewerFormatError:
                raise
            except (ValueError, RecursionError, FormatError) as error:
                _log.warning("Skipped offset %d of %s: %s", message.offset, message.topic, error)
            else:
                yield anomaly
