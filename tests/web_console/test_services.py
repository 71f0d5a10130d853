"""From spans to the API, Prometheus and a capture's folder, in one process as under `up`."""

import asyncio
import json
import time
import urllib.parse
from datetime import UTC, datetime
from types import SimpleNamespace

import httpx
import pytest
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from rankwatch._internal.captures.model import Capture, CaptureFile, CaptureRequest, RankCapture
from rankwatch._internal.metrics import services as metrics
from rankwatch._internal.spans.spans import UNPLACED_KEY
from rankwatch.v1.services_pb2 import ServiceWindow, SpanGroup
from rankwatch.v1.summary_pb2 import Summary
from sinks.store import services
from stream_processors.spans import counting, local
from tests.spans import S, served
from web_console.http_base.service_routes import new_app
from web_console.model_servers.exports import ServiceSeries
from web_console.model_servers.gpus import GpuWatch
from web_console.model_servers.recent import FILE_NAME, RecentRequests
from web_console.model_servers.routes import services_router
from web_console.model_servers.views import ServiceViews

STAGES = {"preprocess": 75, "worker/forward": 25}
ODD_NAME = 'team/"chat" <b>ü'


@pytest.fixture
async def console(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "FLUSH_S", 0.01)
    monkeypatch.setattr(counting, "_WITH_ROOT_NS", S // 20)
    registry = CollectorRegistry()
    with services.open_services(tmp_path, metrics.SERVICE_DROPS.counter(registry)) as store:
        spans, gpus = local.LocalSpans(store, registry), GpuWatch()
        views, recent = ServiceViews(store, gpus), RecentRequests(spans.received, store)
        app = new_app(registry, [], [], [ServiceSeries(store, views).exposition])
        app.include_router(services_router(views, recent))
        running, began_ns = asyncio.create_task(spans.run()), time.time_ns() - 40 * S

        async def send(service="api", **more):
            """Thirty seconds of requests, which ended ten seconds ago."""
            await spans.store(
                served(STAGES, 60, 500, began_ns, service=service, **more).groups(time.time_ns())
            )
            while (found := await views.summary(service)) is None or found.count < 60:
                await asyncio.wait([running], timeout=0.01)

        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://x/api/v1"
        ) as client:
            yield SimpleNamespace(
                get=client.get,
                send=send,
                spans=spans,
                store=store,
                gpus=gpus,
                recent=recent,
                began_ns=began_ns,
            )
        running.cancel()
        await asyncio.wait([running])


async def test_a_service_has_shares_series_and_waterfalls_under_any_name(console):
    await console.send(ODD_NAME)
    assert [each["name"] for each in (await console.get("services")).json()["services"]] == [
        ODD_NAME,
        "worker",
    ]
    service = (await console.get(f"services/{urllib.parse.quote(ODD_NAME)}")).json()
    assert (service["count"], service["rate_per_s"]) == (60, pytest.approx(2, 0.05))
    assert [part["share_ratio"] for part in service["stages"] + service["downstream"]] == pytest.approx(
        [0.75, 0, 0.25], abs=0.02
    )
    series = service["series"]
    assert [len(series["times"])] * 2 == [len(series["p99_s"]), len(series["stages"][0]["own_s"])]
    assert sum(stage["own_s"][1] for stage in series["stages"]) == pytest.approx(series["p50_s"][1], 0.05)
    slowest = service["slow_requests"][0]
    waterfall = (await console.get(f"requests/{slowest['trace_id']}")).json()
    assert waterfall["duration_s"] == pytest.approx(slowest["duration_s"])
    assert [span["service"] for span in waterfall["spans"]] == [ODD_NAME, ODD_NAME, "worker"]


@pytest.mark.parametrize(
    ("route", "status"),
    [
        ("services/none", 404),
        (f"requests/{'0' * 32}", 404),
        ("spans?service=none", 404),
        ("requests/xyz", 422),
        ("services?minutes=0", 422),
    ],
)
async def test_what_is_not_there_is_an_error_in_the_usual_shape(console, route, status):
    answer = await console.get(route)
    assert answer.status_code == status and answer.json()["error"]["message"]


async def test_an_idle_service_keeps_its_totals_and_loses_its_percentiles(console):
    async def scraped():
        families = text_string_to_metric_families((await console.get("http://x/metrics")).text)
        samples = (each for family in families for each in family.samples)
        return {
            (s.name, *list(s.labels.values())[1:]): s.value
            for s in samples
            if s.labels.get("service") == ODD_NAME
        }

    await console.send(ODD_NAME)
    active = await scraped()
    assert active["rankwatch_stage_latency_s", "preprocess", "0.5"] == pytest.approx(0.075, 0.05)
    console.store.clock = lambda: time.time_ns() + 1000 * S
    assert await scraped() == {key: value for key, value in active.items() if key[0].endswith("_total")}
    service = (await console.get("services")).json()["services"][0]
    assert (service["state"], service["count"], service["p99_s"], service["findings"]) == (
        "idle",
        0,
        None,
        [],
    )


