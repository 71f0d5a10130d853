"""A processor's metrics about its own work. All its partitions share one set."""

import time

from prometheus_client import CollectorRegistry

from rankwatch._internal.metrics import pipeline as metrics

# The engine waits up to 3 s for late batches, and results go out twice a second.
_DELAY_BUCKETS_S = (0.5, 1, 2, 3, 4, 5, 7.5, 10, 30, 60, 300)


class Meters:
    """The metrics, and the time at which the processor last made progress."""

    def __init__(self, registry: CollectorRegistry) -> None:
        batches = metrics.PROCESSOR_BATCHES.counter(registry)
        self.processed, self.rejected = map(batches.labels, ("processed", "rejected"))
        checkpoints = metrics.PROCESSOR_CHECKPOINTS.counter(registry)
        self.saved, self.damaged = map(checkpoints.labels, ("saved", "damaged"))
        dropped = metrics.PROCESSOR_DROPPED.counter(registry)
        self.expired, self.oversize, self.uncopied = map(
            dropped.labels, ("expired_message", "oversize_result", "rejected_copy")
        )
        self.lag = metrics.PROCESSOR_LAG.gauge(registry)
        self.lag_s = metrics.PROCESSOR_LAG_TIME.gauge(registry)
        self.partitions = metrics.PROCESSOR_PARTITIONS.gauge(registry)
        self.anomaly_delay = metrics.PROCESSOR_ANOMALY_DELAY.histogram(registry, _DELAY_BUCKETS_S)
        self.progress_s = time.monotonic()
