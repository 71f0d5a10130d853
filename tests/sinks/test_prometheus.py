import math

from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from rankwatch._internal.metrics import CATALOGUE
from rankwatch.v1.events_pb2 import Batch, DeviceEvent, SpoolDepth
from rankwatch.v1.summary_pb2 import Figures
from sinks.base import STALE_AFTER_S, decimals
from sinks.prometheus.node_series import KEEP_SILENT_NODES_S
from sinks.prometheus.sink import MAX_RANKS_PER_JOB, PrometheusSink, exposition
from tests.sinks.results import AWKWARD_NAME, NOW_NS, anomaly, job_summary, node_summary, rank_summaries

SECOND_NS = 10**9


def scrape(*sinks, name=""):
    families = list(text_string_to_metric_families(exposition(sinks).decode()))
    assert len({family.name for family in families}) == len(families)
    return [
        each for family in families for each in family.samples if each.name.startswith(f"rankwatch_{name}")
    ]


def values(sink, name):
    return {each.name.removeprefix(f"rankwatch_{name}"): each.value for each in scrape(sink, name=name)}


async def test_an_anomaly_has_a_series_for_each_culprit_while_it_is_open():
    sink = PrometheusSink()
    await sink.write([anomaly(), anomaly(2, ranks=[1, 3], job=AWKWARD_NAME), anomaly(id="b", ranks=[])])
    shown = [(each.labels["workload"], each.labels["rank"]) for each in scrape(sink, name="anomaly_open")]
    assert shown == [(AWKWARD_NAME, "1"), (AWKWARD_NAME, "3"), ("llama", "")]
    await sink.write([anomaly(3, state="resolved"), anomaly(2, id="b", state="resolved")])
    assert scrape(sink) == []


async def test_any_figure_is_exported_and_a_missing_one_is_absent():
    sink = PrometheusSink()
    await sink.write([rank_summaries(), rank_summaries(), node_summary()])
    assert [
        (each.name, each.labels["rank"], each.value) for each in sorted(scrape(sink, name="rank_"), key=str)
    ] == [
        ("rankwatch_rank_loss", "1", 2),
        ("rankwatch_rank_new_figure_hz", "0", 0),
        ("rankwatch_rank_new_figure_hz", "1", 1),
    ]
    assert [(each.labels["device"], each.value) for each in scrape(sink, name="device_")] == [("GPU-1", 71)]
    assert [each.labels["state"] for each in scrape(sink, name="collector_")] == ["ok", "unavailable"]


async def test_an_anomaly_shows_its_cost_and_counts_down_to_oom():
    sink = PrometheusSink(lambda: NOW_NS + 100 * SECOND_NS)
    slow, leak = anomaly(), anomaly(id="leak", kind="memory_growth", pool="gpu", silence={"id": "s"})
    slow.evidence.update({"job_slowdown_ratio": 0.25, "step_share_ratio": 0.2, "gpu_hours_lost": 3})
    leak.evidence.update({"bytes_per_s": 5e6, "seconds_to_oom": 900})
    await sink.write([slow, leak])
    assert values(sink, "anomaly_") == {
        "open": 1,
        "job_slowdown_ratio": 0.25,
        "step_share_ratio": 0.2,
        "gpu_hours_lost": 3,
        "growth_bytes_per_s": 5e6,
        "time_to_oom_s": 800,
    }
    assert [each.labels["silenced"] for each in scrape(sink, name="anomaly_open")] == ["false", "true"]
    listed = {metric.name: set(metric.labels) for metrics in CATALOGUE.values() for metric in metrics}
    assert all(each.labels.keys() == listed[each.name] for each in scrape(sink))


async def test_series_leave_with_their_job_and_when_stale():
    now_ns = NOW_NS
    sink = PrometheusSink(lambda: now_ns)
    await sink.write([job_summary(), rank_summaries(), node_summary()])
    assert values(sink, "job_clock_error_s") == {"": 0.0002}
    await sink.write([job_summary("ended")])
    assert scrape(sink, name="job_") == scrape(sink, name="rank_") == []
    await sink.write([job_summary(job_id="never ends")])
    assert scrape(sink, name="device_")
    now_ns += int(STALE_AFTER_S + 1) * SECOND_NS
    assert scrape(sink) == []


