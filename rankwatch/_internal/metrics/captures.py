"""Metrics of captures: their outcomes and their cost."""

from rankwatch._internal.metrics.catalogue import section

_console = section("Captures, from `console` and `up`")
_gateway = section("Captures, from `gateway` and `up`")

CAPTURES = _console(
    "captures_total", "origin outcome", "Captures that ended `done`, `partial`, `failed` or `cancelled`."
)
CAPTURE_RANKS = _console("capture_ranks_total", "outcome", "The same for each of their ranks.")
CAPTURES_RUNNING = _console("captures_running", "", "Captures that are under way.")
CAPTURES_STORED = _console("captures_stored_bytes", "", "The size of all stored captures.")
GATEWAY_ORDERS = _gateway("gateway_orders_total", "", "Orders handed to agents.")
GATEWAY_CAPTURE_BYTES = _gateway(
    "gateway_capture_bytes_total", "", "The size of the files that the console has taken."
)
GATEWAY_CAPTURE_FAILURES = _gateway(
    "gateway_capture_failures_total", "", "Reports and files that did not reach the console."
)
