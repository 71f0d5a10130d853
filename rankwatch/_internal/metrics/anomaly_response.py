"""Metrics of diagnoses, silences, the webhook, and the nodes that cause anomalies."""

from rankwatch._internal.metrics.catalogue import section

_response = section("Diagnoses, silences, nodes and the webhook, from `console` and `up`")

DIAGNOSES = _response(
    "diagnoses_total", "kind outcome", "Diagnoses that were `done`, `inconclusive` or `failed`."
)
DIAGNOSES_WAITING = _response("diagnoses_waiting", "", "Open anomalies whose diagnosis waits for a limit.")
SILENCES_ACTIVE = _response("silences_active", "", "Silences that are in force.")
NODE_JOBS_HARMED = _response("node_jobs_harmed", "node", "Distinct jobs the node harmed in the last 7 days.")
NODE_GPU_HOURS_LOST = _response("node_gpu_hours_lost", "node", "What that cost those jobs.")
NODE_INCIDENTS = _response("node_incidents", "node kind", "Incidents in those days, even on idle GPUs.")
WEBHOOK_MESSAGES = _response(
    "webhook_messages_total",
    "outcome",
    "Messages that were `delivered`, `refused` by the receiver permanently, or `silenced`.",
)
WEBHOOK_RETRIES = _response("webhook_retries_total", "", "Attempts that failed and are retried.")
WEBHOOK_FAILING = _response("webhook_failing", "", "1 if the last attempt failed.")
