"""An engine carries on from the checkpoints of a release as that release would have."""

import pytest

from rankwatch.anomalies import Anomaly, to_dict
from rankwatch.v1.anomaly_pb2 import Silence
from rankwatch.v1.events_pb2 import Envelope, Note
from stream_processors.engine import Engine
from tests.released.stored import assert_same, read, read_json

KINDS = ["straggler", "hang", "slowdown", "network_fault", "imbalance", "gpu_fault", "memory_growth"]
OPEN = [*KINDS, "silenced", "memory_wide"]
# Wording and figures may improve. These say which incident a record belongs to, and what became of it.
IDENTITY = [
    "id",
    "revision",
    "state",
    "reason",
    "changes",
    "kind",
    "cause",
    "severity",
    "job",
    "job_id",
    "ranks",
    "nodes",
    "victims",
    "started_at",
    "detected_at",
    "updated_at",
    "resolved_at",
    "link",
    "silence",
    "diagnosis",
]


class Case:
    """`before` is the last record before the checkpoint, and `after` what the release went on to say."""

    def __init__(self, name):
        self.folder = f"engine/{name}"
        expected = read_json(f"{self.folder}/expected.json")
        self.keys, self.now_ns = expected["keys"], expected["now_ns"]
        self.before, self.after = expected["before"], expected["after"]
        batches = Envelope.FromString(read(f"{self.folder}/batches.xz")).batches
        self.replayed, self.later = batches[: expected["replayed"]], batches[expected["replayed"] :]

    def restored(self, *, saved_again=False):
        engine = Engine()
        for index, key in enumerate(self.keys):
            engine.restore(key, read(f"{self.folder}/{index}.checkpoint"))
        assert feed(engine, self.replayed) == []
        if not saved_again:
            return engine
        successor = Engine()
        for key in self.keys:
            successor.restore(key, engine.checkpoint(key))
        assert feed(successor, self.replayed) == []
        return successor


def records(results):
    return [to_dict(result) for result in results if isinstance(result, Anomaly)]


def feed(engine, batches):
    return records(
        result
        for batch in batches
        for result in engine.ingest(batch, batch.end_ns + batch.clock.utc_offset_ns)
    )


def identities(found):
    return [{name: record.get(name) for name in IDENTITY} for record in found]


@pytest.mark.parametrize("kind", KINDS)
def test_the_fixtures_hold_an_open_incident_of_each_kind(kind):
    assert [(record["kind"], record["state"]) for record in Case(kind).before] == [(kind, "open")]


@pytest.mark.parametrize("saved_again", [False, True], ids=["restored", "saved_again"])
@pytest.mark.parametrize("name", [*OPEN, "memory_floors"])
def test_the_engine_goes_on_with_the_same_ids_and_revisions(name, saved_again):
    case = Case(name)
    found = feed(case.restored(saved_again=saved_again), case.later)
    assert_same(identities(found), identities(case.after))
    for record, released in zip(found, case.after, strict=True):
        for key, value in released["evidence"].items():
            close = value if isinstance(value, str) else pytest.approx(value, rel=0.03, abs=1e-3)
            assert record["evidence"][key] == close, key


@pytest.mark.parametrize("name", OPEN)
def test_an_incident_that_is_never_heard_of_again_is_closed_under_its_id(name):
    case = Case(name)
    [before] = case.before
    last = records(case.restored().advance(case.now_ns + 86_400 * 10**9))[-1]
    assert (last["id"], last["state"], last["reason"]) == (before["id"], "resolved", "data_lost")
    assert last["revision"] > before["revision"]
    for field in ("kind", "ranks", "nodes", "started_at", "detected_at", "diagnosis"):
        assert_same(last.get(field), before.get(field))


@pytest.mark.parametrize(
    ("name", "bytes_per_s"), [("memory_floors", 8e6), ("memory_growth", 8e6), ("memory_wide", 2e8)]
)
def test_a_leak_is_reported_with_its_rate_without_being_learned_again(name, bytes_per_s):
    case = Case(name)
    first = feed(case.restored(), case.later)[0]
    assert (first["kind"], first["state"], first["ranks"]) == ("memory_growth", "open", [2])
    assert first["evidence"]["bytes_per_s"] == pytest.approx(bytes_per_s, rel=0.1)


def test_that_leak_cannot_be_found_so_soon_from_the_batches_alone():
    case = Case("memory_floors")
    assert case.before == feed(Engine(), [*case.replayed, *case.later]) == []


def test_a_silence_keeps_its_expiry_and_the_diagnosis_and_link_stay():
    case = Case("silenced")
    [before] = case.before
    assert (before["silence"]["author"], before["diagnosis"]["location"]["line"]) == ("ann", 42)
    first, *_, last = feed(case.restored(), case.later)
    assert (first["changes"], first.get("silence")) == (["silence"], None)
    assert last["state"] == "resolved"
    assert_same(last["diagnosis"], before["diagnosis"])
    assert last["link"] == f"http://console/anomalies/{before['id']}"


def test_a_silence_that_was_ended_does_not_come_back():
    case = Case("silenced")
    engine, expires_at = case.restored(), {"seconds": case.now_ns // 10**9 + 3600}
    marks = [
        [each.silence.id for each in engine.apply_control_event(Note(silence=silence), case.now_ns)]
        for silence in (Silence(id=name, kind="straggler", expires_at=expires_at) for name in ("s2", "s3"))
    ]
    assert marks == [[], ["s3"]]
