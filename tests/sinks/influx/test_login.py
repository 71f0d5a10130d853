"""Credentials and retention: on a real 1.x, and for 2.x and 3.x on a stand-in that follows their docs."""

import contextlib
import os
import ssl
import string
import subprocess
from importlib import resources

import httpx
import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import TestServer as Server
from prometheus_client import CollectorRegistry, Counter

from rankwatch.errors import RankwatchError
from rankwatch_cli.stack.downloads import MAVEN_CENTRAL, fetch
from rankwatch_cli.wiring.influx import InfluxOptions
from sinks.influx.sink import influx_sink
from tests.jobs import free_port, wait_until
from tests.sinks.results import anomaly, job_summary

PASSWORD = "pä:ss word"


@pytest.fixture
def refused():
    return Counter("refused", "", registry=CollectorRegistry())


@pytest.fixture
def guarded_influx(tmp_path):
    """The URL of an InfluxDB with TLS that asks for a login, and a way to query it as its administrator."""
    port, config = free_port(), tmp_path / "influx.conf"
    template = string.Template(resources.files("rankwatch_cli.stack").joinpath(config.name).read_text())
    config.write_text(template.substitute(port=port, inner_port=free_port()))
    url, authority = f"https://127.0.0.1:{port}", trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    settings = {"AUTH_ENABLED": "true", "HTTPS_ENABLED": "true", "HTTPS_CERTIFICATE": "server.pem"}
    trusting = ssl.create_default_context(cafile=tmp_path / "ca.crt")

    def query(text):
        with contextlib.suppress(httpx.TransportError):
            parameters = {"q": text, "db": "fleet-a"}
            return httpx.post(
                f"{url}/query", params=parameters, auth=("ops", PASSWORD), verify=trusting, trust_env=False
            ).json()

    with subprocess.Popen(
        [fetch(MAVEN_CENTRAL).influxd, "-config", config],
        cwd=tmp_path,
        env=os.environ | {f"INFLUXDB_HTTP_{name}": value for name, value in settings.items()},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as server:
        try:
            wait_until(
                lambda: query(f"CREATE USER ops WITH PASSWORD '{PASSWORD}' WITH ALL PRIVILEGES"), "InfluxDB"
            )
            yield url, lambda text: query(text)["results"][0]["series"][0]["values"]
        finally:
            server.kill()


@pytest.mark.live
async def test_1x_takes_a_password_as_it_is_renewed_and_gets_a_retention_policy(
    guarded_influx, refused, tmp_path
):
    url, query = guarded_influx
    file = tmp_path / "password"
    file.write_text("wrong-password\n")
    async with influx_sink(InfluxOptions(url).server(), refused) as sink:
        with pytest.raises(ConnectionError, match="--influx-ca"):
            await sink.write([anomaly()])
    options = InfluxOptions(url, "fleet-a", 7, tmp_path / "ca.crt", "ops", file)
    async with influx_sink(options.server(), refused) as sink:
        with pytest.raises(ConnectionError, match=r"401 .*credentials") as denial:
            await sink.write([anomaly()])
        assert "wrong-password" not in f"{denial.value} {options.server()}"
        file.unlink()
        with pytest.raises(OSError, match="--influx-password-file"):
            await sink.write([anomaly()])
        file.write_text(f"{PASSWORD}\r\n")
        await sink.write([anomaly(), job_summary(time_ns=0)])
    assert [row[1] for row in query("SELECT state FROM rankwatch_anomaly")] == ["open"]
    assert [(row[1], row[-1]) for row in query('SHOW RETENTION POLICIES ON "fleet-a"')] == [
        ("168h0m0s", True)
    ]
    # A job and its two clocks, from before the retention.
    assert refused._value.get() == 3


@contextlib.asynccontextmanager
async def stand_in(answer):
    """Yield its URL, and the requests that it gets."""
    requests = []

    async def handle(request):
        body = (
            await request.json()
            if "json" in request.content_type and request.can_read_body
            else await request.text()
        )
        requests.append((request.method, request.path_qs, request.headers["Authorization"], body))
        status, document = answer(request.path, body)
        return web.json_response(document, status=status)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handle)
    async with Server(app, host="127.0.0.1") as server:
        yield str(server.make_url("/")), requests


