"""Files of spans in `analyze` and `diff`: findings for serving, and requests on the timeline."""

import gzip
import json
import random

import pytest

from tests.profile_analysis.made import (
    COMPUTING,
    EPOCH_US,
    MadeTrace,
    kinds,
    sampled_thread,
    samples_json,
    steady,
)
from tests.spans import SERVER, Export, served

HEALTHY = {"parse request": 1, "preprocess": 6, "queue": 8, "worker/forward": 40, "serialize": 1}


def one_at_a_time(visible_queue=True, **model):
    """A model that takes 50 ms, and is sent a request every 50 ms with four always ahead of it."""
    export = Export()
    for number in range(400):
        export.request(50 * number, {"queue" if visible_queue else "": 200, "forward": 49}, **model)
    return export


def fastapi_alone():
    """What OpenTelemetry's instrumentation sends unaided: no span for the model, whose answers vary."""
    receive, send = "POST /generate http receive", "POST /generate http send"
    export, chance = Export(), random.Random(1)
    for number in range(300):
        length = 3000 if chance.random() < 0.06 else 80
        root = export.span("POST /generate", 200 * number, length, kind=SERVER)
        export.span(receive, 200 * number, 0.1, root)
        export.span(send, 200 * number + length - 0.1, 0.1, root)
    return export


def coarse_clock():
    """Requests that end at one tick of the clock, and spend no time by it in the model."""
    export = Export()
    for _ in range(30):
        export.request(0, {"queue": 10, "forward": 0})
    return export


def drawn(slow_ratio, slow):
    chance = random.Random(1)
    return lambda _: HEALTHY | slow if chance.random() < slow_ratio else HEALTHY


