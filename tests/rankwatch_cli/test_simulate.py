import asyncio
import json

import pytest

from rankwatch_cli.main import run
from tests.ingest_gateway.serving import ListStore, gateway
from tests.stream_processors.engine.feeding import feed, incidents

FAULT = ["--ranks", "16", "--steps", "50", "--fault", "slow_gpu:rank=11,size=0.3,from=20"]


def test_a_simulated_table_is_the_same_each_time_and_replays_to_its_fault(tmp_path, capsys):
    for name in ("a.csv", "b.csv"):
        assert run(["simulate", "--out", str(tmp_path / name), *FAULT]) == 0
    assert (tmp_path / "a.csv").read_bytes() == (tmp_path / "b.csv").read_bytes()
    capsys.readouterr()
    assert run(["replay", str(tmp_path / "a.csv"), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)["anomalies"]
    assert [(record["kind"], record["ranks"]) for record in found] == [("straggler", [11])]


async def test_a_simulated_fleet_reaches_a_gateway():
    store = ListStore()
    async with gateway(store) as address:
        assert (
            await asyncio.to_thread(run, ["simulate", "--gateway", address, "--fast", "--jobs", "2", *FAULT])
            == 0
        )
    assert {batch.job.name for batch in store.batches} == {"simulated-0", "simulated-1"}
    found = [(record.job, list(record.ranks), record.reason) for record in incidents(feed(store.batches))]
    assert found == [("simulated-0", [11], "job_ended")]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--fault", "slow:rank=1"], "no fault 'slow'"),
        (["--fault", "slow_gpu"], "needs a rank"),
        (["--fault", "slow_gpu:rank=8"], "outside 0 to 7"),
        (["--fault", "slow_gpu:rank=1,size=25%"], "Cannot read 'size=25%'"),
        (["--fault", "leak:rank=1"], "name a folder"),
        (["--device-timing"], "needs --timing enqueue and --gateway"),
        (["--layout", "pipeline", "--ranks", "12"], "multiple of 8"),
        (["--ranks", "16384", "--steps", "1000000"], "fewer steps or ranks"),
    ],
)
def test_a_scenario_that_cannot_be_made_is_refused(tmp_path, capsys, flags, message):
    assert run(["simulate", "--out", str(tmp_path / "a.csv"), *flags]) == 2
    assert message in capsys.readouterr().err
