"""A real `up` with TLS, client certificates and tokens, and who gets in at each port."""

import os
import socket
import ssl

import grpc
import httpx
import pytest

from ingest_gateway.otlp.exports import SIGNALS
from rankwatch._internal.addresses import Address
from rankwatch._internal.captures.orders import FILE_ROUTE, REPORTS_ROUTE
from rankwatch._internal.net.grpc_channel import Endpoint, once_admitted
from rankwatch._internal.security.credentials import Credentials
from rankwatch._internal.security.rights import Right
from rankwatch._internal.security.tls import KeyPair
from rankwatch.v1 import capture_pb2, ingest_pb2
from rankwatch.v1.ingest_pb2 import ClockProbe, ConnectRequest
from rankwatch.v1.ingest_pb2_grpc import IngestServiceStub
from tests.jobs import wait_until
from tests.servers import rankwatch, start_up

pytestmark = pytest.mark.live

TOKENS = {right: f"secret-of-{right}-0123456789" for right in Right}
WRONG = "secret-of-nobody-0123456789"
# Every route that changes something, so a new one fails a test until its right has been chosen.
ROUTES = [
    (Right.READ, "GET", "/api/v1/jobs"),
    (Right.READ, "GET", "/metrics"),
    (Right.READ, "GET", "/"),
    (Right.CAPTURE, "POST", "/api/v1/captures"),
    (Right.CAPTURE, "POST", "/api/v1/captures/uploads"),
    (Right.CAPTURE, "DELETE", "/api/v1/captures/{capture_id}"),
    (Right.CAPTURE, "POST", "/api/v1/captures/{capture_id}/cancel"),
    (Right.CAPTURE, "POST", "/api/v1/captures/{capture_id}/finish"),
    (Right.CAPTURE, "PUT", "/api/v1/captures/{capture_id}/baseline"),
    (Right.CAPTURE, "DELETE", "/api/v1/captures/{capture_id}/baseline"),
    (Right.CAPTURE, "PUT", "/api/v1/captures/{capture_id}/files/{path}"),
    (Right.CAPTURE, "POST", "/api/v1/device-timing"),
    (Right.SILENCE, "POST", "/api/v1/silences"),
    (Right.SILENCE, "DELETE", "/api/v1/silences/{silence_id}"),
    (Right.OTLP, "POST", "/v1/traces"),
    (Right.OTLP, "POST", "/v1/metrics"),
    (Right.AGENT, "POST", REPORTS_ROUTE),
    (Right.AGENT, "PUT", FILE_ROUTE),
]
METHODS = {
    **{
        f"/{service.full_name}/{method.name}": Right.AGENT
        for protocol in (ingest_pb2, capture_pb2)
        for service in protocol.DESCRIPTOR.services_by_name.values()
        for method in service.methods
    },
    **{f"/{signal.service}/Export": Right.OTLP for signal in SIGNALS},
}


@pytest.fixture(scope="module")
def up(tmp_path_factory, pki):
    folder = tmp_path_factory.mktemp("secured")
    tokens = folder / "tokens"
    tokens.write_text("".join(f"{right}-holder {right} {token}\n" for right, token in TOKENS.items()))
    flags = ["--tls-cert", pki.server.cert, "--tls-key", pki.server.key, "--client-ca", pki.ca]
    flags += ["--tokens-file", tokens, "--only-tree", os.getpid(), "--disable-collector", "uprobes"]
    with start_up(folder, *flags, "--node", "secured") as running:
        yield running
    assert "secret-of" not in running.log()
    assert "Traceback" not in running.log()


@pytest.fixture
def http(up, pki):
    with httpx.Client(base_url=up.http, verify=pki.trusting, trust_env=False, timeout=60) as client:
        yield client


def bearer(token):
    return {"authorization": f"Bearer {token}"}


def metadata_of(token):
    return tuple(bearer(token).items()) if token else ()


async def status_of(endpoint, token):
    async def probes():
        for _ in range(20):
            yield ConnectRequest(clock_probe=ClockProbe(sent_ns=1))

    async with endpoint.channel() as channel:
        call = once_admitted(IngestServiceStub(channel).Connect, probes(), metadata=metadata_of(token))
        try:
            assert [response.clock_reply.sent_ns async for response in call] == [1] * 20
        except grpc.aio.AioRpcError as error:
            return error.code().name
        return "OK"


def with_certificate(up, pki, pair):
    return Endpoint(up.grpc, Credentials(True, pki.ca, pair and KeyPair("client", pair.cert, pair.key)))


@pytest.mark.parametrize(("needed", "method", "path"), ROUTES)
def test_each_route_takes_its_own_right_and_no_other(http, needed, method, path):
    assert http.request(method, path).status_code == 401
    assert http.request(method, path, headers=bearer(WRONG)).json()["error"]["code"] == "unauthorized"
    statuses = {
        right: http.request(method, path, headers=bearer(TOKENS[right])).status_code for right in Right
    }
    assert statuses.pop(needed) not in (401, 403)
    assert set(statuses.values()) == {403}


