"""The fleet's separate services refuse as `up` does. `test_ports` has each route and each right."""

import contextlib

import httpx
import pytest

from rankwatch._internal.net.grpc_channel import Endpoint
from rankwatch._internal.security.credentials import Credentials
from tests.faults.cable import reserved_port
from tests.jobs import free_port, wait_until
from tests.security.test_ports import WRONG, bearer, status_of
from tests.servers import Running

pytestmark = pytest.mark.live

TOKEN = "secret-of-everything-0123456789"


def start(folder, pki, command, *flags):
    tls = ["--tls-cert", pki.server.cert, "--tls-key", pki.server.key]
    return Running(folder, command, *flags, *tls, RANKWATCH_TOKENS=f"all read,agent {TOKEN}")


def statuses(url, pki):
    """Return the answers to no token, a wrong one and the right one, or None until the port is served."""
    with (
        contextlib.suppress(httpx.TransportError),
        httpx.Client(base_url=url, verify=pki.trusting, trust_env=False, timeout=60) as http,
    ):
        return [http.get("/metrics", headers=each).status_code for each in ({}, bearer(WRONG), bearer(TOKEN))]


async def test_both_ports_of_a_gateway_need_a_token(stack, pki, tmp_path):
    with start(tmp_path, pki, "gateway", "--kafka", stack.kafka, "--grpc", "127.0.0.1:0") as gateway:
        assert statuses(gateway.http, pki) == [401, 401, 200]
        endpoint = Endpoint(gateway.grpc, Credentials(True, pki.ca))
        answers = [await status_of(endpoint, token) for token in (None, WRONG, TOKEN)]
        assert answers == ["UNAUTHENTICATED", "UNAUTHENTICATED", "OK"]
    assert "secret-of" not in gateway.log()


@pytest.mark.parametrize("command", ["processor", "console"])
def test_a_service_needs_a_token_even_while_it_waits_for_kafka(command, pki, tmp_path):
    with reserved_port() as dead:
        place = f"127.0.0.1:{free_port()}"
        flags = ["--kafka", f"127.0.0.1:{dead}", "--http", place]
        with start(tmp_path, pki, command, *flags, *["--data-dir", tmp_path] * (command == "console")):
            assert wait_until(lambda: statuses(f"https://{place}", pki), "its port") == [401, 401, 503]
