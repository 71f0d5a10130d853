"""Counting spans into the store: late, repeated and missing ones, and processors that crash."""

import random

import numpy as np
import pytest
from prometheus_client import CollectorRegistry

from rankwatch._internal.metrics import services as metrics
from rankwatch._internal.spans.tallies import MAX_STAGES, Tally
from rankwatch.errors import FormatError
from rankwatch.v1.services_pb2 import SpanGroup
from sinks.store import services
from stream_processors.spans import counting
from stream_processors.spans.counting import SpanCounter
from tests.spans import EPOCH_NS, Export, S, served

STAGES = {"preprocess": 30, "queue": 10, "worker/forward": 60}
LATER_NS = EPOCH_NS + 3000 * S


@pytest.fixture
def store(tmp_path):
    drops = metrics.SERVICE_DROPS.counter(CollectorRegistry())
    with services.open_services(tmp_path, drops, lambda: LATER_NS) as store:
        yield store


def apart(export, delays_s=(1, 4)):
    """Each span in a message of its own, as processes export them: the worker's after the request's."""
    groups = []
    for group in export.groups():
        for span in group.spans:
            alone = SpanGroup(format_version=1, trace_id=group.trace_id, origins=group.origins, spans=[span])
            alone.received_utc_ns = span.end_utc_ns + delays_s[span.origin] * S
            groups.append(alone)
    return sorted(groups, key=lambda group: group.received_utc_ns)


async def count(store, groups, source="0"):
    counter = SpanCounter(source)
    for offset, group in enumerate(groups):
        counter.take(offset, group.SerializeToString(), LATER_NS)
        if offset % 97 == 0:
            await store.write(counter.results())
    counter.settle_all()
    await store.write(counter.results())
    return counter


def total(store, service="api"):
    return Tally.of(service, store.windows(service, 0))


def shares(tally):
    return {stage.name: round(stage.own_s / tally.own_s, 2) for stage in tally.parts}


async def test_partitions_add_up_to_the_true_percentiles_and_shares(store):
    export = served(STAGES, 900, 200)
    groups = apart(export)
    for number in range(3):
        await count(store, [group for group in groups if group.trace_id[0] % 3 == number], str(number))
    tally = total(store)
    true_ns = [g.spans[0].end_utc_ns - g.spans[0].start_utc_ns for g in export.groups()]
    assert tally.requests.count == total(store, "worker").requests.count == 900
    assert tally.requests.latencies.quantiles_s([0.5, 0.99]) == pytest.approx(
        np.quantile(true_ns, [0.5, 0.99]) / 1e9, 0.005
    )
    assert shares(tally) == {"forward": 0.6, "preprocess": 0.3, "queue": 0.1, "POST /generate": 0}
    assert store.slowest("api", 0, 1)[0].duration_s == max(true_ns) / 1e9


