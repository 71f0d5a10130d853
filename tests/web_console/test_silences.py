import asyncio
import contextlib
import time
from types import SimpleNamespace

import httpx
import pytest
from prometheus_client import CollectorRegistry

from rankwatch.v1.events_pb2 import Envelope, Note
from sinks.store.history import open_history
from tests.jobs import soon
from tests.sinks.results import AWKWARD_NAME, anomaly
from web_console.http_base.service_routes import new_app
from web_console.silences import store
from web_console.silences.api import silences_router
from web_console.silences.store import open_silences

ROUTE = "/api/v1/silences"
HOUR = {"reason": "known", "duration_s": 3600}


@contextlib.contextmanager
def serving(folder):
    console = SimpleNamespace(ahead_s=0)
    with (
        open_history(folder) as console.history,
        open_silences(folder, lambda: time.time_ns() + console.ahead_s * 10**9) as console.silences,
    ):
        console.app = new_app(CollectorRegistry(), [], [])
        console.app.include_router(silences_router(console.silences, console.history))

        async def as_ops(scope, receive, send):
            await console.app({**scope, "user": "ops"}, receive, send)

        console.client = httpx.AsyncClient(transport=httpx.ASGITransport(as_ops), base_url="http://console")
        yield console


@pytest.fixture
def console(tmp_path):
    with serving(tmp_path) as console:
        yield console


async def add(console, **fields):
    return (await console.client.post(ROUTE, json=HOUR | fields)).raise_for_status().json()


async def test_silences_are_made_listed_ended_and_kept(tmp_path):
    with serving(tmp_path) as console:
        await console.history.write([anomaly(job=AWKWARD_NAME), anomaly(id="b", kind="hang")])
        first = await add(console, job=AWKWARD_NAME, author="ann")
        second = await add(console, anomaly_id="b", kind="hang", duration_s=60)
        third = await add(console, node="n?", author="ops")
        assert [each.pop("covers") for each in (first, second, third)] == [["a1"], ["b"], ["a1", "b"]]
        assert (first["author"], third["author"], first["job"]) == ("ann (via ops)", "ops", AWKWARD_NAME)
        ended = (await console.client.delete(f"{ROUTE}/{third['id']}")).json()
        assert (ended["state"], ended["ended_by"]) == ("ended", "ops")

    with serving(tmp_path) as console:
        console.ahead_s = 61

        async def listed(**parameters):
            return (await console.client.get(ROUTE, params=parameters)).json()["silences"]

        expired = second | {"state": "expired"}
        assert await listed() == [ended, expired, first]
        assert (
            await listed(state="active")
            == await listed(job=AWKWARD_NAME)
            == await listed(offset=2)
            == [first]
        )
        for over in (ended, expired):
            assert (await console.client.delete(f"{ROUTE}/{over['id']}")).json() == over
        assert (await console.client.get(f"{ROUTE}/nothing")).status_code == 404
        assert "duration_s" in str(console.app.openapi()["paths"][ROUTE]["post"])


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (HOUR, "needs a job, a node"),
        (HOUR | {"job": " "}, "job"),
        (HOUR | {"kind": "stragler"}, "'straggler'"),
        (HOUR | {"kind": "hang", "nodes": "n1"}, "nodes"),
        (HOUR | {"anomaly_id": "typo"}, "No anomaly has the id 'typo'"),
        ({"job": "j", "duration_s": 5}, "reason"),
        ({"job": "j", "reason": "r"}, "duration_s or expires_at"),
        ({"job": "j", "reason": "r", "duration_s": 1e300}, "90 days at most"),
        ({"job": "j", "reason": "r", "expires_at": "0001-01-01T00:00:00+14:00"}, "has passed"),
        ({"job": "j", "reason": "r", "expires_at": "2999-01-01T00:00:00"}, "timezone"),
        (HOUR | {"job": "j" * 40_000}, "limit of 32,768 bytes"),
        (b"{", "not JSON"),
        (b'{"job": "\\ud800", "reason": "r", "duration_s": 1}', "not JSON"),
    ],
)
async def test_a_bad_silence_is_refused_with_its_cause(console, body, words):
    answer = await console.client.post(ROUTE, **{"content" if isinstance(body, bytes) else "json": body})
    assert answer.is_client_error
    assert words in answer.json()["error"]["message"]
    assert console.silences.all() == []


async def test_only_so_many_are_in_force_and_old_ones_are_forgotten(console, monkeypatch):
    monkeypatch.setattr(store, "MAX_ACTIVE", 1)
    await add(console, job="a")
    refused = await console.client.post(ROUTE, json=HOUR | {"job": "b"})
    assert "which is the limit" in refused.json()["error"]["message"]
    async with told_by(console) as engine:
        await soon(lambda: engine.notes, "the first")
    console.ahead_s = 31 * 86_400
    await add(console, job="c")
    assert [each.job for each in console.silences.all()] == ["c"]


@contextlib.asynccontextmanager
async def told_by(console, *standing, failures=0):
    engine = SimpleNamespace(notes=[], failures=failures)

    async def publish(envelope, key):
        assert key is None
        if engine.failures:
            engine.failures -= 1
            raise ConnectionError("Kafka is unavailable")
        engine.notes += Envelope.FromString(envelope).notes

    syncing = asyncio.create_task(console.silences.sync_loop(publish, standing))
    try:
        yield engine
    finally:
        syncing.cancel()


async def test_the_engine_hears_of_each_change_despite_an_outage_and_a_restart(tmp_path):
    def heard(engine):
        return [
            (note.link_prefix or note.silence.job, note.silence.HasField("ended_at")) for note in engine.notes
        ]

    with serving(tmp_path) as console:
        first = await add(console, job="a")
        async with told_by(console, failures=1) as engine:
            await soon(lambda: engine.notes, "the first")
            await add(console, job="b")
            await soon(lambda: len(engine.notes) == 2, "the second")
        assert heard(engine) == [("a", False), ("b", False)]
        await console.client.delete(f"{ROUTE}/{first['id']}")
    for expected in ([("b", False), ("a", True)], [("b", False)]):
        with serving(tmp_path) as console:
            async with told_by(console, Note(link_prefix="link")) as engine:
                await soon(lambda: engine.notes, "all of them")
        assert heard(engine) == [("link", False), *expected]