FAULTS = {
    "preprocessing": (lambda: served(HEALTHY | {"preprocess": 90}), "slow_stage", "preprocess"),
    "for a minute of three": (
        lambda: served(lambda n: HEALTHY | {"preprocess": 900 if 60 < n < 120 else 6}, 180, 1000),
        "slow_stage",
        "preprocess",
    ),
    "an unknown stage": (lambda: served(HEALTHY | {"store/look up": 90}), "slow_stage", "look up"),
    "no stage at all": (lambda: served(HEALTHY | {"": 90}), "slow_stage", "POST /generate"),
    "decoding": (lambda: served(HEALTHY | {"decode_image": 30}), "slow_decoding", "decode_image"),
    "serialisation": (lambda: served(HEALTHY | {"serialize": 30}), "slow_serialization", "serialize"),
    "batches of one": (lambda: one_at_a_time(batch_size=1), "no_batching", "forward"),
    "never two at once": (one_at_a_time, "no_batching", "forward"),
    "a lock around the model": (lambda: one_at_a_time(False), "no_batching", "forward"),
    "full batches": (lambda: served(HEALTHY | {"queue": 200}, batch_size=8), "queueing", "queue"),
    "a tail": (lambda: served(drawn(0.06, {"preprocess": 500})), "tail_latency", "preprocess"),
    "a slower model": (
        lambda: served(lambda n: HEALTHY | {"worker/forward": 40 if n < 300 else 130}, 600, 250),
        "latency_rise",
        "forward",
    ),
}
CONTROLS = {
    "steady": lambda: served(HEALTHY),
    "light load in batches of one": lambda: served(HEALTHY, batch_size=1),
    "a model of unknown name": lambda: served({"preprocess": 3, "run_net": 80}),
    "one bare span": lambda: served({"": 80}),
    "answers of any length": lambda: served(drawn(0.05, {"worker/forward": 3000})),
    "a language model": lambda: served({"tokenize": 2, "prefill": 30, "decode": 900, "detokenize": 2}),
    "too quick to matter": lambda: served({"preprocess": 2, "queue": 3, "forward": 0.5}),
    "FastAPI's own spans": fastapi_alone,
    "a coarse clock": coarse_clock,
    "a burst that waits in no stage": lambda: served(lambda n: HEALTHY | {"": 2000 * (125 < n < 170)}),
    "a cold start": lambda: served(HEALTHY | {"preprocess": 900}, 5),
    "a burst": lambda: served(lambda n: HEALTHY | {"queue": 2000 if 125 < n < 170 else 5}, batch_size=6),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named_and_nothing_else(analyze, tmp_path, fault):
    make, kind, stage = FAULTS[fault]
    findings = analyze(make().save(tmp_path / "spans.json"))["findings"]
    assert [(finding["kind"], finding["evidence"]["stage"]) for finding in findings] == [(kind, stage)]


@pytest.mark.parametrize("control", CONTROLS)
def test_a_healthy_service_has_no_findings(analyze, tmp_path, control):
    assert kinds(analyze(CONTROLS[control]().save(tmp_path / "spans.json"))) == []


def test_a_collectors_file_gives_the_same_as_one_export(analyze, cli, tmp_path):
    path = served(HEALTHY, 30).save(tmp_path / "one.json")
    lines = [json.dumps({"resourceSpans": [each]}) for each in json.loads(path.read_text())["resourceSpans"]]
    text = "\r\n".join([*lines, '{"resourceMetrics": []}', lines[0], lines[1][:99]])
    (saved := tmp_path / "collector.gz").write_bytes(gzip.compress(text.encode("utf-8-sig")))
    document = analyze(saved)
    assert document["services"] == analyze(path)["services"] and "half a line" in document["warnings"][0]
    assert "forward in worker" in cli("analyze", path)[1]
    path.write_text("\n".join([lines[0], lines[1][:99], lines[1]]))
    status, _, errors = cli("analyze", path)
    assert status == 2 and "from line 2 on" in errors


def test_a_gpu_that_works_little_while_it_serves_is_underused(analyze, tmp_path):
    served(HEALTHY, 30, epoch_ns=EPOCH_US * 1000).save(tmp_path / "spans.json")
    steady().save(tmp_path / "trace.json")
    assert "gpu_underused" not in kinds(analyze(tmp_path))
    idle = MadeTrace()
    for start in range(10, 3_000_000, 100_000):
        idle.kernel("gemm", start, 2000)
    idle.save(tmp_path / "trace.json")
    [finding] = [each for each in analyze(tmp_path)["findings"] if each["kind"] == "gpu_underused"]
    assert finding["evidence"]["gpu_utilization_ratio"] == pytest.approx(0.02, abs=0.002)


def test_perfetto_has_the_requests_of_the_profiled_process_on_its_clock(cli, tmp_path):
    steady().save(tmp_path / "trace.json")
    export = Export(EPOCH_US * 1000)
    for start, pid in ((1, 9), (2, 9), (3, 10), (60_000, 9)):
        # The front end's clock is 5 s ahead.
        root = export.span("request", 5000 + start - 0.5, 3, process={"host.name": "front"})
        export.span("forward", start, 2, root, "worker", {"host.name": "gpu", "process.pid": pid}, SERVER)
    export.save(tmp_path / "spans.json")
    assert cli("analyze", tmp_path, "--perfetto", tmp_path / "merged.json")[0] == 0
    events = [
        e
        for e in json.loads((tmp_path / "merged.json").read_text())["traceEvents"]
        if e.get("cat") == "request"
    ]
    assert sorted((event["ts"], event["name"]) for event in events) == [
        (500, "request"),
        (1000, "forward"),
        (1500, "request"),
        (2000, "forward"),
    ]
    assert len({event["tid"] for event in events}) == 4


@pytest.mark.parametrize(
    ("new", "status", "verdict", "stages"),
    [
        (lambda: served(HEALTHY, seed=1), 0, "noise", []),
        (lambda: served(HEALTHY, every_ms=600, seed=1), 0, "noise", []),
        (lambda: served(lambda n: HEALTHY | {"queue": 900 if n in (7, 99) else 8}), 0, "noise", []),
        (lambda: served(HEALTHY | {"preprocess": 20}), 1, "slower", ["preprocess"]),
        (lambda: served(drawn(0.1, {"queue": 300})), 1, "slower", ["queue"]),
        (lambda: served(HEALTHY | {"worker/forward": 20}), 0, "faster", ["forward"]),
    ],
    ids=["same", "less load", "two outliers", "slower stage", "longer tail", "faster"],
)
def test_diff_gates_on_p99(cli, tmp_path, new, status, verdict, stages):
    paths = served(HEALTHY).save(tmp_path / "base.json"), new().save(tmp_path / "new.json")
    found, out, _ = cli("diff", *paths, "--fail-over", "10%", "--json")
    [change] = json.loads(out)["changes"]
    assert (found, change["request_verdict"], [row["name"] for row in change["stages"]]) == (
        status,
        verdict,
        stages,
    )


def test_a_sweep_compares_throughput_and_p99(cli, tmp_path):
    paths = [
        served({"forward": 2 * every}, 150, every).save(tmp_path / f"{every}.json") for every in (10, 20, 40)
    ]
    profiles = json.loads(cli("diff", *paths, "--json")[1])["profiles"]
    assert [each["requests_per_s"] for each in profiles] == pytest.approx([100, 50, 25], 0.02)
    assert [each["request_p99_us"] for each in profiles] == pytest.approx([22e3, 44e3, 88e3], 0.02)
    status, out, _ = cli("diff", *paths, "--fail-over", "10%")
    assert status == 1 and "fewer requests a second" in out and "Requests/s" in out


def test_requests_that_the_captures_own_pause_held_up_are_left_out(tmp_path, analyze):
    """The worker, PID 9, stands still from the fourth second to the seventh, and its queue fills."""
    export = Export()
    for start in range(0, 5000, 50):
        held = max(7000 - start - 200, 0) * (start + 200 >= 4000)
        stages = {"preprocess": 200, "queue": 1 + held, "worker/forward": 20}
        export.request(start, stages, process={"process.pid": 8})
    export.save(tmp_path / "requests.otlp.json")
    assert analyze(tmp_path)["services"][0]["stages"][0]["name"] == "queue"
    (folder := tmp_path / "rank0").mkdir()
    (folder / "samples.json").write_text(samples_json(sampled_thread((100, COMPUTING, 1))))
    pause = {"start_ns": export.epoch_ns + 4 * 10**9, "end_ns": export.epoch_ns + 7 * 10**9}
    (folder / "pauses.json").write_text(
        json.dumps({"format": "rankwatch.pauses", "version": 1, "pauses": [pause]})
    )
    document = analyze(tmp_path)
    assert [(each["kind"], each["evidence"]["stage"]) for each in document["findings"]] == [
        ("slow_stage", "preprocess")
    ]
    queue = next(stage for stage in document["services"][0]["stages"] if stage["name"] == "queue")
    assert queue["p99_s"] < 0.002
    assert document["warnings"] == ["Left out 24 of 100 requests: the capture held them up."]


def test_a_capture_of_the_last_release_lists_no_pause_and_made_one_when_its_trace_ended(tmp_path, analyze):
    trace = MadeTrace()
    trace.host("serve.py(1): main", 0, 4e6, "python_function")
    (tmp_path / "rank0").mkdir()
    trace.save(tmp_path / "rank0/trace.json")
    served(lambda n: HEALTHY | {"queue": 8 if n < 40 else 2000}, 60, 100, EPOCH_US * 1000).save(
        tmp_path / "spans.json"
    )
    assert analyze(tmp_path)["services"][0]["count"] == 40
