"""Private attributes of aiokafka and Faust. Look each up at start-up, so that a change fails early."""

import operator
from collections.abc import Callable
from typing import Any

from aiokafka import AIOKafkaProducer

from rankwatch.errors import RankwatchError


def private_attribute(owner: object, path: str) -> Any:
    """Return the attribute at a dotted path, or raise `RankwatchError`."""
    try:
        return operator.attrgetter(path)(owner)
    except AttributeError as error:
        raise RankwatchError(
            f"rankwatch needs {type(owner).__name__}.{path}, which the installed aiokafka or Faust lacks. "
            "Install the versions that rankwatch pins, from its clone: pip install '.[server]'."
        ) from error


def producer_check(producer: AIOKafkaProducer) -> Callable[[], str | None]:
    """Return a liveness check, which fails once the started producer will never send again."""
    sender = private_attribute(producer, "_sender.sender_task")
    return lambda: "the Kafka producer has failed" if sender.done() else None
