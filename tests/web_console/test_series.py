"""The routes of a job's ranks and series, and of the fleet's nodes."""

import asyncio
import time

import pytest

from tests.sinks.results import NOW_NS, anomaly, job_summary, node_summary
from tests.web_console.made import own_times, readings

RANKS, SLOW_RANK = 4096, 2817
# Whole hours begin an interval of any length that these tests use.
END_S = NOW_NS // 10**9 // 3600 * 3600
HOUR = {"from": END_S - 3600, "to": END_S}


@pytest.fixture
async def get(history, client):
    """Reads a job whose one rank is slow in a single reading of its last two minutes."""
    job = job_summary(job_id="a/b", time_ns=END_S * 10**9)
    job.job.job.world_size = RANKS
    await history.write([job])
    for step in range(13):
        own = own_times(RANKS, step, SLOW_RANK if step == 8 else None)
        await history.write(readings(END_S - 120 + 10 * step, "a/b", own_time_s=own, wait_time_s=1.4 - own))

    async def call(route, **parameters):
        return (await client.get(f"/api/v1/jobs/a%2Fb/{route}", params=parameters)).json()

    return call


async def test_one_slow_rank_in_one_reading_outlives_coarse_rows_and_times(get):
    heat = await get("heatmap", **HOUR, points=13, rows=16)
    assert (heat["interval_s"], heat["ranks_per_row"], len(heat["times_s"])) == (300, 256, 13)
    hot = [
        (row, column, value, heat["ranks"][row][column])
        for row, values in enumerate(heat["values"])
        for column, value in enumerate(values)
        if value and value > 1.1
    ]
    assert hot == [(SLOW_RANK // 256, 11, 1.3, SLOW_RANK)]
    assert heat["median"] == [None] * 11 + [pytest.approx(1, abs=0.002)] * 2

    series = await get("series", **HOUR, points=13)
    assert series["times_s"] == heat["times_s"]
    assert series["spreads"]["own_time_s"]["max"][11] == 1.3
    assert series["figures"]["step_time_s"][-2:] == [None, 0.05]
    assert series["figures"]["clock_error_s"][-1] == 0.0002


async def test_a_heat_map_can_be_of_some_ranks_and_of_the_lowest_values(get):
    span = {"from": END_S - 40, "to": END_S - 40}
    heat = await get(
        "heatmap", **span, figure="wait_time_s", keep="lowest", first_rank=2810, last_rank=2820, rows=4
    )
    assert (heat["ranks_per_row"], heat["values"][2], heat["ranks"][2]) == (3, [0.1], [SLOW_RANK])
    assert "0 to 4095" in (await get("heatmap", first_rank=RANKS))["error"]["message"]
    assert (await get("heatmap", **span, figure="unknown", rows=1))["values"] == [[None]]


async def test_ranks_are_sorted_filtered_and_read_at_a_time(get):
    [slowest] = (await get("ranks", sort="-own_time_s", at=END_S - 35, limit=1))["ranks"]
    figures = {"own_time_s": 1.3, "wait_time_s": 0.1}
    assert slowest == {"rank": SLOW_RANK, "node": "n352", "time_s": END_S - 40, "figures": figures}
    assert [rank["rank"] for rank in (await get("ranks", node="n1", offset=6))["ranks"]] == [14, 15]
    assert [rank["time_s"] for rank in (await get("ranks", rank=[5, 4000, 9999]))["ranks"]] == [END_S] * 2
    assert await get("ranks", at=1, node="n1", rank=1) == {"ranks": []}


async def test_a_ranks_series_has_gaps_where_it_has_no_data(get):
    span = {"from": END_S - 140, "to": END_S}
    own = (await get(f"ranks/{SLOW_RANK}/series", **span, figure="own_time_s"))["figures"]
    assert list(own) == ["own_time_s"]
    assert [value and round(value, 1) for value in own["own_time_s"]] == [None] * 2 + [1] * 8 + [1.3] + [
        1
    ] * 4
    assert (await get("ranks/9999/series", **span))["figures"] == {}


@pytest.mark.parametrize("span", [{"from": 2, "to": 1}, {"from": "nan"}, {"to": 1e13}, {"points": 1}])
async def test_a_span_that_makes_no_sense_is_refused(client, span):
    response = await client.get("/api/v1/jobs/j/series", params=span)
    assert response.status_code == 422
    assert response.json()["error"]["message"].startswith(f"{next(iter(span))}: ")


async def test_a_long_read_lets_others_run(get, monkeypatch):
    monkeypatch.setattr("web_console.api.series._YIELD_EVERY_S", 0)
    reading, turns = asyncio.create_task(get("heatmap", **HOUR, points=361)), 0
    while not reading.done():
        await asyncio.sleep(0)
        turns += 1
    assert turns > 300


async def test_the_fleet_counts_what_reports_and_says_what_is_missing(history, client):
    now_ns = time.time_ns()
    nodes = [node_summary(name) for name in ("n0", "n1", "gone")]
    for node, time_ns in zip(nodes, (now_ns, now_ns, now_ns - 600 * 10**9), strict=True):
        node.time_utc_ns = time_ns
    nodes[0].node.devices[0].jobs.append("llama")
    slow = anomaly()
    slow.evidence["step_share_ratio"] = 0.25
    jobs = [job_summary("anomalous", time_ns=now_ns), job_summary(job_id="old", time_ns=now_ns - 10**12)]
    await history.write([*nodes, *jobs, job_summary("ended", "done"), slow])

    fleet = (await client.get("/api/v1/fleet")).json()
    assert fleet == {
        "time_s": pytest.approx(time.time(), abs=600),
        "running_jobs": {"anomalous": 1, "no_data": 1},
        "ranks": 4,
        "gpus_losing": 0.5,
        "open_anomalies": {"warning": 1},
        "nodes": 2,
        "gpus": 2,
        "gpus_in_use": 1,
        "silent_nodes": ["gone"],
        "unwatched": {},
        "missing": [
            {"collector": "nvml", "state": "unavailable", "detail": "No driver.", "nodes": ["n0", "n1"]}
        ],
    }
    for filters, names in [
        ({"reporting": False}, ["gone"]),
        ({"q": "LLAMA"}, ["n0"]),
        ({"node": "n1"}, ["n1"]),
    ]:
        listed = (await client.get("/api/v1/fleet/nodes", params=filters)).json()["nodes"]
        assert [node["name"] for node in listed] == names
    gpu, nic = (await client.get("/api/v1/fleet/nodes/n0")).json()["devices"]
    assert (gpu["figures"], nic["figures"]) == ({"gpu_temperature_celsius": 71}, {})
    series = (await client.get("/api/v1/fleet/nodes/n0/series?device=GPU-1")).json()
    assert set(series["figures"]["gpu_temperature_celsius"]) == {None, 71}


async def test_the_median_of_two_ranks_is_one_of_them_in_work_and_in_waiting(history, client):
    await history.write([job_summary(), *readings(END_S, own_time_s=[2, 3], wait_time_s=[1, 0])])
    series = await client.get("/api/v1/jobs/j/series", params={"from": END_S, "to": END_S})
    assert [spread["median"] for spread in series.json()["spreads"].values()] == [[2], [1]]


async def test_a_spread_is_worked_out_once_unless_more_ranks_arrive(history, client, monkeypatch):
    async def highest():
        series = await client.get("/api/v1/jobs/j/series", params={"from": END_S, "to": END_S})
        return series.json()["spreads"]["own_time_s"]["max"]

    early, late = readings(END_S, own_time_s=[1] * 1024 + [2])
    await history.write([job_summary(), early])
    assert await highest() == [1]
    await history.write([late])
    assert await highest() == [2]
    monkeypatch.delattr("web_console.api.series._min_median_max")
    assert await highest() == [2]
