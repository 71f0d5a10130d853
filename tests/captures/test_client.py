"""The client, its example and `rankwatch top`, against the console's real routes."""

import asyncio
import contextlib
import json
import os
import pty
import secrets
import sys
import termios
import time

import pytest
from aiokafka.admin import NewTopic

from rankwatch._internal.kafka import topics
from rankwatch._internal.kafka.brokers import Brokers
from rankwatch._internal.security.guard import Guard
from rankwatch.client import ApiError, Client, UnreachableError, anomalies_from_kafka
from rankwatch.errors import RankwatchError
from rankwatch_cli import main
from rankwatch_cli.wiring.captures import RelayOptions
from sinks.delivery.encoding import encode
from tests.captures.fleet import Threaded, rank_of, until
from tests.jobs import EXAMPLES
from tests.security.conftest import pki  # noqa: F401
from tests.servers import RANKWATCH
from tests.sinks.kafka import kafka_admin
from tests.sinks.results import AWKWARD_NAME, anomaly, job_summary, rank_summaries
from web_console.bad_nodes.api import nodes_router
from web_console.bad_nodes.ranking import Ranking
from web_console.silences.api import silences_router
from web_console.silences.store import open_silences


def job(name, job_id):
    return job_summary(name=name, job_id=job_id, time_ns=time.time_ns())


@contextlib.asynccontextmanager
async def program(*command, **streams):
    process = await asyncio.create_subprocess_exec(*command, **streams)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def test_lists_are_typed_and_whole_across_pages(fleet, tmp_path):
    await fleet.history.write(
        [job("llama", "j"), job(AWKWARD_NAME, "k"), rank_summaries(range(5)), anomaly()]
    )
    assert {each.name for each in await fleet.api.jobs(limit=1)} == {"llama", AWKWARD_NAME}
    assert [each.rank for each in await fleet.api.ranks("j", limit=2, sort="-new_figure_hz")] == [
        4,
        3,
        2,
        1,
        0,
    ]
    assert await fleet.api.anomalies(job="llama") == [anomaly()]
    with pytest.raises(ApiError) as refusal:
        await fleet.api.anomaly("a?b")
    assert (refusal.value.status, refusal.value.code) == (404, "not_found")

    with open_silences(tmp_path) as silences:
        fleet.app.include_router(silences_router(silences, fleet.history))
        fleet.app.include_router(nodes_router(Ranking(fleet.history)))
        assert [(node.name, node.jobs_harmed) for node in await fleet.api.nodes()] == [("n1", 1)]
        silence = await fleet.api.silence("being drained", 60, node="n1")
        assert await fleet.api.silences(state="active") == [silence]
        assert (await fleet.api.end_silence(silence.id)).state == "ended"


async def test_following_gives_the_open_ones_then_each_change_across_an_outage(fleet, caplog):
    await fleet.history.write([anomaly(), anomaly(id="old", state="resolved")])
    changes = fleet.client.follow_anomalies(interval_s=0.02)
    assert await asyncio.to_thread(next, changes) == anomaly()
    await fleet.stop("console")
    waiting = asyncio.create_task(asyncio.to_thread(next, changes))
    await until(lambda: "Lost" in caplog.text)
    await fleet.console()
    await fleet.history.write([anomaly(2, state="resolved")])
    assert await waiting == anomaly(2, state="resolved")


async def test_a_capture_crosses_tls_with_each_partys_own_token(fleet, pids, pki, tmp_path):  # noqa: F811
    tokens = {right: secrets.token_hex(12) for right in ("read", "read,capture", "agent")}
    (tmp_path / "tokens").write_text(
        "".join(f"as-{right} {right} {token}\n" for right, token in tokens.items())
    )
    (tmp_path / "gateway-token").write_text(tokens["agent"])
    for part in ("gateway", "console"):
        await fleet.stop(part)
    tls = {"ssl_certfile": pki.server.cert, "ssl_keyfile": pki.server.key}
    await fleet.console(Guard(tokens_file=tmp_path / "tokens"), tls)
    server = f"127.0.0.1:{fleet.port}"
    options = RelayOptions(server, console_ca=pki.ca, console_token_file=tmp_path / "gateway-token")
    await fleet.gateway(console=options.api(insecure=False))
    await fleet.agent("n0", [rank_of(pids[0], 0, world_size=1)])

    async def capture(**settings):
        with Client(server, **settings) as client:
            fleet.api = Threaded(client)
            return await fleet.capture("team/llama", dump=True)

    done = await capture(ca=pki.ca, token=tokens["read,capture"])
    assert (done.state, done.ordered_by) == ("done", "as-read,capture")
    with pytest.raises(ApiError, match="lacks the `capture` right"):
        await capture(ca=pki.ca, token=tokens["read"])
    with pytest.raises(UnreachableError, match="--tls-ca"):
        await capture(tls=True, token=tokens["read"])