@pytest.mark.parametrize("seed", range(4))
async def test_crashes_and_repeats_count_nothing_twice_and_lose_nothing(store, seed):
    chance, groups = random.Random(seed), apart(served(STAGES, 300, 1500))
    for group in chance.sample(groups, 100):
        groups.append(again := SpanGroup.FromString(group.SerializeToString()))
        again.received_utc_ns += chance.randrange(50 * S)
    log = [group.SerializeToString() for group in sorted(groups, key=lambda group: group.received_utc_ns)]
    committed = 0
    for crash_at in [*sorted(chance.sample(range(len(log)), 6)), len(log)]:
        counter = SpanCounter("0")
        for offset in range(committed, crash_at):
            counter.take(offset, log[offset], LATER_NS)
            if chance.random() < 0.03:
                await store.write(counter.results())
                committed = counter.resume_offset
        unfinished = counter.results()
        await store.write(unfinished if crash_at == len(log) else unfinished[: len(unfinished) // 2])
    counter.settle_all()
    await store.write(2 * counter.results())
    tally = total(store)
    assert committed > len(log) / 2
    assert [stage.count for stage in (tally.requests, *tally.parts)] == [300] * 5
    assert {each.spans for each in store.totals()} == {300}
    assert shares(tally) == {"forward": 0.6, "preprocess": 0.3, "queue": 0.1, "POST /generate": 0}


async def test_a_long_request_waits_for_its_root(store):
    counter = await count(store, apart(served({"preprocess": 10_000, "forward": 80_000}, 50, 1000)))
    assert shares(total(store))["POST /generate"] == 0 and not counter.outcomes["orphaned"]


async def test_spans_without_their_root_are_stages_and_no_requests(store):
    await count(store, [group for group in apart(served(STAGES, 50)) if group.spans[0].parent_id])
    tally = total(store)
    assert (tally.requests.count, tally.stages["preprocess"].count, tally.orphans) == (0, 50, 100)


@pytest.mark.parametrize("off_s", [-86400 * 400, 600])
async def test_spans_from_a_wrong_clock_are_counted_when_they_come(store, off_s):
    groups = served(STAGES, 20, epoch_ns=EPOCH_NS + off_s * S).groups(EPOCH_NS)
    await count(store, groups + groups)
    [window] = store.windows("api", 0)
    assert (window.start_utc_ns, window.requests.count, window.late) == (EPOCH_NS, 20, 60)


async def test_a_gateway_with_a_wrong_clock_closes_no_windows(store):
    groups, counter = served(STAGES, 20).groups(), SpanCounter("0")
    groups[3].received_utc_ns += 86400 * S
    groups[7].received_utc_ns -= 86400 * S
    for offset, group in enumerate(groups):
        counter.take(offset, group.SerializeToString(), EPOCH_NS + 3 * S)
        await store.write(counter.results())
    assert total(store).stages["queue"].count == 20


async def test_names_are_bounded_and_no_span_is_lost_to_that(store):
    export = Export()
    for number in range(600):
        export.span(f"user-{number}", number * 100, 1)
    await count(store, export.groups())
    assert len(store.totals()) <= MAX_STAGES + 2 and total(store).requests.count == 600
    assert sum(each.spans for each in store.totals() if each.stage) == 600


async def test_a_service_past_the_limit_gets_in_once_another_has_gone_silent(store, monkeypatch):
    monkeypatch.setattr(services, "MAX_SERVICES", 2)
    for name, time_ns in (("old", EPOCH_NS), ("a", LATER_NS), ("b", LATER_NS), ("c", LATER_NS)):
        await count(store, served({"forward": 1}, 1, epoch_ns=time_ns, service=name).groups())
    assert list(store.services()) == ["a", "b"] and not store.windows("old", 0)
    assert store.drops.labels("too_many_services")._value.get() > 0


async def test_memory_is_bounded_under_a_flood(store, monkeypatch):
    monkeypatch.setattr(counting, "MAX_WAITING_SPANS", 100)
    monkeypatch.setattr(counting, "MAX_REMEMBERED_SPANS", 300)
    counter = SpanCounter("0")
    for offset, group in enumerate(served(STAGES, 500, 1).groups()):
        counter.take(offset, group.SerializeToString(), LATER_NS)
        assert len(counter._traces) <= 25 and len(counter._seen) <= 300
    counter.settle_all()
    await store.write(counter.results())
    assert total(store).requests.count == 500


async def test_old_windows_are_added_up_and_then_forgotten(store):
    await count(store, served(STAGES, 300, 3000).groups())
    rows = len(store.windows("api", 0))
    store.clock = lambda: EPOCH_NS + 7200 * S
    store.prune()
    assert len(store.windows("api", 0)) < rows / 4 and total(store).requests.count == 300
    store.clock = lambda: EPOCH_NS + 2 * 86400 * S
    store.prune()
    assert not (store.services() or store.windows("api", 0) or store.slowest("api", 0, 1) or store.unsent(1))


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"\xff\xff", "not a protobuf SpanGroup"),
        (SpanGroup(format_version=2).SerializeToString(), "upgrade"),
        (SpanGroup(format_version=1, origins=[{}], spans=[{"origin": 3}]).SerializeToString(), "no service"),
    ],
)
def test_an_unreadable_message_is_refused_and_passed(data, reason):
    counter = SpanCounter("0")
    with pytest.raises(FormatError, match=reason):
        counter.take(7, data, LATER_NS)
    assert counter.resume_offset == 8