def test_no_route_changes_something_but_those(http):
    paths = http.get("/openapi.json", headers=bearer(TOKENS[Right.READ])).json()["paths"]
    changing = {(method.upper(), path) for path in paths for method in paths[path] if method != "get"}
    assert changing == {(method, path) for right, method, path in ROUTES if right not in ("read", "agent")}


def test_a_browser_is_asked_for_the_token_as_a_password(http):
    assert http.get("/api/v1/jobs").headers["www-authenticate"].startswith("Basic ")
    assert http.get("/api/v1/jobs", auth=("anyone", TOKENS[Right.READ])).is_success
    assert http.get("/api/v1/jobs", headers={"authorization": "Basic !"}).status_code == 401


def test_health_needs_no_token_but_needs_tls(http, up):
    assert http.get("/healthz").is_success
    with pytest.raises(httpx.TransportError):
        httpx.get(up.http.replace("https", "http") + "/healthz", trust_env=False)


def test_its_own_agent_gets_in(http):
    wait_until(
        lambda: 'node="secured"' in http.get("/metrics", headers=bearer(TOKENS[Right.READ])).text, "it"
    )


@pytest.mark.parametrize(("method", "needed"), METHODS.items())
async def test_each_grpc_method_takes_its_own_right_and_no_other(up, pki, method, needed):
    async with with_certificate(up, pki, pki.client).channel() as channel:

        async def status(token):
            call = channel.unary_unary(method)(b"", metadata=metadata_of(token))
            return (await call.code()).name

        assert {await status(None), await status(WRONG)} == {"UNAUTHENTICATED"}
        statuses = {right: await status(TOKENS[right]) for right in Right}
    assert statuses.pop(needed) not in ("UNAUTHENTICATED", "PERMISSION_DENIED", "UNAVAILABLE")
    assert set(statuses.values()) == {"PERMISSION_DENIED"}


@pytest.mark.parametrize("method", METHODS)
async def test_a_caller_is_refused_before_it_has_sent_a_message(up, pki, method):
    async with with_certificate(up, pki, pki.client).channel() as channel:
        call = channel.stream_stream(method)(metadata=metadata_of(WRONG), timeout=30)
        assert (await call.code()).name == "UNAUTHENTICATED"


async def test_a_stream_that_is_refused_learns_why_however_fast_it_writes(up, pki):
    endpoint = with_certificate(up, pki, pki.client)
    assert await status_of(endpoint, TOKENS[Right.AGENT]) == "OK"
    assert {await status_of(endpoint, TOKENS[Right.OTLP]) for _ in range(10)} == {"PERMISSION_DENIED"}


async def test_grpc_needs_a_certificate_of_the_authority(up, pki):
    for endpoint in (
        with_certificate(up, pki, None),
        with_certificate(up, pki, pki.stranger),
        Endpoint(up.grpc),
    ):
        assert await status_of(endpoint, TOKENS[Right.AGENT]) == "UNAVAILABLE"


async def test_a_client_refuses_a_server_that_it_does_not_trust(up, pki):
    endpoint = Endpoint(up.grpc, Credentials(True, None, KeyPair("client", pki.client.cert, pki.client.key)))
    assert await status_of(endpoint, TOKENS[Right.AGENT]) == "UNAVAILABLE"


def test_a_command_presents_its_credentials_and_says_why_it_was_refused(up, pki):
    command = ["simulate", "--gateway", up.grpc, "--fast", "--steps", 3, "--tls-ca", pki.ca]
    command += ["--client-cert", pki.client.cert, "--client-key", pki.client.key]
    assert rankwatch(*command, RANKWATCH_TOKEN=TOKENS[Right.AGENT]).returncode == 0
    refused = rankwatch(*command, RANKWATCH_TOKEN=TOKENS[Right.READ])
    assert refused.returncode == 2
    assert "read-holder lacks the `agent` right" in refused.stderr


def test_a_renewed_certificate_is_served_with_no_restart(up, pki):
    def served(place):
        context = ssl.create_default_context(cafile=pki.ca)
        context.load_cert_chain(pki.client.cert, pki.client.key)
        context.set_alpn_protocols(["h2", "http/1.1"])
        with context.wrap_socket(
            socket.create_connection(Address.parse(place, "")), server_hostname="127.0.0.1"
        ) as link:
            return link.getpeercert(binary_form=True)

    renewed = ssl.PEM_cert_to_DER_cert(pki.renew_server().cert.read_text())
    for place in (up.grpc, up.http.removeprefix("https://")):
        wait_until(lambda place=place: served(place) == renewed, f"the new certificate at {place}")
