"""Sets up the response to anomalies: diagnoses, the webhook, silences, and the ranking of nodes."""

import re
import socket
import urllib.parse
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from rankwatch._internal.kafka import topics
from rankwatch._internal.metrics import anomaly_response as metrics
from rankwatch._internal.security.secrets import Secret, is_word
from rankwatch._internal.security.tls import client_context
from rankwatch.anomalies import Severity, to_dict
from rankwatch.errors import RankwatchError
from rankwatch.v1.events_pb2 import Note
from rankwatch_cli.options.groups import options_in
from rankwatch_cli.service import Service
from rankwatch_cli.wiring.followers import add_follower
from rankwatch_cli.wiring.kafka import Cluster
from sinks.base import Sink
from sinks.store.history import History
from sinks.webhook.notifications import open_filter
from sinks.webhook.sink import webhook_sink
from sinks.webhook.slack import slack_message
from stream_processors.live.local import LocalProcessor
from web_console.bad_nodes.api import NodeCollector, nodes_router
from web_console.bad_nodes.ranking import Ranking
from web_console.captures.device_timing_routes import device_timing_router
from web_console.captures.service import Captures
from web_console.control_events import Publish
from web_console.diagnosis.loop import DiagnosisLoop
from web_console.diagnosis.policy import KINDS, DiagnosisPolicy, Rule
from web_console.silences.api import silences_router
from web_console.silences.store import open_silences


class WebhookFormat(StrEnum):
    JSON = "json"
    SLACK = "slack"


_option = options_in("Diagnosis and webhook")


@dataclass(frozen=True)
class ResponseOptions:
    """Which anomalies are diagnosed, and who is told."""

    public_url: Annotated[str | None, _option("This console's address, for links in records.", "URL")] = None
    diagnose: Annotated[
        bool,
        _option("Capture from each anomaly's job, and add the root cause to the record.", name="--diagnose"),
    ] = False
    diagnose_rule: Annotated[
        list[str] | None,
        _option(
            "The same by job: 'team-a/*=hang,straggler', '…=all' or '…=off'. The last match wins.",
            "JOBS=KINDS",
        ),
    ] = None
    diagnose_per_hour: Annotated[int, _option("The most automatic captures in an hour.", min=1)] = (
        DiagnosisPolicy.per_hour
    )
    diagnose_per_job_hour: Annotated[int, _option("The same for any one job.", min=1)] = (
        DiagnosisPolicy.per_job_hour
    )
    diagnose_cooldown_s: Annotated[int, _option("The wait before an anomaly is tried again.", min=0)] = int(
        DiagnosisPolicy.cooldown_s
    )
    webhook_url_file: Annotated[
        Path | None, _option("Post anomalies to the URL in it, or set RANKWATCH_WEBHOOK_URL.", "FILE")
    ] = None
    webhook_format: Annotated[
        WebhookFormat, _option("The record itself, or a message for Slack.", case_sensitive=False)
    ] = WebhookFormat.JSON
    webhook_min_severity: Annotated[Severity, _option("Post nothing milder.", case_sensitive=False)] = (
        Severity.INFO
    )
    webhook_ca: Annotated[
        Path | None, _option("Trust this authority for the webhook, not the system's.", "FILE")
    ] = None

    def __post_init__(self) -> None:
        self.policy()
        if self.public_url and not _is_base_url(self.public_url):
            raise RankwatchError(
                "--public-url must be like https://rankwatch.example.com, with no user, password or query."
            )

    def policy(self) -> DiagnosisPolicy:
        rules = [Rule("*", KINDS)] * self.diagnose + [Rule.parse(text) for text in self.diagnose_rule or ()]
        return DiagnosisPolicy(
            rules, self.diagnose_per_hour, self.diagnose_per_job_hour, self.diagnose_cooldown_s
        )


def _is_base_url(text: str) -> bool:
    try:
        url = urllib.parse.urlsplit(text)
    except ValueError:
        return False
    bare = is_word(text) and len(text) <= 500 and not set("@?#") & set(text)
    return bare and url.scheme in ("http", "https") and bool(url.hostname)


async def add_webhook(
    service: Service, data_dir: Path, options: ResponseOptions, cluster: Cluster | None
) -> list[Sink]:
    """Post anomalies from their topic. With no cluster, return the sink to write them to."""
    url = Secret("webhook-url", options.webhook_url_file)
    if not url.read():
        return []
    render = slack_message if options.webhook_format == WebhookFormat.SLACK else to_dict
    tls = client_context(options.webhook_ca, "--webhook-ca")
    notifications = service.parts.enter_context(open_filter(data_dir, options.webhook_min_severity))
    sink = await service.parts.enter_async_context(
        webhook_sink(url, render, notifications, tls, service.registry)
    )
    source = cluster or data_dir
    return add_follower(service, "webhook", sink, source, topics=(topics.ANOMALIES,), from_start=False)


def add_response(
    service: Service,
    data_dir: Path,
    options: ResponseOptions,
    history: History,
    captures: Captures,
    engine: Cluster | LocalProcessor,
) -> None:
    """Serve silences, device timing and the ranking of nodes, and diagnose what the policy covers."""
    publish, url = _publisher_for(engine), (options.public_url or _own_url(service)).rstrip("/")
    silences = service.parts.enter_context(open_silences(data_dir))
    service.app.include_router(silences_router(silences, history))
    metrics.SILENCES_ACTIVE.gauge(service.registry).set_function(silences.active_count)
    service.spawn(silences.sync_loop(publish, [Note(link_prefix=f"{url}/anomalies/")]))

    service.app.include_router(device_timing_router(captures.device_timing, history))

    ranking = Ranking(history)
    service.app.include_router(nodes_router(ranking))
    service.registry.register(NodeCollector(ranking))
    service.spawn(DiagnosisLoop(history, captures, publish, options.policy(), url, service.registry).run())


def _own_url(service: Service) -> str:
    # A link to a wildcard address does not work, so use the host name.
    return re.sub(r"//(0\.0\.0\.0|\[::\]):", f"//{socket.gethostname()}:", service.url)


def _publisher_for(engine: Cluster | LocalProcessor) -> Publish:
    async def publish(envelope: bytes, key: str | None) -> None:
        if isinstance(engine, LocalProcessor):
            await engine.store_envelope(envelope)
            return
        producer = engine.producer
        async with topics.kafka_timeout():
            if key:
                await producer.send_and_wait(topics.EVENTS, envelope, key.encode())
                return
            numbers = await producer.partitions_for(topics.EVENTS)
            await topics.send_all(producer, ((topics.EVENTS, envelope, None, n) for n in numbers))

    return publish
