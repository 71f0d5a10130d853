"""Input that went past a limit."""

from rankwatch._internal.metrics.catalogue import metric

GATEWAY_LIMITED = metric(
    "The gateway, from `gateway` and `up`",
    "gateway_limited_total",
    "limit",
    "Batches that were rejected, and streams that were ended, for going past a [limit](limits.md).",
)