def test_a_token_is_kept_off_a_plain_network_and_a_bad_address_is_named():
    with pytest.raises(RankwatchError, match="unencrypted"):
        Client("console.invalid:7418", token="t" * 20)
    for server in ("console", "ftp://console", "https://ann:secret@console", "http://console:port"):
        with pytest.raises(RankwatchError, match="--http must") as refusal:
            Client(server)
        assert "secret" not in str(refusal.value)


async def test_the_example_profiles_a_straggler(fleet, pids):
    await fleet.agent("n1", [rank_of(pids[1], 1)])
    await fleet.history.write([anomaly(job_id="id-team/llama")])
    script = EXAMPLES / "capture_stragglers.py"
    async with program(sys.executable, script, fleet.url, stdout=asyncio.subprocess.PIPE) as example:
        assert await example.stdout.readline() == b"open: Rank 1 is slow.\n"
        assert b": done" in await example.stdout.readline()


async def test_top_prints_one_look_with_names_as_text(fleet, capsys):
    await fleet.history.write([job(AWKWARD_NAME, "j"), rank_summaries(), anomaly()])

    async def top(*arguments):
        status = await asyncio.to_thread(main.run, ["top", "--http", fleet.url, *arguments])
        return status, capsys.readouterr().out

    status, table = await top()
    assert (status, "\x1b" in table, "[red]<i>" in table) == (0, False, True)
    assert "! straggler: Rank 1 is slow." in table
    assert ["!", "1", "n1", "2"] in [line.split() for line in table.splitlines()]
    assert {rank["rank"] for rank in json.loads((await top("j", "--json"))[1])["ranks"]} == {0, 1}
    assert await top("alpaca") == (2, "")


async def test_top_follows_keys_and_gives_the_terminal_back(fleet):
    await fleet.history.write([job("llama", "j"), job("bert", "k")])
    first, second = (each.name for each in await fleet.api.jobs(sort="loss"))
    screen, terminal = pty.openpty()
    before, shown = termios.tcgetattr(terminal), bytearray()
    asyncio.get_running_loop().add_reader(screen, lambda: shown.extend(os.read(screen, 65536)))
    streams = {"stdin": terminal, "stdout": terminal, "env": os.environ | {"TERM": "xterm"}}
    async with program(*RANKWATCH, "top", "--http", fleet.url, **streams) as top:
        await until(lambda: f"{first}, the ranks".encode() in shown)
        os.write(screen, b"\x1b[B")
        await until(lambda: f"{second}, the ranks".encode() in shown)
        os.write(screen, b"q")
        assert await top.wait() == 0
    asyncio.get_running_loop().remove_reader(screen)
    assert termios.tcgetattr(terminal) == before
    os.close(screen)
    os.close(terminal)


@pytest.mark.live
async def test_anomalies_come_from_kafka_past_a_bad_message_and_a_group_goes_on(stack, monkeypatch):
    brokers, topic = Brokers.parse(stack.kafka), f"anomalies-{secrets.token_hex(4)}"
    monkeypatch.setattr(topics, "ANOMALIES", topic)
    async with kafka_admin(stack) as admin:
        await admin.create_topics([NewTopic(topic, 1, 1)])
    async with topics.connected(topics.new_producer(brokers)) as producer:
        for value in (b"not JSON", *(encode(anomaly(revision)).value for revision in (1, 2))):
            await producer.send_and_wait(topic, value)

    async def revisions(count):
        async with contextlib.aclosing(
            anomalies_from_kafka(stack.kafka, group=topic, from_start=True)
        ) as records:
            return [(await anext(records)).revision for _ in range(count)]

    assert await revisions(2) == [1, 2]
    assert await revisions(1) == [2]


@pytest.mark.live
async def test_a_group_that_restarts_misses_nothing_on_a_partition_that_was_idle(stack, monkeypatch):
    brokers, topic = Brokers.parse(stack.kafka), f"anomalies-{secrets.token_hex(4)}"
    monkeypatch.setattr(topics, "ANOMALIES", topic)
    async with kafka_admin(stack) as admin:
        await admin.create_topics([NewTopic(topic, 2, 1)])

    async def first_revisions(wanted):
        async with contextlib.aclosing(anomalies_from_kafka(stack.kafka, group=topic)) as records:
            seen = []
            while not wanted(seen):
                seen.append((await anext(records)).revision)

    async with topics.connected(topics.new_producer(brokers)) as producer:
        reading = asyncio.create_task(first_revisions(lambda seen: len(seen) == 2))
        while not reading.done():
            await producer.send_and_wait(topic, encode(anomaly(1)).value, partition=0)
            await asyncio.sleep(0.2)
        await reading
        await producer.send_and_wait(topic, encode(anomaly(2)).value, partition=1)
    await asyncio.wait_for(first_revisions(lambda seen: 2 in seen), 60)
