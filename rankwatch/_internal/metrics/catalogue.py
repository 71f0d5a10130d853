"""The types that describe a metric or an InfluxDB measurement, and the lists of all of them."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

MetricType = Literal["counter", "gauge", "histogram"]


class Metric(NamedTuple):
    """A Prometheus metric. `<figure>` in a name stands for the name of each figure."""

    name: str
    kind: MetricType
    labels: tuple[str, ...]
    meaning: str

    def counter(self, registry: CollectorRegistry) -> Counter:
        return Counter(self.name, self.meaning, self.labels, registry=registry)

    def gauge(self, registry: CollectorRegistry) -> Gauge:
        return Gauge(self.name, self.meaning, self.labels, registry=registry)

    def histogram(self, registry: CollectorRegistry, buckets: Sequence[float]) -> Histogram:
        return Histogram(self.name, self.meaning, self.labels, registry=registry, buckets=buckets)


class Measurement(NamedTuple):
    name: str
    tags: tuple[str, ...]
    fields: str
    meaning: str


CATALOGUE: dict[str, list[Metric]] = {}
MEASUREMENTS: list[Measurement] = []


def section(title: str) -> Callable[..., Metric]:
    """Return a function that defines a metric under this title. A name ending in `_total` is a counter."""

    def define(name: str, labels: str, meaning: str, kind: MetricType | None = None) -> Metric:
        kind = kind or ("counter" if name.endswith("_total") else "gauge")
        metric = Metric(f"rankwatch_{name}", kind, tuple(labels.split()), meaning)
        CATALOGUE.setdefault(title, []).append(metric)
        return metric

    return define


def measurement(name: str, tags: str, fields: str, meaning: str) -> Measurement:
    """Define a measurement, and list it in the manual."""
    MEASUREMENTS.append(Measurement(f"rankwatch_{name}", tuple(tags.split()), fields, meaning))
    return MEASUREMENTS[-1]
