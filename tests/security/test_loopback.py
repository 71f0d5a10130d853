"""With no tokens: other users of the machine, and web pages of other sites."""

import contextlib
import os
import socket

import httpx
import pytest
from starlette.responses import Response

from rankwatch._internal.addresses import address_of
from rankwatch._internal.security.guard import Guard, RefusedError
from rankwatch._internal.security.peers import peer_uid
from rankwatch._internal.security.rights import Right
from tests.servers import start_up
from web_console.http_base.access import Access

OTHER_UID = 54321


@contextlib.contextmanager
def socket_of(uid, family=socket.AF_INET):
    if os.geteuid() not in (0, uid):
        pytest.skip("only root can make a socket as another user")
    own = os.geteuid()
    os.seteuid(uid)
    try:
        made = socket.socket(family)
    finally:
        os.seteuid(own)
    with made:
        yield made


@contextlib.contextmanager
def connection_of(uid):
    """Yield the client's socket, its address and the server's."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket_of(uid) as client:
        client.connect(server.getsockname())
        yield client, address_of(client), address_of(server)


def rights_of(guard, peer, own):
    granted = set()
    for right in Right:
        with contextlib.suppress(RefusedError):
            guard.admit(right, "", peer, own)
            granted.add(right)
    return granted


def test_the_services_own_user_may_do_everything():
    with connection_of(os.geteuid()) as (_, *ends):
        assert rights_of(Guard(), *ends) == set(Right)


def test_another_user_may_read_and_send_traces_but_not_capture_or_pose_as_an_agent():
    with connection_of(OTHER_UID) as (_, *ends):
        assert rights_of(Guard(), *ends) == {Right.READ, Right.OTLP}
        assert rights_of(Guard(insecure=True), *ends) == set(Right)


def test_the_user_behind_sudo_may_do_everything(monkeypatch):
    monkeypatch.setenv("SUDO_UID", str(OTHER_UID))
    with connection_of(OTHER_UID) as (_, *ends):
        assert rights_of(Guard(), *ends) == set(Right)


def test_a_caller_that_has_hung_up_is_nobody():
    with connection_of(OTHER_UID) as (client, *ends):
        assert peer_uid(*ends) == OTHER_UID
        client.close()
        assert peer_uid(*ends) is None


async def test_insecure_lets_a_port_be_called_by_any_name_only_if_it_is_beyond_loopback(monkeypatch):
    guard = Guard(insecure=True)
    access = httpx.ASGITransport(Access(Response(), guard))

    async def status_at(listener):
        async with httpx.AsyncClient(transport=access) as client:
            return (await client.get(f"http://rebound.example:{address_of(listener).port}/")).status_code

    with guard.listen("127.0.0.1:0", "--http") as near:
        # Bound and not listening, so nothing is open to the network.
        monkeypatch.setattr(socket.socket, "listen", lambda *_: None)
        with guard.listen("0.0.0.0:0", "--grpc") as far:
            assert (await status_at(near), await status_at(far)) == (403, 200)


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    with start_up(tmp_path_factory.mktemp("loopback"), "--no-agent") as running:
        yield running


def status(up, method, path, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return httpx.request(method, up.http + path, headers=headers, trust_env=False, timeout=60).status_code


@pytest.mark.live
def test_a_name_that_was_pointed_at_loopback_gets_nothing(up):
    for host in ("rebound.example", "localhost.example:7418", "127.0.0.1.example", "[", ""):
        assert status(up, "GET", "/api/v1/jobs", host=host) == 403
    for host in ("localhost:8000", "127.0.0.1", "[::1]:7418"):
        assert status(up, "GET", "/api/v1/jobs", host=host) == 200


@pytest.mark.live
def test_a_page_of_another_site_changes_nothing(up):
    for origin in ("https://other.example", "http://127.0.0.1:1", "null"):
        assert status(up, "POST", "/api/v1/captures", origin=origin) == 403
    for site in ("cross-site", "same-site"):
        assert status(up, "DELETE", "/api/v1/silences/1", sec_fetch_site=site) == 403
    assert status(up, "POST", "/api/v1/captures", origin=up.http) != 403
    assert status(up, "POST", "/api/v1/captures", sec_fetch_site="same-origin") != 403


@pytest.mark.live
def test_another_user_is_refused_over_http_whatever_address_it_claims(up):
    address = httpx.URL(up.http)
    with socket.create_connection((address.host, address.port)) as owners, socket_of(OTHER_UID) as client:
        client.connect((address.host, address.port))
        claim = f"X-Forwarded-For: {address_of(owners)}"
        client.sendall(f"POST /api/v1/captures HTTP/1.0\r\nHost: localhost\r\n{claim}\r\n\r\n".encode())
        answer = client.makefile().read()
    assert " 403 " in answer
    assert f"uid {OTHER_UID} lacks the `capture` right" in answer
