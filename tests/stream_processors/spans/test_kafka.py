"""Spans through a real Kafka into a real InfluxDB, while processors come and go."""

import asyncio
import contextlib
import secrets
import time

import httpx
import pytest
from prometheus_client import CollectorRegistry

from ingest_gateway.otlp.exports import KafkaSpanStore
from rankwatch._internal.kafka import topics
from rankwatch._internal.kafka.brokers import Brokers
from rankwatch._internal.kafka.partition_host import PartitionHost
from rankwatch._internal.metrics import services as metrics
from rankwatch._internal.spans.messages import decode_group
from sinks.influx.server import InfluxServer
from sinks.influx.sink import influx_sink
from sinks.kafka.results import TopicSink
from sinks.kafka.services import encode_window, follow_windows, received_spans
from sinks.store.services import open_services
from stream_processors.spans import counting
from stream_processors.spans.kafka import count_spans
from tests.jobs import DEADLINE_S, wait_until
from tests.servers import Running, influx_rows, prometheus_series
from tests.spans import S, served
from web_console.model_servers.exports import feed_influx

pytestmark = pytest.mark.live
STAGES = {"preprocess": 75, "forward": 25}


def influx_count(stack, name):
    rows = influx_rows(stack.influx, f"SELECT sum(count) FROM rankwatch_service WHERE service = '{name}'")
    return rows and rows[0]["sum"]


async def test_a_rebalance_and_a_restart_count_nothing_twice(stack, tmp_path, monkeypatch):
    monkeypatch.setattr(counting, "_WITH_ROOT_NS", S // 5)
    brokers, name, began_ns = Brokers.parse(stack.kafka), f"api-{secrets.token_hex(4)}", time.time_ns()
    await topics.create_topics(brokers)
    drops, tasks = metrics.SERVICE_DROPS.counter(CollectorRegistry()), []

    hosts, run = [], PartitionHost.run
    monkeypatch.setattr(PartitionHost, "run", lambda host: hosts.append(host) or run(host))

    def start(work):
        tasks.append(asyncio.create_task(work))
        return tasks[-1]

    async def until(condition):
        async with asyncio.timeout(DEADLINE_S):
            while not condition():
                await asyncio.wait(tasks, timeout=0.1)

    async def stop(*some):
        for task in some:
            task.cancel()
        await asyncio.wait(some)

    async def serve(total):
        groups = served(STAGES, 60, 20, time.time_ns() - 2 * S, service=name).groups(time.time_ns())
        await KafkaSpanStore(producer).store(groups + groups[:10])
        await until(lambda: any(each[:2] == (name, "") and each.spans >= total for each in store.totals()))

    async with contextlib.AsyncExitStack() as parts:
        producer = await parts.enter_async_context(topics.connected(topics.new_producer(brokers)))
        influx = await parts.enter_async_context(influx_sink(InfluxServer(stack.influx), drops.labels("x")))
        store = parts.enter_context(open_services(tmp_path, drops))
        parts.push_async_callback(lambda: stop(*tasks))
        start(follow_windows(brokers, store))
        start(feed_influx(store, influx.write_lines))
        windows = TopicSink(producer, encode_window, drops.labels("oversize"))
        leaving = start(count_spans(brokers, windows, CollectorRegistry()))
        await serve(60)
        start(count_spans(brokers, windows, CollectorRegistry()))
        await until(lambda: len(hosts) == 2 and all(host.owned for host in hosts))
        await serve(120)
        await stop(leaving)
        await serve(180)
        assert {each.spans for each in store.totals() if each.service == name} == {180}
        await asyncio.to_thread(wait_until, lambda: influx_count(stack, name) == 180, "InfluxDB to have them")
        read = [
            decode_group(data)
            async for piece in received_spans(brokers, began_ns, time.time_ns())
            for data in piece
        ]
        assert sum(group.origins[0].service == name for group in read) == 210
        assert drops.labels("unreadable")._value.get() == 0


@pytest.mark.long
def test_a_fleet_loses_nothing_when_its_processor_and_console_are_killed(stack):
    kafka, name = ("--kafka", stack.kafka, "--http", "127.0.0.1:0"), f"api-{secrets.token_hex(4)}"
    console_flags = *kafka, "--data-dir", stack.folder / name, "--influx", stack.influx

    def start():
        return Running(stack.folder, "processor", *kafka), Running(stack.folder, "console", *console_flags)

    def send():
        export = served(STAGES, 100, 20, time.time_ns() - 3 * S, service=name).message.SerializeToString()
        headers = {"Content-Type": "application/x-protobuf"}
        url = f"{gateway.ready().http}/v1/traces"
        httpx.post(url, content=export, headers=headers, trust_env=False).raise_for_status()

    def counts():
        """Of the requests, and of each stage."""
        return {part["count"] for each in console.api("services", q=name) for part in (each, *each["stages"])}

    with Running(stack.folder, "gateway", *kafka, "--grpc", "127.0.0.1:0") as gateway:
        processor, console = start()
        with processor, console:
            processor.ready()
            console.ready()
            send()
            # The stages count at once, while their traces still wait in the processor's memory.
            wait_until(lambda: 100 in counts(), "the first spans")
            processor.kill()
            console.kill()
        send()
        processor, console = start()
        with processor, console:
            console.ready()
            wait_until(lambda: min(counts()) >= 200, "all requests")
            wait_until(lambda: influx_count(stack, name) == 200, "InfluxDB")
            query = f'rankwatch_service_requests_total{{service="{name}"}} == 200'
            wait_until(lambda: prometheus_series(stack.prometheus, query), "Prometheus")
            assert counts() == {200}
