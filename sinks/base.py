"""The protocol of a sink, and helpers that several sinks use to read results."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

import msgspec

from rankwatch.v1.anomaly_pb2 import Anomaly
from rankwatch.v1.events_pb2 import CollectorHealth, CollectorState
from rankwatch.v1.summary_pb2 import Figures, Summary

Result: TypeAlias = Anomaly | Summary
_T_contra = TypeVar("_T_contra", contravariant=True)

# A summary with one of these states is the job's last.
FINAL_JOB_STATES = ("ended", "lost")
# Summaries come at least every 10 s. Figures older than this are not shown as current.
STALE_AFTER_S = 60.0
# About one rack. Further culprits get no series of their own, but the anomaly record names them all.
MAX_CULPRIT_SERIES = 128

_STATE_WORDS = {code: name.removeprefix("COLLECTOR_STATE_").lower() for name, code in CollectorState.items()}


class SinkOf(Protocol[_T_contra]):
    """A destination for results, or for the windows of services."""

    async def write(self, items: Sequence[_T_contra], /) -> None:
        """Return once the items are stored, in order. An item may come twice, and must then change nothing.

        A partition, a Kafka follower or an outbox calls this on the service's event loop. It may await
        for long, which holds up only that caller, but must not block the loop. Raise `OSError` if trying
        again may work: the caller keeps the items and sends them again. Any other error ends the service.
        """


Sink: TypeAlias = SinkOf[Result]


@dataclass(frozen=True)
class Fanout:
    """Writes to several sinks in turn. If one fails, the retry writes to the earlier sinks again."""

    sinks: Sequence[Sink]

    async def write(self, results: Sequence[Result]) -> None:
        for sink in self.sinks:
            await sink.write(results)


def culprit_labels(anomaly: Anomaly) -> list[str]:
    """Return the `rank` label of each series that stands for the anomaly."""
    return [str(rank) for rank in anomaly.ranks[:MAX_CULPRIT_SERIES]] or [""]


def figure_rows(figures: Mapping[str, Figures], count: int) -> Iterator[dict[str, float]]:
    """Yield the figures that each of `count` ranks or devices has."""
    columns = {name: list(column.values) for name, column in figures.items() if len(column.values) == count}
    for row in range(count):
        yield {name: values[row] for name, values in columns.items() if math.isfinite(values[row])}


def decimals(figures: Figures) -> list[str]:
    """Return each value as the shortest decimal that reads back the same, or as "" if it is not finite."""
    # A JSON encoder does this ten times as fast as `repr`, and a large job has half a million values.
    text = msgspec.json.encode(figures.values[:])[1:-1].decode()
    return text.replace("null", "").split(",") if text else []


def optional(message: Any, name: str) -> Any:
    """Return a field of a message, or None if the field is optional and not set."""
    absent = message.DESCRIPTOR.fields_by_name[name].has_presence and not message.HasField(name)
    return None if absent else getattr(message, name)


def collector_state(collector: CollectorHealth) -> str:
    """Return the state as a word. A state that only a newer agent knows is `unspecified`."""
    return _STATE_WORDS.get(collector.state, "unspecified")