async def test_2x_gets_a_token_an_organisation_and_a_bucket_that_expires(refused, monkeypatch):
    monkeypatch.setenv("RANKWATCH_INFLUX_TOKEN", "t0ken")
    answers = iter([(404, {}), (200, {"orgs": [{"id": "0a"}]}), (201, {}), (200, {})])
    async with (
        stand_in(lambda *_: next(answers)) as (url, requests),
        influx_sink(InfluxOptions(url, influx_org="ml ops").server(), refused) as sink,
    ):
        await sink.write_lines(["m v=1 1"])
    write = "POST", "/api/v2/write?precision=ns&bucket=rankwatch&org=ml+ops", "Token t0ken", "m v=1 1"
    bucket = {
        "orgID": "0a",
        "name": "rankwatch",
        "retentionRules": [{"type": "expire", "everySeconds": 2_592_000}],
    }
    assert requests == [
        write,
        ("GET", "/api/v2/orgs?org=ml+ops", "Token t0ken", ""),
        ("POST", "/api/v2/buckets", "Token t0ken", bucket),
        write,
    ]


async def test_2x_hides_its_organisation_from_a_token_that_may_only_write(refused, monkeypatch):
    monkeypatch.setenv("RANKWATCH_INFLUX_TOKEN", "t0ken")
    async with (
        stand_in(lambda path, _: (200, {"orgs": []}) if "orgs" in path else (404, {})) as (url, _),
        influx_sink(InfluxOptions(url, influx_org="ml").server(), refused) as sink,
    ):
        with pytest.raises(ConnectionError, match="create the bucket rankwatch"):
            await sink.write_lines(["m v=1 1"])


async def test_3x_gets_its_database_first_and_smaller_writes_if_it_asks(refused, monkeypatch):
    monkeypatch.setenv("RANKWATCH_INFLUX_TOKEN", "t0ken")

    def answer(path, body):
        return 409 if "configure" in path else 413 if "\n" in body else 422 if "bad" in body else 200, {}

    async with stand_in(answer) as (url, requests), influx_sink(InfluxOptions(url).server(), refused) as sink:
        await sink.write_lines(["m v=1 1", "bad"])
    database = {"db": "rankwatch", "retention_period": "30d"}
    assert requests[0] == ("POST", "/api/v3/configure/database", "Bearer t0ken", database)
    assert {path for _, path, *_ in requests[1:]} == {"/api/v2/write?precision=ns&bucket=rankwatch"}
    assert [body for *_, body in requests[1:]] == ["m v=1 1\nbad", "m v=1 1", "bad"]
    assert refused._value.get() == 1


@pytest.mark.parametrize(
    ("flags", "secrets", "message"),
    [
        ({"influx": "127.0.0.1:1"}, {}, "must be a URL"),
        ({"influx": "http://127.0.0.1:port"}, {}, "must be a URL"),
        ({"influx": "http://user:secret@127.0.0.1:1"}, {}, "must be a URL"),
        ({"influx": "http://127.0.0.1:1/?p=secret"}, {}, "must be a URL"),
        ({"influx_database": 'a"; DROP'}, {}, "--influx-database"),
        ({"influx_user": "ops"}, {}, "goes with --influx-password-file"),
        ({"influx_org": "ml"}, {}, "goes with --influx-token-file"),
        ({"influx_user": "ops"}, {"PASSWORD": "secret", "TOKEN": "secret"}, "not both"),
        ({}, {"TOKEN": "secret\nX-Header: 1"}, "one word"),
    ],
)
def test_flags_that_do_not_fit_get_a_message_without_the_secret(flags, secrets, message, monkeypatch):
    for name, value in secrets.items():
        monkeypatch.setenv(f"RANKWATCH_INFLUX_{name}", value)
    with pytest.raises(RankwatchError, match=message) as refusal:
        InfluxOptions(**{"influx": "http://127.0.0.1:1"} | flags).server()
    assert "secret" not in str(refusal.value)
