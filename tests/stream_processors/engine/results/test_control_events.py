"""Diagnoses and silences on their way into the record."""

import pytest

from rankwatch._internal.model.silences import covers
from rankwatch._internal.model.thresholds import Thresholds
from rankwatch.anomalies import Anomaly, Kind, from_dict, to_dict
from rankwatch.v1.anomaly_pb2 import Diagnosis, Silence
from rankwatch.v1.events_pb2 import DiagnosisNote, Note
from stream_processors.engine import Engine
from stream_processors.engine.detectors.base import Finding, Verdict
from stream_processors.engine.results.incidents import Context, Incident, Incidents
from stream_processors.engine.support import state_codec
from stream_processors.simulator import Fault, Scenario, simulate
from tests.stream_processors.engine.feeding import feed, records, utc_ns
from web_console.bad_nodes.ranking import rank_nodes

SECOND = 10**9


@pytest.fixture(scope="module")
def batches():
    """Rank 1 is slow from about the 20th second to the 55th."""
    fault = Fault("slow_gpu", (1,), 0.3, onset=40, until=95)
    return list(simulate(Scenario(name="team/a[1]", ranks=4, steps=170, step_s=0.5, faults=(fault,))))


@pytest.fixture
def opened(batches):
    engine = Engine()
    [record] = records(feed(batches[:45], engine, finish=False))
    return engine, record, utc_ns(batches[44])


def diagnosis(record, state="done", attempt=1):
    event = Diagnosis(state=state, attempt=attempt, summary=f"{state} {attempt}")
    return Note(diagnosis=DiagnosisNote(key=f"job/{record.job_id}", anomaly_id=record.id, diagnosis=event))


def silence(expires_ns, name="s1", *, ended=False, **matchers):
    note = Note(silence=Silence(id=name, author="ann", reason="known", **matchers or {"job": "team/*"}))
    note.silence.expires_at.FromNanoseconds(expires_ns)
    if ended:
        note.silence.ended_at.FromNanoseconds(1)
    return note


def restored(engine, batches):
    again, keys = Engine(), engine.keys()
    for key in keys:
        again.restore(key, engine.checkpoint(key))
    assert records(feed(batches, again, finish=False)) == []
    return again


def test_a_diagnosis_is_a_revision_and_stays_through_a_restart_and_the_resolution(batches, opened):
    engine, first, now = opened
    [running] = engine.apply_control_event(diagnosis(first, "running"), now)
    [done] = engine.apply_control_event(diagnosis(first), now)
    assert [(each.id, each.revision) for each in (running, done)] == [(first.id, 2), (first.id, 3)]
    assert (done.changes, done.summary, done.diagnosis.summary) == (["diagnosis"], first.summary, "done 1")
    assert from_dict(to_dict(done)) == done

    engine = restored(engine, batches[:45])
    assert (
        engine.apply_control_event(diagnosis(first), now)
        == engine.apply_control_event(diagnosis(first, "running"), now)
        == []
    )
    last = records(feed(batches[45:], engine))[-1]
    assert (last.state, last.diagnosis, last.changes[0]) == ("resolved", done.diagnosis, "state")


def test_a_diagnosis_reaches_an_incident_that_has_just_resolved(batches):
    engine = Engine()
    last = records(feed(batches, engine))[-1]
    [late] = engine.apply_control_event(diagnosis(last, "failed"), utc_ns(batches[-1]))
    assert (late.revision, late.state, late.resolved_at) == (last.revision + 1, "resolved", last.resolved_at)
    assert engine.apply_control_event(diagnosis(last, attempt=2), 0)[0].diagnosis.summary == "done 2"


@pytest.mark.parametrize(
    ("kind", "recovers", "ranks", "stands"),
    [
        (Kind.STRAGGLER, True, (1,), True),
        (Kind.STRAGGLER, False, (1, 2), True),
        (Kind.STRAGGLER, False, (2,), False),
        (Kind.HANG, False, (2,), True),
        (Kind.HANG, True, (1,), False),
    ],
)
def test_a_root_cause_is_withdrawn_when_it_is_that_of_another_fault(kind, recovers, ranks, stands):
    incidents = Incidents(Thresholds())

    def judge(at_s, *culprits):
        finding = Finding(
            subject="s", kind=kind, started=at_s, ranks=culprits, summary="", evidence={}, advice=()
        )
        verdict = Verdict([finding]) if culprits else Verdict(cleared={"s"})
        return list(incidents.apply("d", verdict, Context(at_s * SECOND, 0)))

    [first] = judge(0, 1)
    event = Diagnosis(state="done", attempt=1, summary="It is f.", ranks=[1], location={"function": "f"})
    [diagnosed] = incidents.diagnose(first.id, event, SECOND)
    if recovers:
        assert [each.diagnosis for each in judge(10) + judge(200)] == [event]
    [later] = judge(300, *ranks)
    assert (later.id, diagnosed.diagnosis, later.diagnosis.attempt) == (first.id, event, 1)
    assert (later.diagnosis.state == "done", later.diagnosis.HasField("location")) == (stands, stands)
    assert later.diagnosis.summary.endswith("It is f.")


def test_notes_for_what_the_engine_does_not_hold_change_nothing(opened):
    engine, record, now = opened
    strangers = Anomaly(id="other", job_id=record.job_id), Anomaly(id=record.id, job_id="other")
    assert [engine.apply_control_event(note, now) for note in (*map(diagnosis, strangers), Note())] == [
        [],
        [],
        [],
    ]


