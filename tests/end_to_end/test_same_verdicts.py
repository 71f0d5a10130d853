"""`up`, Kafka with Faust, and `replay` on the same simulated events."""

import asyncio
import json

import pytest

from rankwatch.v1.ingest_pb2 import ACK_STATUS_REJECTED, ACK_STATUS_STORED
from rankwatch_cli import main
from stream_processors.readers.writing import write_operations
from stream_processors.simulator import run
from tests.end_to_end.watching import Watched
from tests.ingest_gateway.serving import upload
from tests.servers import start_up
from tests.sinks.kafka import messages_of
from tests.stream_processors.live.events import SLOW_RANK, slow_rank_scenario

pytestmark = pytest.mark.live


def send(service, batches):
    assert {ack.status for ack in asyncio.run(upload(service.grpc, batches))} == {ACK_STATUS_STORED}


def verdicts(records):
    return [
        [each[name] for name in ("kind", "cause", "severity", "state", "ranks", "nodes", "victims")]
        for each in records
    ]


def test_all_three_ways_in_agree(stack, tmp_path, capsys):
    scenario = slow_rank_scenario("three-ways")
    simulated, found = run(scenario), []
    with (
        start_up(tmp_path / "alone", "--no-agent") as alone,
        start_up(tmp_path / "kafka", "--no-agent", "--kafka", stack.kafka) as through_kafka,
    ):
        [ack] = asyncio.run(upload(through_kafka.grpc, [b"\xff malformed"]))
        for service in (alone, through_kafka):
            send(service, simulated.batches())
        for service in (alone, through_kafka):
            watched = Watched(service, scenario.name)
            watched.wait_for("straggler", state="resolved")
            # Each links to its own console.
            found.append([each | {"link": ""} for each in watched.anomalies()])
        assert through_kafka.stop() == 0
        assert through_kafka.log().count("Rejected a batch") == 1
    assert ack.status == ACK_STATUS_REJECTED
    rejected = {message.value: dict(message.headers) for message in messages_of(stack, "rankwatch.rejected")}
    assert rejected[b"\xff malformed"]["reason"] == ack.reason.encode()

    assert found[0] == found[1]
    assert [each["ranks"] for each in found[0]] == [[SLOW_RANK]]
    table = tmp_path / "three-ways.csv"
    write_operations(table, simulated.recording)
    capsys.readouterr()
    main.run(["replay", str(table), "--json"])
    assert verdicts(json.loads(capsys.readouterr().out)["anomalies"]) == verdicts(found[0])