async def test_a_service_that_sends_only_metrics_any_more_is_idle_and_its_rate_falls(console):
    await console.send()
    later_ns = console.began_ns + 120 * S
    console.store.clock = lambda: later_ns
    await console.store.write(
        [ServiceWindow(service="api", readings=[{"name": "a", "time_utc_ns": later_ns}])]
    )
    service = (await console.get("services/api")).json()
    assert (service["state"], service["rate_per_s"]) == ("idle", pytest.approx(0.5, 0.05))


async def test_a_services_own_metrics_are_bounded_and_keep_the_newest(console, monkeypatch):
    monkeypatch.setattr(services, "MAX_READINGS_PER_SERVICE", 2)
    now_ns = time.time_ns()
    readings = [("a", 2, 0), ("a", 1, 5), ("b", 3, 0), ("c", 4, 0)]
    group = SpanGroup(format_version=1, received_utc_ns=now_ns, origins=[{"service": "api"}])
    for name, value, age_s in readings:
        group.readings.add(name=name, value=value, time_utc_ns=now_ns - age_s * S)
    await console.spans.store([group])
    await console.send()
    found = (await console.get("services/api")).json()["metrics"]
    assert [(each["name"], each["value"]) for each in found] == [("a", 2), ("b", 3)]


@pytest.mark.parametrize(
    ("job", "utilization", "minutes", "found"),
    [
        ("ns/chat-x2k9q", 0.03, 12, True),
        ("ns/chat-x2k9q", 0.6, 12, False),
        ("ns/chat-x2k9q", 0.03, 4, False),
        ("ns/other-x2k9q", 0.03, 12, False),
    ],
)
async def test_a_gpu_is_underused_once_its_agent_has_seen_it_idle_for_long(
    console, job, utilization, minutes, found
):
    await console.send(process={"k8s.pod.name": "chat-5d8f-x2k9q"})
    for age_s in range(60 * minutes, 0, -10):
        summary = Summary(time_utc_ns=time.time_ns() - age_s * S, ranks={"job_id": "1", "job_name": job})
        summary.ranks.figures["gpu_utilization_ratio"].values.append(utilization)
        summary.ranks.figures["gpu_memory_bytes"].values.append(70 << 30)
        await console.gpus.write([summary])
    findings = (await console.get("services/api")).json()["findings"]
    assert any("holds 75.2 GB of a GPU that worked 3%" in each["summary"] for each in findings) == found


def span_count(document):
    return sum(len(each["scopeSpans"][0]["spans"]) for each in document["resourceSpans"])


async def test_recent_requests_are_exported_whole(console, monkeypatch):
    await console.send()
    await console.send("unrelated")
    assert span_count((await console.get("spans?service=api&seconds=60")).json()) == 180
    monkeypatch.setattr("web_console.model_servers.recent._MAX_SPANS", 31)
    first = (await console.get("spans?service=api&seconds=60")).json()
    starts = [int(span["startTimeUnixNano"]) for span in first["resourceSpans"][0]["scopeSpans"][0]["spans"]]
    assert span_count(first) == 30 and max(starts) < console.began_ns + 5 * S


@pytest.mark.parametrize(
    ("process", "outcome"),
    [
        ({"process.pid": 41}, "placed"),
        ({"process.pid": 1, "host.name": "chat-5d8f-x2k9q"}, "placed"),
        ({}, "unplaced"),
        ({"process.pid": 42}, None),
        ({"host.name": "elsewhere"}, None),
    ],
)
async def test_a_capture_gets_the_requests_of_its_own_processes_and_time(console, tmp_path, process, outcome):
    await console.send(process=process)
    start, end = (datetime.fromtimestamp(console.began_ns / S + at, UTC) for at in (10.25, 15.25))
    rank = RankCapture(
        folder="rank0", node="gpu-01", pid=41, job="ns/chat-x2k9q", started_at=start, ended_at=end
    )
    rank.files.append(CaptureFile(name="trace.json.gz", size_bytes=1, sha256=""))
    await console.recent.add_to_capture(Capture(request=CaptureRequest(target="41"), ranks=[rank]), tmp_path)
    assert (tmp_path / FILE_NAME).exists() == bool(outcome)
    if outcome:
        document = json.loads((tmp_path / FILE_NAME).read_text())
        assert (span_count(document), UNPLACED_KEY in document) == (30, outcome == "unplaced")
