"""Sets up followers. Each feeds one sink at its own speed, so a sink's outage delays nothing else."""

from pathlib import Path

from rankwatch_cli.service import Service
from rankwatch_cli.wiring.kafka import Cluster
from sinks.base import Sink
from sinks.delivery.outbox import open_outbox
from sinks.delivery.retry import FollowerMeters
from sinks.kafka.results import RESULT_TOPICS, follow


def add_follower(
    service: Service,
    name: str,
    sink: Sink,
    source: Cluster | Path,
    *,
    topics: tuple[str, ...] = RESULT_TOPICS,
    from_start: bool = True,
) -> list[Sink]:
    """Feed the sink from a cluster's result topics, or else from an outbox in a data folder.

    Return the sinks that the processor must then write to: the outbox, or none.
    """
    meters = FollowerMeters(service.registry, name)
    if isinstance(source, Cluster):
        group = f"rankwatch-{name}"
        service.spawn(follow(source.brokers, group, sink, meters, topics, from_start=from_start))
        return []
    outbox = service.parts.enter_context(open_outbox(source, meters, topics))
    service.spawn(outbox.feed(sink))
    return [outbox]
