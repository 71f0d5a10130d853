"""Converts OTLP metrics to readings: one value for each data point, and percentiles for a histogram."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.metrics.v1 import metrics_pb2

from rankwatch._internal.spans.messages import FORMAT_VERSION
from rankwatch._internal.spans.otlp import Rejections, label, origin_of, texts
from rankwatch.v1.services_pb2 import Reading, SpanGroup

_MAX_GROUP_READINGS = 200
_MAX_LABELS_LENGTH = 400
# A time further ahead is replaced by the arrival time. Otherwise its reading would hide all newer readings.
_MAX_AHEAD_NS = 60 * 10**9

# The lower and the upper edge of a bucket, and its count.
_Bucket = tuple[float, float, int]


def _points(metric: metrics_pb2.Metric) -> Sequence[Any]:
    kind = metric.WhichOneof("data")
    return getattr(metric, kind).data_points if kind else ()


def count_points(request: ExportMetricsServiceRequest) -> int:
    scopes = (scope for resource in request.resource_metrics for scope in resource.scope_metrics)
    return sum(len(_points(metric)) for scope in scopes for metric in scope.metrics)


def reading_groups(
    request: ExportMetricsServiceRequest, received_ns: int
) -> tuple[list[SpanGroup], Rejections]:
    """Return the valid data points, and the reasons why the others were rejected."""
    groups, rejections = [], Rejections()
    for resource in request.resource_metrics:
        origin = origin_of(resource.resource)
        # Without these, the workers of one service would overwrite each other.
        instance = "" if origin.pid else origin.instance
        process = {"host": origin.host, "pid": str(origin.pid or ""), "instance": instance}
        metrics = (metric for scope in resource.scope_metrics for metric in scope.metrics)
        readings = itertools.chain.from_iterable(
            _readings(metric, process, received_ns, rejections) for metric in metrics
        )
        while part := list(itertools.islice(readings, _MAX_GROUP_READINGS)):
            group = SpanGroup(format_version=FORMAT_VERSION, received_utc_ns=received_ns, readings=part)
            group.origins.append(origin.message())
            groups.append(group)
    return groups, rejections


def _readings(
    metric: metrics_pb2.Metric, process: dict[str, str], received_ns: int, rejections: Rejections
) -> Iterator[Reading]:
    for point in _points(metric):
        if point.flags & metrics_pb2.DATA_POINT_FLAGS_NO_RECORDED_VALUE_MASK:
            continue
        labels = ",".join(f"{k}={v}" for k, v in sorted((process | texts(point.attributes)).items()) if v)
        reading = Reading(name=label(metric.name), labels=labels, unit=label(metric.unit))
        is_plausible = 0 < point.time_unix_nano < received_ns + _MAX_AHEAD_NS
        reading.time_utc_ns = point.time_unix_nano if is_plausible else received_ns
        if not reading.name:
            rejections["without a name"] += 1
        elif len(labels) > _MAX_LABELS_LENGTH:
            rejections[f"with attributes of over {_MAX_LABELS_LENGTH} characters"] += 1
        elif problem := _fill(reading, metric, point):
            rejections[problem] += 1
        else:
            yield reading


def _fill(reading: Reading, metric: metrics_pb2.Metric, point: Any) -> str | None:
    kind = metric.WhichOneof("data") or ""
    temporality = getattr(getattr(metric, kind), "aggregation_temporality", 0)
    delta = temporality == metrics_pb2.AGGREGATION_TEMPORALITY_DELTA
    figures: dict[str, float | None]
    if kind in ("gauge", "sum"):
        reading.kind = "delta" if delta else "total" if metric.sum.is_monotonic else "gauge"
        which = point.WhichOneof("value")
        if not which or not math.isfinite(getattr(point, which)):
            return "without a finite value"
        figures = {"value": getattr(point, which)}
    else:
        reading.kind = "delta_histogram" if delta else "histogram"
        total = point.sum if kind == "summary" or point.HasField("sum") else None
        figures = {"count": point.count, "value": total}
        if kind == "summary":
            given = {each.quantile: each.value for each in point.quantile_values}
            figures |= {"p50": given.get(0.5), "p99": given.get(0.99)}
        elif (buckets := (_explicit if kind == "histogram" else _exponential)(point)) is None:
            return "whose buckets do not fit their bounds"
        else:
            figures |= {"p50": _quantile(point, buckets, 0.5), "p99": _quantile(point, buckets, 0.99)}
    for name, value in figures.items():
        if value is not None and math.isfinite(value):
            setattr(reading, name, value)
    return None


def _explicit(point: metrics_pb2.HistogramDataPoint) -> list[_Bucket] | None:
    edges = [-math.inf, *point.explicit_bounds, math.inf]
    if point.bucket_counts and (len(point.bucket_counts) != len(edges) - 1 or edges != sorted(edges)):
        return None
    return list(zip(edges, edges[1:], point.bucket_counts, strict=False))


def _exponential(point: metrics_pb2.ExponentialHistogramDataPoint) -> list[_Bucket] | None:
    def side(buckets: metrics_pb2.ExponentialHistogramDataPoint.Buckets) -> list[_Bucket]:
        step, counts = 2.0**-point.scale, enumerate(buckets.bucket_counts, buckets.offset)
        return [(2 ** (index * step), 2 ** ((index + 1) * step), count) for index, count in counts if count]

    try:
        negative = [(-high, -low, count) for low, high, count in reversed(side(point.negative))]
        return [*negative, (0, 0, point.zero_count), *side(point.positive)]
    except OverflowError:
        return None


def _quantile(point: Any, buckets: Sequence[_Bucket], share: float) -> float | None:
    """Assume that values are spread evenly within their bucket, as Prometheus does."""
    left = share * sum(count for _, _, count in buckets)
    for lower, upper, count in buckets:
        if count and left <= count:
            low = max(lower, point.min) if point.HasField("min") else lower
            high = min(upper, point.max) if point.HasField("max") else upper
            low = low if math.isfinite(low) else min(0.0, high)
            return float(low + (high - low) * left / count if math.isfinite(high) else low)
        left -= count
    return None