def test_a_silence_marks_the_first_revision_also_after_a_restart_and_ends_by_itself(batches):
    engine = Engine()
    engine.apply_control_event(silence(utc_ns(batches[45])), utc_ns(batches[0]))
    engine.apply_control_event(Note(link_prefix="http://console/anomalies/"), utc_ns(batches[0]))
    first, second, *_ = records(feed(batches, restored(engine, [])))
    assert (first.revision, first.silence.author) == (1, "ann")
    assert first.link == f"http://console/anomalies/{first.id}"
    assert (second.state, second.changes, second.HasField("silence")) == ("open", ["silence"], False)


def test_a_silence_expires_while_no_batch_comes(opened):
    engine, _, now = opened
    [marked] = engine.apply_control_event(silence(now + 2 * SECOND), now)
    assert marked.silence.id == "s1"
    assert records(engine.advance(now + SECOND)) == []
    assert [each.HasField("silence") for each in records(engine.advance(now + 2 * SECOND))] == [False]


def test_the_longest_silence_marks_and_an_ended_one_never_comes_back(opened):
    engine, _, now = opened
    short, long = silence(now + 100 * SECOND, "short"), silence(now + 200 * SECOND, "long")
    ends = [silence(now + 200 * SECOND, name, ended=True) for name in ("long", "short")]
    elsewhere = silence(now + 300 * SECOND, "elsewhere", node="gpu-*")
    marks = [
        [each.silence.id for each in engine.apply_control_event(note, now)]
        for note in (long, short, long, elsewhere, ends[0], long, ends[1], ends[1])
    ]
    assert marks == [["long"], [], [], [], ["short"], [], [""], []]


@pytest.mark.parametrize(
    ("matchers", "covered"),
    [
        ({"job": "team/a[1]"}, True),
        ({"job": "id-7"}, True),
        ({"job": "team"}, False),
        ({"job": "team/?[1]", "kind": "hang"}, True),
        ({"job": "team/*", "kind": "straggler"}, False),
        ({"node": "gpu-*"}, True),
        ({"node": "gpu-1"}, False),
        ({"anomaly_id": "a1"}, True),
        ({"anomaly_id": "a"}, False),
    ],
)
def test_what_a_silence_covers(matchers, covered):
    record = Anomaly(id="a1", job="team/a[1]", job_id="id-7", kind="hang", nodes=["gpu-1", "gpu-2"])
    assert covers(Silence(**matchers), record) == covered


def test_a_pattern_does_not_cover_an_anomaly_that_has_no_job_or_no_node():
    assert not covers(Silence(job="*"), Anomaly(nodes=["idle"]))
    assert not covers(Silence(node="*"), Anomaly(job="slowdown"))


def stored(incidents, without=()):
    """Return the incidents as a checkpoint gives them back."""
    documents = [state_codec.decode(state_codec.encode(each)) for each in incidents.save()]
    return [
        state_codec.convert({k: v for k, v in each.items() if k not in without}, Incident)
        for each in documents
    ]


def slow_rank(incidents, at_s, cause, ranks=(1,)):
    finding = Finding(
        subject="s",
        kind=Kind.STRAGGLER,
        cause=cause,
        started=0,
        ranks=ranks,
        nodes=("n",),
        summary="",
        evidence={},
        advice=("Look at n.",),
    )
    return list(incidents.apply("d", Verdict([finding]), Context(at_s * SECOND, 0)))


CODE_AT_FAULT = Diagnosis(state="done", attempt=1, ranks=[1], cause="user_code", cleared_ranks=[1])


@pytest.mark.parametrize(
    ("detected", "shown"),
    [
        ("cpu_contention", "user_code"),
        ("unknown", "user_code"),
        ("gpu_thermal", "gpu_thermal"),
        ("storage", "storage"),
    ],
)
def test_code_at_fault_replaces_its_symptoms_and_clears_the_node_also_after_a_restart(detected, shown):
    incidents, again = Incidents(Thresholds()), Incidents(Thresholds())
    [first] = slow_rank(incidents, 0, detected)
    [diagnosed] = incidents.diagnose(first.id, CODE_AT_FAULT, SECOND)
    assert ("cause" in diagnosed.changes) == (shown != detected)
    again.load(stored(incidents))
    assert slow_rank(again, 10, detected) == []
    [later] = slow_rank(again, 100, detected)
    for record in (diagnosed, later):
        assert (record.cause, record.advice == first.advice) == (shown, shown == detected)
        assert bool(rank_nodes([record])) == (shown == detected)


@pytest.mark.parametrize("ranks", [(2,), (1, 2)])
def test_the_detectors_cause_is_back_when_another_rank_is_slow(ranks):
    incidents = Incidents(Thresholds())
    [first] = slow_rank(incidents, 0, "cpu_contention")
    list(incidents.diagnose(first.id, CODE_AT_FAULT, SECOND))
    [later] = slow_rank(incidents, 10, "cpu_contention", ranks)
    assert (later.cause, later.advice) == ("cpu_contention", ["Look at n."])


def test_an_incident_that_the_last_release_saved_keeps_its_cause():
    incidents, again = Incidents(Thresholds()), Incidents(Thresholds())
    [first] = slow_rank(incidents, 0, "gpu_thermal")
    again.load(stored(incidents, without=("cause", "advice")))
    [diagnosed] = again.diagnose(first.id, Diagnosis(state="failed", attempt=1), SECOND)
    assert (diagnosed.cause, diagnosed.advice) == (first.cause, first.advice)


@pytest.mark.parametrize(("state", "advice"), [("done", []), ("inconclusive", ["Look at n."])])
def test_a_root_cause_ends_the_advice_on_where_to_search(state, advice):
    incidents = Incidents(Thresholds())
    [first] = slow_rank(incidents, 0, "unknown")
    [diagnosed] = incidents.diagnose(first.id, Diagnosis(state=state, attempt=1, ranks=[1]), SECOND)
    assert (diagnosed.cause, diagnosed.advice) == ("unknown", advice)