async def test_a_large_job_is_capped_with_its_culprits_kept_and_partitions_share_families():
    first, second = PrometheusSink(), PrometheusSink()
    for time_ns in (NOW_NS, NOW_NS + 1):
        await first.write([rank_summaries(range(at, at + 1024), time_ns=time_ns) for at in (0, 1024)])
    await first.write([anomaly(ranks=[2000])])
    await second.write([rank_summaries(job_id="other")])
    shown = [each.value for each in scrape(first, second, name="rank_new_figure_hz")]
    assert shown == [*range(MAX_RANKS_PER_JOB - 1), 2000, 0, 1]
    assert values(first, "job_ranks_omitted") == {"": 2048 - MAX_RANKS_PER_JOB}


async def test_the_ranks_of_many_jobs_are_capped_with_those_of_troubled_jobs_kept(monkeypatch):
    monkeypatch.setattr("sinks.prometheus.sink.MAX_RANKS_PER_PROCESS", 3)
    sink = PrometheusSink()
    await sink.write([*(rank_summaries(job_id=name) for name in "abc"), anomaly(job_id="c")])
    assert [each.labels["job_id"] for each in scrape(sink, name="rank_new_figure_hz")] == ["c", "c", "a"]
    assert [each.value for each in scrape(sink, name="job_ranks_omitted")] == [0, 1, 2]


async def test_devices_are_capped_with_those_of_blamed_nodes_kept(monkeypatch):
    monkeypatch.setattr("sinks.prometheus.sink.MAX_DEVICES_PER_PROCESS", 4)
    nodes, jobs = PrometheusSink(), PrometheusSink()
    await nodes.write([node_summary(name) for name in "dcba"])
    await jobs.write([anomaly(nodes=["c"])])
    assert [each.labels["node"] for each in scrape(nodes, jobs, name="device_")] == ["c", "a"]
    assert [each.value for each in scrape(nodes, jobs, name="devices_omitted")] == [4]


@given(st.text(st.sampled_from('\\"\n{}=, n#<é')) | st.text())
async def test_any_name_stays_text(name):
    sink = PrometheusSink()
    await sink.write([job_summary(name=name), anomaly(job=name)])
    assert {each.labels["workload"] for each in scrape(sink)} == {name}


@given(st.lists(st.floats()))
def test_a_figure_reads_back_exactly(numbers):
    read = [float(text) if text else None for text in decimals(Figures(values=numbers))]
    assert read == [number if math.isfinite(number) else None for number in numbers]


def test_a_second_xid_is_counted_and_a_repeated_batch_is_not():
    sink = PrometheusSink()
    for events in ([(1, 79)], [(1, 79)], [(2, 79), (2, 79), (2, 48)]):
        faults = [DeviceEvent(time_ns=at, device_id="GPU-1", kind="xid", code=code) for at, code in events]
        sink.nodes.add(Batch(node="n1", device_events=faults), NOW_NS)
    assert {each.labels["code"]: each.value for each in scrape(sink, name="device_events")} == {
        "79": 3,
        "48": 1,
    }


def test_a_nodes_data_ages_and_its_spool_shows_until_it_has_long_been_silent():
    now_ns = NOW_NS + 90 * SECOND_NS
    sink = PrometheusSink(lambda: now_ns)
    spool = SpoolDepth(batches=7, size_bytes=700, limit_bytes=1000, dropped_batches=2)
    sink.nodes.add(Batch(node="n1", end_ns=NOW_NS, spool=spool), NOW_NS + SECOND_NS)
    sink.nodes.add(Batch(node="n1", end_ns=NOW_NS - SECOND_NS, spool=SpoolDepth()), NOW_NS + SECOND_NS)
    assert values(sink, "") == {
        "node_data_age_s": 90,
        "agent_spool_batches": 7,
        "agent_spool_bytes": 700,
        "agent_spool_limit_bytes": 1000,
        "agent_dropped_batches_total": 2,
    }
    now_ns += KEEP_SILENT_NODES_S * SECOND_NS
    assert scrape(sink) == []
