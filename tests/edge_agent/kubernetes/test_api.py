"""Calls to a stand-in for the API server. tests/deploy/test_installed_chart.py has the real one."""

import http.server
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from edge_agent.kubernetes import api
from edge_agent.kubernetes.api import Api, ApiError
from edge_agent.kubernetes.pods import Metadata, known_pod
from edge_agent.kubernetes.settings import KubernetesSettings

ADDED = b'{"type": "ADDED", "object": {"metadata": {"name": "one"}}}\n'


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.calls.append((self.command, self.headers["Authorization"]))
        self.send_response(self.server.status)
        self.end_headers()
        self.server.answer(self.wfile)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    (tmp_path / "token").write_text("word")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.calls, server.status, server.answer, server.over = [], 200, lambda _: None, threading.Event()
        server.api = Api(
            KubernetesSettings("127.0.0.1", server.server_port, tmp_path, tmp_path / "pods"), "n"
        )
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.over.set()
        server.shutdown()


def test_it_lists_and_warns_and_says_why_it_is_refused(server):
    server.answer = lambda out: out.write(b'{"metadata": {"resourceVersion": "7"}, "items": null}')
    assert server.api.list_pods() == ([], "7")
    server.status = 409
    server.api.warn("uid", known_pod(Metadata(namespace="team", name="one")), "mistyped")
    assert server.calls == [("GET", "Bearer word"), ("POST", "Bearer word")]
    server.status = 403
    with pytest.raises(ApiError, match="403: the agent's account needs"):
        server.api.list_pods()


def test_a_server_of_another_authority_gets_no_token(server, tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.crt")
    with pytest.raises(ApiError, match="CERTIFICATE_VERIFY_FAILED"):
        server.api.list_pods()
    assert not server.calls


def test_a_watch_outlasts_a_silence_and_ends_when_closed(server, monkeypatch):
    monkeypatch.setattr(api, "_TIMEOUT_S", 1)
    server.answer = lambda out: (time.sleep(1.5), out.write(ADDED), server.over.wait())
    changes = server.api.watch_pods("7")
    assert next(changes)[1].name == "one"
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(list, changes)
        server.api.close()
        waiting.exception(30)
    with pytest.raises(ApiError, match="stopping"):
        server.api.list_pods()


def test_an_endless_event_is_refused(server):
    server.answer = lambda out: (out.write(b" " * api._MAX_EVENT_BYTES), server.over.wait())
    with pytest.raises(ApiError, match="no usable answer"):
        next(server.api.watch_pods("7"))
