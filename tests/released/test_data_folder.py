"""`rankwatch up` on the data folder of a release says what that release said after a restart.

The folder holds a job with a silenced straggler, an idle node with a GPU fault, two services, and an uploaded
capture. InfluxDB was down throughout, and the webhook from the GPU fault on, so both outboxes hold results.
"""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.released.stored import assert_same, missing_points, read, read_json, unpack

RELEASED = read_json("up_answers.json.xz")


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    folder, here = unpack("up", tmp_path_factory.mktemp("data")), Path(__file__).parent
    command = [sys.executable, here / "restart.py", folder, str(RELEASED["now_ns"]), *RELEASED["answers"]]
    done = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(here.parents[1])}, capture_output=True, check=False
    )
    # Whatever is skipped or started afresh is logged.
    assert (done.returncode, done.stderr.decode()) == (0, "")
    return json.loads(done.stdout)


def outcomes(records):
    return [(each["id"], each["revision"], each["state"], each.get("reason")) for each in records]


def test_the_folder_has_something_in_each_store():
    lists = {"jobs": 1, "anomalies": 2, "silences": 2, "services": 2, "captures": 1, "nodes": 2}
    assert {name: len(RELEASED["answers"][f"/api/v1/{name}"][name]) for name in lists} == lists
    assert len(RELEASED["answers"]["/api/v1/captures/log"]["actions"]) == 2
    assert len(RELEASED["answers"]["/api/v1/jobs/llama/ranks"]["ranks"]) == 4


@pytest.mark.parametrize("route", RELEASED["answers"])
def test_the_api_gives_the_same_answers(said, route):
    assert_same(said["answers"][route], RELEASED["answers"][route])


def test_the_journal_brings_back_the_open_incidents_and_the_nodes(said):
    assert sum(line.startswith("rankwatch_anomaly_open") for line in RELEASED["metrics"]) == 2
    assert [line for line in RELEASED["metrics"] if line not in said["metrics"]] == []
    assert 'rankwatch_processor_checkpoints_total{outcome="damaged"} 0.0' in said["metrics"]


def test_the_processor_ends_those_incidents_with_their_next_revisions(said):
    assert outcomes(said["later"]) == outcomes(RELEASED["later"])


def test_what_waited_for_influxdb_is_written(said):
    measurements = Counter(line.partition(",")[0].removeprefix("rankwatch_") for line in RELEASED["influx"])
    assert measurements.keys() == {"anomaly", "job", "rank", "clock", "device", "service", "stage"}
    assert missing_points(RELEASED["influx"], said["influx"]) == []


def test_the_webhook_gets_what_waited_and_the_end_of_what_it_had_heard_of(said):
    assert_same(said["webhook"][0], RELEASED["webhook"][0])
    assert outcomes(said["webhook"]) == outcomes(RELEASED["webhook"])
    # A silence holds back any other record, so only `webhook.sqlite` can have let this one through.
    assert [(each["kind"], each["state"]) for each in said["webhook"] if "silence" in each] == [
        ("straggler", "resolved")
    ]


def test_every_released_route_is_there(said):
    assert [line for line in read("routes.txt").decode().splitlines() if line not in said["routes"]] == []
