import asyncio
import dataclasses
import io
import json
import time
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry

from rankwatch._internal.model.batches import encode_envelopes
from rankwatch._internal.model.thresholds import ThresholdPolicy
from rankwatch.anomalies import Anomaly
from rankwatch.errors import NewerFormatError
from rankwatch.v1.events_pb2 import Batch, Envelope
from sinks.prometheus.sink import exposition
from stream_processors.engine import Engine
from stream_processors.live.checkpoint import Checkpoint, DamagedCheckpointError
from stream_processors.live.meters import Meters
from stream_processors.live.partition import Partition
from stream_processors.simulator import Fault, Scenario, simulate
from tests.sinks.results import ListSink
from tests.stream_processors.engine.feeding import records, utc_ns
from tests.stream_processors.live.events import SLOW_RANK, slow_rank_scenario

ENVELOPES = [
    envelope
    for batch in simulate(slow_rank_scenario("job"))
    for envelope in encode_envelopes([batch], batch.end_ns + batch.clock.utc_offset_ns)
]
MIDDLE, END = len(ENVELOPES) // 2, len(ENVELOPES)


class ListLog:
    def __init__(self, envelopes=ENVELOPES):
        self.envelopes = envelopes
        self.checkpoint = None
        self.rejected = []
        self.deleted_below = 0

    async def read(self, start, stop):
        for offset in range(max(start, self.deleted_below), stop):
            yield offset, self.envelopes[offset]

    async def end_offset(self):
        return len(self.envelopes)

    async def load_checkpoint(self):
        return self.checkpoint

    async def save_checkpoint(self, checkpoint):
        self.checkpoint = checkpoint.encode()

    def reject(self, data, reason):
        self.rejected.append(reason)


async def restored(log, sink, registry=None):
    partition = Partition(log, sink, ThresholdPolicy(), Meters(registry or CollectorRegistry()))
    await partition.restore()
    return partition


async def judged(log, sink, until=END):
    partition = await restored(log, sink)
    await partition.catch_up(until)
    await partition.flush(final=True)
    return sink


def story(sink):
    """Each change of state, with repeats left out."""
    records = [each for each in sink.results if isinstance(each, Anomaly)]
    return list(dict.fromkeys((each.id, each.kind, each.state, each.reason, *each.ranks) for each in records))


@pytest.fixture(scope="module")
def undisturbed():
    told = story(asyncio.run(judged(ListLog(), ListSink())))
    assert [line[1:] for line in told] == [
        ("straggler", "open", "", SLOW_RANK),
        ("straggler", "resolved", "recovered", SLOW_RANK),
    ]
    return told


async def test_only_an_unsent_anomaly_is_news():
    sink = ListSink()
    partition = await restored(ListLog(), sink)
    for offset, envelope in enumerate(ENVELOPES):
        await partition.take(offset, envelope)
        had_news, before = partition.has_urgent_result, len(records(sink.results))
        await partition.flush()
        assert (had_news, partition.has_urgent_result) == (len(records(sink.results)) > before, False)
    assert records(sink.results)


@settings(max_examples=4)
@given(st.lists(st.integers(1, END), min_size=2, max_size=2).map(sorted))
async def test_a_crash_anywhere_changes_no_incident(undisturbed, offsets):
    checkpointed, crashed = offsets
    log, sink = ListLog(), ListSink()
    await judged(log, sink, checkpointed)
    saved = log.checkpoint
    await judged(log, sink, crashed)
    log.checkpoint = saved
    assert story(await judged(log, sink)) == undisturbed


async def test_a_restart_refills_the_windows_and_gives_the_same_records():
    whole, log, resumed = await judged(ListLog(), ListSink()), ListLog(), ListSink()
    await judged(log, resumed, MIDDLE)
    assert 0 < Checkpoint.decode(log.checkpoint).replay_offset < MIDDLE
    await judged(log, resumed)

    def timeline(sink):
        return [
            (each.revision, each.updated_at)
            if isinstance(each, Anomaly)
            else (each.time_utc_ns, each.job.state)
            for each in sink.results
        ]

    assert timeline(resumed) == timeline(whole)


