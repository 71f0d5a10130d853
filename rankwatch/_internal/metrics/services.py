"""Metrics of model servers: their requests and stages, and the processing of their spans."""

from rankwatch._internal.metrics.catalogue import measurement, section

_services = section("Model servers, from `console` and `up`")
_spans = section("Spans, from `gateway`, `processor` and `up`")
_STAGE = "service stage"

SERVICE_REQUESTS = _services("service_requests_total", "service", "Requests that entered the service.")
SERVICE_ERRORS = _services("service_errors_total", "service", "Those of them that failed.")
SERVICE_LATENCY = _services(
    "service_latency_s",
    "service quantile",
    "The `0.5`, `0.9` and `0.99` quantile of the requests of the last minute.",
)
STAGE_SPANS = _services("stage_spans_total", _STAGE, "Spans of one name.")
STAGE_ERRORS = _services("stage_errors_total", _STAGE, "Those of them that failed.")
STAGE_OWN_TIME = _services("stage_own_time_s_total", _STAGE, "Their time, less that of their children.")
STAGE_LATENCY = _services("stage_latency_s", f"{_STAGE} quantile", "A stage's quantiles in the last minute.")
STAGE_SHARE = _services(
    "stage_share_ratio", _STAGE, "A stage's own share of request time in the last minute."
)
SERVICE_FINDING = _services(
    "service_finding", "service kind stage", "1 for each finding about the last 15 minutes."
)
SERVICE_METRIC = _services(
    "service_metric",
    "service metric labels statistic",
    "The latest `value`, `count`, `p50` or `p99` of a metric that the service sent.",
)
SERVICE_DROPS = _services(
    "service_drops_total",
    "reason",
    "Results left out: `too_many_services`, `too_many_metrics`, `unreadable`, or `expired` in Kafka "
    "or before InfluxDB took them.",
)

OTLP_REQUESTS = _spans(
    "otlp_requests_total",
    "signal outcome",
    "Exports that were `accepted`, `malformed`, `oversize`, or `deferred` until the gateway can store them.",
)
OTLP_ITEMS = _spans(
    "otlp_items_total", "signal outcome", "Spans and data points that were `accepted` or `rejected`."
)
PROCESSOR_SPANS = _spans(
    "processor_spans_total",
    "outcome",
    "Spans that were `processed` (of which some `late` or `orphaned`), `repeated`, or `dropped` past the "
    "limit of services; and messages that were `unreadable`, or `expired` in Kafka.",
)
PROCESSOR_SPAN_LAG = _spans(
    "processor_span_lag_messages", "", "Messages that wait in this processor's partitions of the spans."
)

_FIGURES = "`count`, `errors`, `rate_per_s`, `p50_s`, `p90_s`, `p99_s`"
SERVICE_POINT = measurement("service", "service", _FIGURES, "A service's requests, every 10 s.")
STAGE_POINT = measurement("stage", _STAGE, f"{_FIGURES}, `own_s`, `share_ratio`", "A stage, every 10 s.")
SERVICE_METRIC_POINT = measurement(
    "service_metric",
    "service metric labels",
    "`value`, `count`, `p50`, `p99`",
    "A metric that a service sent.",
)
