import random

import httpx
import pytest
from prometheus_client import CollectorRegistry, Counter

from sinks.influx.server import InfluxServer
from sinks.influx.sink import influx_sink
from tests.faults.cable import reserved_port
from tests.servers import influx_rows
from tests.sinks.results import AWKWARD_NAME, NOW_NS, anomaly, job_summary, node_summary, rank_summaries


@pytest.fixture
def refused():
    return Counter("refused", "", registry=CollectorRegistry())


@pytest.mark.live
async def test_results_are_stored_once_however_often_they_come(stack, refused):
    job = {"job_id": "influx"}
    results = [anomaly(**job), anomaly(2, state="resolved", reason="recovered", **job), job_summary(**job)]
    results += [rank_summaries(range(6000), **job), node_summary("influx")]
    async with influx_sink(InfluxServer(stack.influx), refused) as sink:
        await sink.write(results)
        await sink.write(results)

    def rows(fields, measurement, where="job_id = 'influx'"):
        found = influx_rows(stack.influx, f"SELECT {fields} FROM rankwatch_{measurement} WHERE {where}")
        return [list(row.values())[1:] for row in found]

    assert rows("kind, rank, state, evidence_excess_ratio", "anomaly") == [
        ["straggler", "1", "open", 0.25],
        ["straggler", "1", "resolved", 2],
    ]
    assert rows("state, step_time_s", "job") == [["healthy", 0.05]]
    assert rows("max(offset_s)", "clock") == [[4000.5]]
    assert rows("count(loss), count(new_figure_hz)", "rank") == [[5999, 6000]]
    assert rows("device, gpu_temperature_celsius", "device", "node = 'influx'") == [["GPU-1", 71]]
    assert refused._value.get() == 0


@pytest.mark.live
async def test_a_name_stays_text(stack, refused):
    chance = random.Random(7)
    names = [AWKWARD_NAME, "ends in \\", "a\\,b\\=c", "", "x\nrankwatch_job steps=1i"]
    names += ["".join(chance.choices('\\"\n\r\t ,=#a<', k=chance.randint(1, 8))) for _ in range(500)]
    written = [
        anomaly(job=name, id=f"{at:03}", job_id="names", summary=name) for at, name in enumerate(names)
    ]
    async with influx_sink(InfluxServer(stack.influx), refused) as sink:
        await sink.write(written)
    rows = influx_rows(stack.influx, "SELECT * FROM rankwatch_anomaly WHERE job_id = 'names'")
    rows.sort(key=lambda row: row["id"])
    assert [row["summary"] for row in rows] == names
    # A tag has no way to hold a line break, or a lone backslash before a separator or at its end.
    assert rows[0]["job"] == 'a "b", c=d\\n[red]<i>\x1b[2J\\\\ \'; DROP é'
    for row, name in zip(rows, names, strict=True):
        if not set(name) & set("\\\n\r\t"):
            assert (row["job"] or "") == name
    assert refused._value.get() == 0


@pytest.mark.live
async def test_a_refused_point_is_counted_and_harms_no_other(stack, refused):
    clash = anomaly(job_id="clash")
    clash.evidence["clashing"] = 1
    async with (
        influx_sink(InfluxServer(stack.influx), refused) as sink,
        httpx.AsyncClient(trust_env=False) as client,
    ):
        await sink.write([job_summary(job_id="clash")])
        line = f'rankwatch_anomaly evidence_clashing="text" {NOW_NS}'
        (await client.post(f"{stack.influx}/write?db=rankwatch", content=line)).raise_for_status()
        await sink.write([clash, rank_summaries(job_id="clash")])
    assert refused._value.get() == 1
    assert len(influx_rows(stack.influx, "SELECT * FROM rankwatch_rank WHERE job_id = 'clash'")) == 2


async def test_an_outage_can_be_retried(refused):
    with reserved_port() as port:
        async with influx_sink(InfluxServer(f"http://127.0.0.1:{port}"), refused) as sink:
            with pytest.raises(ConnectionError, match="Cannot reach InfluxDB"):
                await sink.write([anomaly()])
