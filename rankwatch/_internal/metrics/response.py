"""What happens about an anomaly: diagnoses, silences, the webhook, and the nodes that keep causing them."""

from rankwatch._internal.metrics.catalogue import metric

_RESPONSE = "Diagnoses, silences, nodes and the webhook, from `console` and `up`"

DIAGNOSES = metric(
    _RESPONSE, "diagnoses_total", "kind outcome", "Diagnoses that were `done`, `inconclusive` or `failed`."
)
DIAGNOSES_WAITING = metric(
    _RESPONSE, "diagnoses_waiting", "", "Open anomalies whose diagnosis a limit is holding back."
)
SILENCES_ACTIVE = metric(_RESPONSE, "silences_active", "", "Silences that are in force.")
NODE_JOBS_HARMED = metric(
    _RESPONSE, "node_jobs_harmed", "node", "Distinct jobs that the node harmed in the last 7 days."
)
NODE_GPU_HOURS_LOST = metric(_RESPONSE, "node_gpu_hours_lost", "node", "What that cost those jobs.")
NODE_INCIDENTS = metric(
    _RESPONSE, "node_incidents", "node kind", "Its incidents in that time, those on idle GPUs included."
)
WEBHOOK_MESSAGES = metric(
    _RESPONSE,
    "webhook_messages_total",
    "outcome",
    "Messages that were `delivered`, `refused` by the receiver for good, or `silenced`.",
)
WEBHOOK_RETRIES = metric(_RESPONSE, "webhook_retries_total", "", "Attempts that failed and are made again.")
WEBHOOK_FAILING = metric(_RESPONSE, "webhook_failing", "", "1 if the last attempt failed.")