async def test_repeated_and_skipped_offsets_are_taken_once(undisturbed):
    sink = ListSink()
    partition = await restored(ListLog(), sink)
    for offset in (3, 3, 0, MIDDLE, 7, END - 1):
        await partition.take(offset, ENVELOPES[offset])
    await partition.flush()
    assert story(sink) == undisturbed
    last = [each.job for each in sink.results if not isinstance(each, Anomaly) and each.HasField("job")][-1]
    assert (last.repeated_batches, last.missing_batches) == (0, 0)


async def test_no_checkpoint_is_saved_until_the_results_are_out(undisturbed):
    log, sink = ListLog(), ListSink()
    partition = await restored(log, sink)
    for offset in range(MIDDLE):
        await partition.take(offset, ENVELOPES[offset])
    sink.down = True
    with pytest.raises(OSError, match="down"):
        await partition.flush(final=True)
    assert log.checkpoint is None
    sink.down = False
    await partition.flush(final=True)
    assert story(sink) == undisturbed[:1]
    assert Checkpoint.decode(log.checkpoint).next_offset == MIDDLE


async def test_a_bad_message_or_an_engine_failure_harms_no_other(undisturbed, monkeypatch):
    ingest = Engine.ingest
    monkeypatch.setattr(Engine, "ingest", lambda *given: 1 / 0 if given[1].node == "bug" else ingest(*given))
    bad = [b"\xff", Envelope(format_version=9).SerializeToString()]
    bad += [*encode_envelopes([Batch()], 1), *encode_envelopes([Batch(format_version=1, node="bug")], 1)]
    log = ListLog(ENVELOPES[:MIDDLE] + bad + ENVELOPES[MIDDLE:])
    assert story(await judged(log, ListSink(), len(log.envelopes))) == undisturbed
    for reason, words in zip(
        log.rejected, ["protobuf", "format 9", "no format", "engine failed"], strict=True
    ):
        assert words in reason


@pytest.mark.parametrize("loss", ["state", "events"])
async def test_an_incident_that_cannot_be_carried_on_is_closed(undisturbed, loss):
    log, sink = ListLog(), ListSink()
    await judged(log, sink, MIDDLE)
    if loss == "state":
        checkpoint = Checkpoint.decode(log.checkpoint)
        log.checkpoint = dataclasses.replace(
            checkpoint, states=dict.fromkeys(checkpoint.states, (b"?", 0))
        ).encode()
    else:
        log.envelopes = []
    await (await restored(log, sink)).flush()
    assert story(sink) == [
        undisturbed[0],
        (undisturbed[0][0], "straggler", "resolved", "data_lost", SLOW_RANK),
    ]


@pytest.fixture(scope="module")
def halfway():
    """The checkpoint while the anomaly is open."""
    log = ListLog()
    asyncio.run(judged(log, ListSink(), MIDDLE))
    return log.checkpoint


def log_with(checkpoint, envelopes=ENVELOPES):
    log = ListLog(envelopes)
    log.checkpoint = checkpoint
    return log


def with_index(checkpoint, **changes):
    rewritten = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(checkpoint)) as before, zipfile.ZipFile(rewritten, "w") as archive:
        archive.writestr("index.json", json.dumps(json.loads(before.read("index.json")) | changes))
        archive.writestr("states", before.read("states"))
    return rewritten.getvalue()


async def test_a_damaged_checkpoint_is_passed_over_and_counted(halfway):
    registry = CollectorRegistry()
    assert (await restored(log_with(halfway[:-40]), ListSink(), registry)).next_offset == END
    assert registry.get_sample_value("rankwatch_processor_checkpoints_total", {"outcome": "damaged"}) == 1


@settings(max_examples=300)
@given(st.data())
def test_a_checkpoint_with_a_wrong_byte_is_never_misread(halfway, data):
    spoilt = bytearray(halfway)
    spoilt[data.draw(st.integers(0, len(halfway) - 1))] ^= data.draw(st.integers(1, 255))
    try:
        checkpoint = Checkpoint.decode(bytes(spoilt))
    except DamagedCheckpointError:
        return
    assert checkpoint == Checkpoint.decode(halfway)


@pytest.mark.parametrize("part", ["index", "anomaly", "state"])
async def test_a_checkpoint_with_any_newer_part_is_refused(halfway, part):
    checkpoint = Checkpoint.decode(halfway)
    states = {key: (state[:4] + b"\x02" + state[5:], at) for key, (state, at) in checkpoint.states.items()}
    newer = {
        "index": with_index(halfway, format_version=2),
        "anomaly": with_index(halfway, open_anomalies=[{"format_version": 2}]),
        "state": dataclasses.replace(checkpoint, states=states).encode(),
    }[part]
    with pytest.raises(NewerFormatError, match="format 2"):
        await restored(log_with(newer), ListSink())


