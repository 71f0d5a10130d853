"""Captures: how they end, and what they cost."""

from rankwatch._internal.metrics.catalogue import metric

_CONSOLE = "Captures, from `console` and `up`"
_GATEWAY = "Captures, from `gateway` and `up`"

CAPTURES = metric(
    _CONSOLE,
    "captures_total",
    "origin outcome",
    "Captures that ended `done`, `partial`, `failed` or `cancelled`.",
)
CAPTURE_RANKS = metric(_CONSOLE, "capture_ranks_total", "outcome", "The same for each of their ranks.")
CAPTURES_RUNNING = metric(_CONSOLE, "captures_running", "", "Captures that are under way.")
CAPTURES_STORED = metric(_CONSOLE, "captures_stored_bytes", "", "The size of all stored captures.")
GATEWAY_ORDERS = metric(_GATEWAY, "gateway_orders_total", "", "Orders handed to agents.")
GATEWAY_CAPTURE_BYTES = metric(
    _GATEWAY, "gateway_capture_bytes_total", "", "The size of the files that the console has taken."
)
GATEWAY_CAPTURE_FAILURES = metric(
    _GATEWAY, "gateway_capture_failures_total", "", "Reports and files that did not reach the console."
)
