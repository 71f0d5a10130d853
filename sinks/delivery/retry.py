"""What every follower of the results needs: retries through an outage, and metrics of what was lost."""

import functools
from collections.abc import Sequence
from typing import TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge

from rankwatch._internal.backoff import retry
from rankwatch._internal.metrics import pipeline as metrics
from sinks.base import SinkOf

T = TypeVar("T")


# A registry accepts each metric only once, and a process has several followers.
@functools.cache
def _register(registry: CollectorRegistry) -> tuple[Gauge, Counter]:
    return metrics.FOLLOWER_LAG.gauge(registry), metrics.FOLLOWER_DROPPED.counter(registry)


class FollowerMeters:
    def __init__(self, registry: CollectorRegistry, name: str) -> None:
        self._lags, dropped = _register(registry)
        self.name = name
        self.dropped = functools.partial(dropped.labels, name)
        self.overflow, self.expired, self.unreadable, self.refused = map(
            self.dropped, ("overflow", "expired", "unreadable", "refused")
        )

    @functools.cached_property
    def lag(self) -> Gauge:
        """The lag gauge. Its series starts at first use, so a follower that never sets it exports none."""
        return self._lags.labels(self.name)


async def write_with_retry(sink: SinkOf[T], items: Sequence[T]) -> None:
    """Write the items, and retry until the sink has stored them."""
    await retry(lambda: sink.write(items), "Its results are kept until it is back.")
