"""OTLP on a real gRPC port and over HTTP: what is accepted, and the status of what is not."""

import gzip
import json
import zlib
from types import SimpleNamespace

import grpc
import httpx
import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.metrics.view import ExponentialBucketHistogramAggregation, View
from prometheus_client import CollectorRegistry

from ingest_gateway.otlp import exports
from ingest_gateway.otlp.grpc_service import add_otlp_services
from ingest_gateway.otlp.http_routes import MAX_BODY_BYTES, otlp_router
from ingest_gateway.server import MAX_MESSAGE_BYTES, GrpcPort
from rankwatch._internal.security.guard import Guard
from tests.spans import Export, served
from web_console.http_base.service_routes import new_app

PROTOBUF, JSON = "application/x-protobuf", "application/json"
GOOD = served({"preprocess": 5, "worker/forward": 20}, 3).message.SerializeToString()
SPAN = {
    "traceId": "5B8EFFF798038103D269B633813FC60C",
    "spanId": "eee19b7ec3c1b174",
    "parentSpanId": "",
    "name": "serve",
    "kind": 2,
    "startTimeUnixNano": "1780000000000000001",
    "endTimeUnixNano": 1780000001000000001,
    "status": {"code": 2},
    "links": [{"traceId": "5b8efff798038103d269b633813fc60d", "spanId": "eee19b7ec3c1b173"}],
    "addedInALaterRelease": {"x": [1]},
}


def as_json(*spans):
    return json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}).encode()


@pytest.fixture
async def gateway():
    gateway = SimpleNamespace(groups=[], down=False)

    async def store(groups):
        if gateway.down:
            raise ConnectionError("Kafka is unavailable")
        gateway.groups += groups

    registry, port = CollectorRegistry(), GrpcPort(Guard())
    receiver, app = exports.Receiver(SimpleNamespace(store=store), registry), new_app(registry, [], [])
    add_otlp_services(port, receiver)
    app.include_router(otlp_router(receiver))
    async with (
        port.serving("127.0.0.1:0") as address,
        grpc.aio.insecure_channel(str(address)) as channel,
        httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as client,
    ):
        gateway.call = channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")
        gateway.post = lambda body, kind=PROTOBUF, encoding="", signal="traces": client.post(
            f"/v1/{signal}", content=body, headers={"Content-Type": kind, "Content-Encoding": encoding}
        )
        yield gateway


async def test_every_way_in_gives_the_same_groups_one_for_each_trace(gateway):
    for compression in (None, grpc.Compression.Gzip):
        assert await gateway.call(GOOD, compression=compression) == b""
    for encoding, body in (("", GOOD), ("gzip", gzip.compress(GOOD)), ("deflate", zlib.compress(GOOD))):
        answer = await gateway.post(body, encoding=encoding)
        assert (answer.status_code, answer.content, answer.headers["content-type"]) == (200, b"", PROTOBUF)
    spans = [(group.trace_id, list(group.spans)) for group in gateway.groups]
    assert spans == spans[:3] * 5 and [len(each) for _, each in spans[:3]] == [3] * 3


async def test_json_has_hex_ids_exact_times_and_may_have_unknown_fields(gateway):
    answer = await gateway.post(as_json(SPAN), "Application/JSON; charset=utf-8")
    assert (answer.status_code, answer.json(), answer.headers["content-type"]) == (200, {}, JSON)
    [group] = gateway.groups
    [span] = group.spans
    assert (group.trace_id.hex(), f"{span.id:x}") == (SPAN["traceId"].lower(), SPAN["spanId"])
    assert (span.end_utc_ns - span.start_utc_ns, span.error) == (10**9, True)
    assert group.origins[0].service == "unknown_service"


@pytest.mark.parametrize(("body", "kind"), [(b"", PROTOBUF), (b"{}", JSON)])
async def test_an_empty_export_is_a_success(gateway, body, kind):
    assert (await gateway.post(body, kind)).status_code == 200


async def test_invalid_spans_are_a_partial_success(gateway):
    faults = {"traceId": "00" * 16}, {"spanId": "ab"}, {"endTimeUnixNano": 5}, {"endTimeUnixNano": 2**64 - 1}
    answer = await gateway.post(as_json(SPAN, *(SPAN | fault for fault in faults)), JSON)
    partial = answer.json()["partialSuccess"]
    assert (answer.status_code, partial["rejectedSpans"], len(gateway.groups[0].spans)) == (200, "4", 1)
    assert "2 without a start and an end" in partial["errorMessage"]
    export = Export()
    export.span("short id", 0, 1).trace_id = b"1"
    answer = ExportTraceServiceResponse.FromString(await gateway.call(export.message.SerializeToString()))
    assert answer.partial_success.rejected_spans == 1