async def test_fields_of_a_later_release_pass(halfway, undisturbed):
    unknown_field = b"\xf8\x3f\x01"
    log = log_with(with_index(halfway, later=[1]), [envelope + unknown_field for envelope in ENVELOPES])
    assert story(await judged(log, ListSink()))[-1] == undisturbed[-1]
    assert log.rejected == []


async def test_nothing_more_is_read_while_too_many_results_wait(undisturbed, monkeypatch):
    monkeypatch.setattr("stream_processors.live.partition._MAX_UNSENT", 5)
    sink = ListSink()
    sink.down = True
    partition = await restored(ListLog(), sink)
    for _ in range(2):
        with pytest.raises(OSError, match="down"):
            await partition.take(END - 1, ENVELOPES[-1])
    assert partition.next_offset < MIDDLE // 2
    sink.down = False
    await partition.take(END - 1, ENVELOPES[-1])
    await partition.flush()
    assert story(sink) == undisturbed


async def test_messages_that_kafka_deleted_unread_are_counted(halfway):
    log, registry = log_with(halfway), CollectorRegistry()
    partition = await restored(log, ListSink(), registry)
    log.deleted_below = MIDDLE + 7
    await partition.catch_up(MIDDLE + 10)
    assert registry.get_sample_value("rankwatch_processor_dropped_total", {"reason": "expired_message"}) == 7


async def test_after_a_long_outage_a_job_is_lost_only_if_its_agents_stay_away(halfway, undisturbed):
    sink, back_ns = ListSink(), time.time_ns() + 3600 * 10**9
    partition = await restored(log_with(halfway), sink)
    for seconds in (0, 20):
        partition.advance(back_ns + seconds * 10**9)
    await partition.flush()
    assert story(sink) == []
    assert b"rankwatch_anomaly_open" in exposition([partition.metrics])
    partition.advance(back_ns + 31 * 10**9)
    await partition.flush(final=True)
    assert story(sink) == [(undisturbed[0][0], "straggler", "resolved", "data_lost", SLOW_RANK)]
    assert exposition([partition.metrics]) == b""


def node_envelopes(node, times_ns):
    for number, time_ns in enumerate(times_ns):
        yield from encode_envelopes(
            [Batch(format_version=1, node=node, sequence=number, end_ns=time_ns)], time_ns
        )


async def test_a_job_expires_while_a_backlog_is_read_and_frees_the_log():
    later_ns = Envelope.FromString(ENVELOPES[MIDDLE]).received_utc_ns
    log = ListLog([*ENVELOPES[:MIDDLE], *node_envelopes("n", range(later_ns, later_ns + 400 * 10**9, 10**9))])
    sink = await judged(log, ListSink(), len(log.envelopes))
    assert story(sink)[-1][3] == "data_lost"
    checkpoint = Checkpoint.decode(log.checkpoint)
    assert (list(checkpoint.states), checkpoint.replay_offset > MIDDLE) == (["node/n"], True)


async def test_a_silent_node_is_still_missed_after_a_restart():
    log = ListLog([*node_envelopes("quiet", [time.time_ns() - 1000 * 10**9])])
    await judged(log, ListSink(), 1)
    page = exposition([(await restored(log, ListSink())).metrics]).decode()
    assert float(page.split('rankwatch_node_data_age_s{node="quiet"} ')[1]) >= 1000


async def test_a_pipeline_keeps_its_baseline_over_a_restart():
    job = Scenario(
        layout="pipeline", ranks_per_node=4, steps=90, step_s=0.5, faults=(Fault("slow_gpu", (5,), 0.3, 25),)
    )
    envelopes = [data for batch in simulate(job) for data in encode_envelopes([batch], utc_ns(batch))]
    log, whole, resumed = ListLog(envelopes), ListSink(), ListSink()
    await judged(ListLog(envelopes), whole, len(envelopes))
    await judged(log, resumed, len(envelopes) * 4 // 5)
    await judged(log, resumed, len(envelopes))
    costs = [
        [each.evidence["job_slowdown_ratio"] for each in records(sink.results)] for sink in (whole, resumed)
    ]
    assert costs[0] and costs[1] == pytest.approx(costs[0], rel=1e-3)
