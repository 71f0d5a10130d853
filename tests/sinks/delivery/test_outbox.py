import asyncio

from prometheus_client import CollectorRegistry

from rankwatch._internal.kafka import topics
from sinks.delivery.outbox import open_outbox
from sinks.delivery.retry import FollowerMeters
from sinks.kafka.results import RESULT_TOPICS
from tests.jobs import soon
from tests.sinks.results import ListSink, anomaly, job_summary


async def test_results_outlast_an_outage_and_a_restart_and_summaries_overflow_first(tmp_path, monkeypatch):
    monkeypatch.setattr("sinks.delivery.outbox.MAX_WAITING", 4)
    behind, registry = ListSink(), CollectorRegistry()
    summaries = [job_summary(time_ns=time_ns) for time_ns in range(4)]

    def shown(name, **labels):
        return registry.get_sample_value(f"rankwatch_follower_{name}", {"follower": "x", **labels})

    behind.down = True
    with open_outbox(tmp_path, FollowerMeters(registry, "x"), RESULT_TOPICS) as outbox:
        feeding = asyncio.create_task(outbox.feed(behind))
        await outbox.write([anomaly(1)])
        await soon(lambda: behind.failures, "a first attempt")
        await outbox.write([*summaries, anomaly(2)])
        feeding.cancel()
    assert (shown("lag_messages"), shown("dropped_total", reason="overflow")) == (4, 2)

    behind.down = False
    with open_outbox(tmp_path, FollowerMeters(registry, "x"), [topics.ANOMALIES]) as outbox:
        feeding = asyncio.create_task(outbox.feed(behind))
        await soon(lambda: behind.results, "what was left")
        await outbox.write([job_summary(), anomaly(3)])
        await soon(lambda: shown("lag_messages") == 0, "the rest")
        feeding.cancel()
    assert behind.results == [anomaly(1), *summaries[2:], anomaly(2), anomaly(3)]