REFUSALS = {
    "not protobuf": (b"\xff\xff\xff", PROTOBUF, "", 400, "not a protobuf"),
    "cut off": (GOOD[:-5], PROTOBUF, "", 400, "not a protobuf"),
    "not JSON": (b'{"resourceSpans": [', JSON, "", 400, "not valid JSON"),
    "not UTF-8": (b'{"a": "\xff"}', JSON, "", 400, "not valid JSON"),
    "a list": (b"[]", JSON, "", 400, "JSON object"),
    "nested": (b"[" * 100_000, JSON, "", 400, "not valid JSON"),
    "wrong type": (b'{"resourceSpans": 3}', JSON, "", 400, "resourceSpans"),
    "wrong item": (b'{"resourceSpans": [3]}', JSON, "", 400, "not an Export"),
    "base64 id": (as_json(SPAN | {"spanId": "7uGbfsPBsXQ="}), JSON, "", 400, "hex"),
    "number as id": (as_json(SPAN | {"spanId": 7}), JSON, "", 400, "spanId"),
    "lone surrogate": (as_json(SPAN | {"name": "\ud800"}), JSON, "", 400, "name"),
    "not gzip": (GOOD, PROTOBUF, "gzip", 400, "not gzip"),
    "gzip cut off": (gzip.compress(GOOD)[:-9], PROTOBUF, "gzip", 400, "cut off"),
    "deflate cut off": (zlib.compress(GOOD)[:-9], PROTOBUF, "deflate", 400, "cut off"),
    "brotli": (GOOD, PROTOBUF, "br", 415, "Content-Encoding"),
    "text": (GOOD, "text/plain", "", 415, "Content-Type"),
    "large": (bytes(MAX_BODY_BYTES + 1), PROTOBUF, "", 413, "8 MiB"),
    "large unpacked": (gzip.compress(bytes(MAX_BODY_BYTES + 1), 1), JSON, "gzip", 413, "8 MiB"),
}


@pytest.mark.parametrize("case", REFUSALS)
async def test_http_refuses_with_a_status_in_the_requests_own_encoding(gateway, case):
    body, kind, encoding, status, reason = REFUSALS[case]
    answer = await gateway.post(body, kind, encoding)
    message = Status.FromString(answer.content).message if kind == PROTOBUF else answer.json()["message"]
    assert (answer.status_code, gateway.groups) == (status, []) and reason in message
    assert "retry-after" not in answer.headers


async def test_a_body_of_unstated_length_and_the_number_of_spans_are_bounded(gateway, monkeypatch):
    async def endless():
        while True:
            yield bytes(1 << 20)

    assert (await gateway.post(endless())).status_code == 413
    monkeypatch.setattr(exports, "MAX_ITEMS", 8)
    assert (await gateway.post(GOOD)).status_code == 413


@pytest.mark.parametrize(
    ("size", "compression", "code"),
    [
        (3, None, "INVALID_ARGUMENT"),
        (MAX_MESSAGE_BYTES + 1, None, "RESOURCE_EXHAUSTED"),
        (MAX_MESSAGE_BYTES + 1, grpc.Compression.Gzip, "RESOURCE_EXHAUSTED"),
    ],
)
async def test_grpc_refuses_with_codes_that_are_not_retried(gateway, size, compression, code):
    with pytest.raises(grpc.RpcError) as refusal:
        await gateway.call(b"\xff" * size, compression=compression)
    assert refusal.value.code().name == code


@pytest.mark.parametrize("trouble", ["down", "busy"])
async def test_senders_are_told_to_try_again(gateway, monkeypatch, trouble):
    with monkeypatch.context() as patch:
        patch.setattr(*((gateway, "down", True) if trouble == "down" else (exports, "MAX_PENDING_BYTES", 10)))
        answer = await gateway.post(GOOD)
        assert (answer.status_code, answer.headers["retry-after"]) == (503, "2")
        with pytest.raises(grpc.RpcError) as refusal:
            await gateway.call(GOOD)
        assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE
    assert (await gateway.post(GOOD)).status_code == 200


async def test_each_kind_of_the_sdks_metrics_becomes_a_reading(gateway):
    reader = InMemoryMetricReader()
    view = View(instrument_name="fine", aggregation=ExponentialBucketHistogramAggregation())
    meter = MeterProvider([reader], views=[view], shutdown_on_exit=False).get_meter("test")
    meter.create_counter("tokens").add(7, {"model": "small"})
    meter.create_up_down_counter("waiting").add(-2)
    meter.create_gauge("cache").set(0.5)
    for histogram in (meter.create_histogram("coarse"), meter.create_histogram("fine")):
        for value in range(1, 1001):
            histogram.record(value)
    request = encode_metrics(reader.get_metrics_data())
    request.resource_metrics[0].scope_metrics[0].metrics.add(name="nan").gauge.data_points.add(
        as_double=float("nan")
    )
    answer = await gateway.post(request.SerializeToString(), signal="metrics")
    assert b"1 without a finite value" in answer.content
    found = {reading.name: reading for reading in gateway.groups[0].readings}
    plain = {name: (each.kind, each.value) for name, each in found.items() if not each.count}
    assert plain == {"tokens": ("total", 7), "waiting": ("gauge", -2), "cache": ("gauge", 0.5)}
    assert "model=small" in found["tokens"].labels
    for name in ("coarse", "fine"):
        assert (found[name].count, found[name].p50, found[name].p99) == pytest.approx((1000, 500, 990), 0.01)
