"""From a real fault to its guilty line, with nobody touching anything. A benchmark times it."""

import pytest

from rankwatch_cli.main import run
from tests.end_to_end.diagnosed.faulty_jobs import ABSENT_RANK
from tests.jobs import wait_until
from tests.receiver import SECRET_PATH
from tests.servers import get

pytestmark = [pytest.mark.live, pytest.mark.quiet]


def test_a_leak_names_the_line_that_holds_the_memory(diagnosed):
    diagnosis = diagnosed.leak["diagnosis"]
    assert diagnosis["state"] == "done", diagnosis
    assert "{file}:{line}".format(**diagnosis["location"]).endswith(diagnosed.leak_location)
    assert diagnosed.leak_location in diagnosis["summary"]
    assert (diagnosis["ranks"], diagnosis["peers"]) == ([diagnosed.leaking_rank], [])


def test_a_straggler_names_the_slow_function(diagnosed):
    diagnosis = diagnosed.straggler["diagnosis"]
    assert diagnosis["state"] == "done", diagnosis
    assert diagnosis["location"]["function"].endswith(diagnosed.slow_function)
    assert (diagnosis["ranks"], diagnosis["peers"]) == ([diagnosed.slow_rank], [diagnosed.leaking_rank])


def test_a_hang_names_where_the_absent_rank_is_stuck(diagnosed):
    diagnosis = diagnosed.hang["diagnosis"]
    assert diagnosis["state"] == "done", diagnosis
    assert diagnosis["location"]["function"].endswith("wait_for_shard")
    absent, waiting = diagnosis["groups"]
    assert (absent["ranks"], waiting["ranks"]) == ([ABSENT_RANK], [0])
    assert waiting["location"]["function"] == "main"


@pytest.mark.parametrize("name", ["leak", "straggler", "hang"])
def test_the_webhook_gets_the_same(diagnosed, name):
    record = getattr(diagnosed, name)

    def diagnoses():
        return [each.get("diagnosis") for each in diagnosed.receiver.about(record["id"])]

    wait_until(lambda: record["diagnosis"] in diagnoses(), "the webhook")
    assert record["link"] == f"{diagnosed.up.http}/anomalies/{record['id']}"
    assert SECRET_PATH not in diagnosed.up.log()


def test_the_report_and_the_terminal_show_the_line(diagnosed, capsys):
    report = get(diagnosed.leak["diagnosis"]["report_url"]).raise_for_status()
    assert diagnosed.leak_location in report.text
    assert run(["anomalies", "--http", diagnosed.up.http]) == 0
    listed = capsys.readouterr().out
    assert f"Root cause: {diagnosed.leak['diagnosis']['summary']}" in listed


def test_each_anomaly_got_one_capture_and_the_job_goes_on(diagnosed):
    for record in (diagnosed.leak, diagnosed.straggler, diagnosed.hang):
        captures = diagnosed.up.api("captures", anomaly_id=record["id"], origin="anomaly")
        assert [each["id"] for each in captures] == [record["diagnosis"]["capture_id"]]
    diagnosed.job.wait_for_steps()
