import gzip
import http.server
import subprocess
import sys
import threading

import pytest

from rankwatch._internal.net.http_client import request

PACKED = gzip.compress(bytes(1 << 20))


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        self.send_response(302 if self.path in ("/moved", "/loop") else 200)
        self.send_header("Location", "/loop" if self.path == "/loop" else "/packed")
        self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        self.wfile.write(PACKED)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    """It is also the environment's proxy, and sees a whole URL when it is used as that."""
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("http_proxy", server.url.removeprefix("http://"))
        monkeypatch.setenv("all_proxy", server.url.replace("http", "socks5"))
        monkeypatch.setenv("no_proxy", "")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_request_uses_no_proxy_follows_no_redirect_and_unpacks_nothing(server, caplog):
    caplog.set_level("INFO")
    with request(f"{server.url}/moved", 30) as answer:
        assert (answer.status, answer.body.read(5) + answer.body.read()) == (302, PACKED)
    assert server.paths == ["/moved"]
    assert not caplog.records


def test_a_download_uses_the_proxy_and_follows_some_redirects(server, monkeypatch):
    with request(f"{server.url}/jar", 30, is_download=True):
        monkeypatch.setenv("no_proxy", "127.0.0.1")
    with request(f"{server.url}/moved", 30, is_download=True) as answer:
        assert answer.status == 200
    assert server.paths == [f"{server.url}/jar", "/moved", "/packed"]
    with pytest.raises(OSError, match="redirects"), request(f"{server.url}/loop", 30, is_download=True):
        pass


def test_the_agent_starts_without_httpx():
    code = "import sys, edge_agent.agent, rankwatch_cli.commands.agent; sys.exit('httpx' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
