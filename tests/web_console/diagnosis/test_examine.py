"""Diagnoses of made-up captures, for the cases that the real jobs of the end-to-end test do not show."""

import json
import random

import pytest
from google.protobuf import json_format

from rankwatch._internal.captures.model import (
    Capture,
    CaptureFile,
    CaptureRequest,
    RankCapture,
    write_manifest,
)
from rankwatch.anomalies import to_dict
from rankwatch.errors import RankwatchError
from rankwatch.v1.anomaly_pb2 import Diagnosis
from tests.profile_analysis.made import ALL_REDUCE, GEMM, MadeTrace, save_snapshot, segment
from tests.sinks.results import anomaly
from web_console.diagnosis.examine import examine
from web_console.diagnosis.plan import plan_capture

MAIN = "<module> (train.py:99);main (train.py:{})"
WAIT = MAIN.format(60) + ";backward (torch/autograd/__init__.py:354)"
FORWARD = MAIN.format(50) + ";forward (model.py:7)"


def examined(folder, files, evidence=(), **fields):
    """`files` has for each rank its files by name, or why it failed."""
    capture = Capture(request=CaptureRequest("job=j"))
    for rank, made in files.items():
        entry = RankCapture(f"rank{rank}", rank, message=made if isinstance(made, str) else "")
        (folder / entry.folder).mkdir()
        for name, text in {} if entry.message else made.items():
            (folder / entry.folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
            entry.files.append(CaptureFile(name, len(text), ""))
        capture.ranks.append(entry)
    write_manifest(capture, folder)
    record = anomaly(**fields)
    record.evidence.update(dict(evidence))
    return json_format.ParseDict(examine(str(folder), to_dict(record)), Diagnosis())


def sampled(counts):
    idle = {"_bootstrap (threading.py:1002);beat (metrics.py:4)": 5000}
    return {"cpu.txt": "".join(f"{stack} {count}\n" for stack, count in (counts | idle).items())}


def test_a_slow_library_call_is_named_with_the_users_line_although_the_peer_waits_in_the_same_function(
    tmp_path,
):
    decode = MAIN.format(41) + ";load (PIL/Image.py:9)"
    files = {0: sampled({FORWARD: 700, WAIT: 300}), 1: sampled({FORWARD: 700, WAIT: 50, decode: 250})}
    diagnosis = examined(tmp_path, files, {"step_share_ratio": 0.25})
    assert diagnosis.summary == (
        "Rank 1 spends 25% of its time in load (PIL/Image.py:9), under main (train.py:41), "
        "against 0% on rank 0."
    )
    assert (diagnosis.location.line, diagnosis.stack[0].function) == (41, "load")
    assert "data loader workers" in diagnosis.advice[1]


def test_a_function_whose_time_is_spread_over_its_lines_is_found(tmp_path):
    lines = {f"{MAIN.format(45)};augment (data.py:{line})": 10 + (line == 7) for line in range(1, 21)}
    files = {0: sampled({FORWARD: 700, WAIT: 300}), 1: sampled({FORWARD: 730, WAIT: 70, **lines})}
    diagnosis = examined(tmp_path, files, {"step_share_ratio": 0.2}, cause="cpu_throttled")
    assert (diagnosis.location.function, diagnosis.location.line) == ("augment", 7)
    assert "20% of its time in augment (data.py), most of all in augment (data.py:7)" in diagnosis.summary
    assert diagnosis.summary.endswith("That is where the delay shows: its cause is cpu_throttled.")


REDUCE = MAIN.format(70) + ";all_reduce (/v/site-packages/torch/distributed/distributed_c10d.py:2810)"


@pytest.mark.parametrize(
    ("on_culprit", "on_peer", "evidence", "state"),
    [
        (REDUCE, FORWARD, {}, "inconclusive"),
        (WAIT, FORWARD, {}, "inconclusive"),
        (WAIT, REDUCE, {}, "done"),
        (FORWARD, REDUCE, {}, "done"),
        (FORWARD, REDUCE, {"stage": 0}, "inconclusive"),
    ],
)
def test_neither_a_wait_nor_the_work_of_another_stage_is_a_cause(
    tmp_path, on_culprit, on_peer, evidence, state
):
    usual = {FORWARD: 200, WAIT: 200, REDUCE: 200}
    diagnosis = examined(
        tmp_path, {0: sampled(usual | {on_peer: 600}), 1: sampled(usual | {on_culprit: 600})}, evidence
    )
    assert (diagnosis.state, diagnosis.HasField("location")) == (state, state == "done")
    assert "Rank 1 spends 60%" in diagnosis.summary


@pytest.mark.parametrize("seed", range(10))
def test_sampling_noise_names_no_function(tmp_path, seed):
    draw = random.Random(seed).choices
    stacks = [f"{MAIN.format(50)};layer{number} (model.py:{number})" for number in range(1, 9)]
    drawn = [draw(stacks, k=600) for _ in range(2)]
    files = {rank: sampled({stack: drawn[rank].count(stack) for stack in stacks}) for rank in (0, 1)}
    diagnosis = examined(tmp_path, files)
    assert (diagnosis.state, "with 600 and 600 samples" in diagnosis.summary) == ("inconclusive", True)


@pytest.mark.parametrize("seed", range(10))
def test_the_planned_capture_shows_a_function_that_both_ranks_run_also_on_a_busy_machine(tmp_path, seed):
    record, evidence = anomaly(), {"excess_s": 0.012, "step_time_s": 0.1, "step_share_ratio": 0.12}
    record.evidence.update(evidence)
    count, draw = 50 * plan_capture(record, (0, 1), 0.1).seconds, random.Random(seed).random
    drawn = [sum(draw() < share for _ in range(count)) for share in (0.48, 0.6)]
    files = {rank: sampled({FORWARD: each, WAIT: count - each}) for rank, each in enumerate(drawn)}
    assert examined(tmp_path, files, evidence).location.function == "forward"


def traced(rank, **kernels_us):
    trace = MadeTrace(distributedInfo={"rank": rank, "world_size": 2})
    for step in range(6):
        start = step * 2000
        trace.step(step, start, 2000)
        for name, length in kernels_us.items():
            trace.kernel(GEMM if name == "gemm" else name, start + 10, length)
            start += length
        trace.kernel(ALL_REDUCE, start + 10, (step + 1) * 2000 - start - 20)
    return {"trace.json": json.dumps({**trace.metadata, "traceEvents": trace.events})}


@pytest.mark.parametrize(
    ("slow", "words"),
    [
        ({"gemm": 1300, "softmax": 520}, "The kernels of rank 1 take 30% longer than those of rank 0"),
        ({"gemm": 1000, "softmax": 800}, "40% of its time in the kernel softmax, against 20% on rank 0"),
    ],
)
def test_a_slow_gpu_is_told_from_a_slow_kernel(tmp_path, slow, words):
    files = {0: traced(0, gemm=1000, softmax=400), 1: traced(1, **slow)}
    assert words in examined(tmp_path, files, {"step_share_ratio": 0.2}).summary


def test_without_its_peer_or_its_culprit_it_says_so(tmp_path_factory):
    stacks, folder = sampled({FORWARD: 900}), tmp_path_factory.mktemp
    alone = examined(folder("alone"), {0: "It has exited.", 1: stacks})
    assert (alone.state, alone.peers) == ("inconclusive", [])
    assert "No healthy rank" in alone.summary
    assert examined(folder("all"), {1: stacks}, kind="slowdown", ranks=[]).state == "inconclusive"
    with pytest.raises(RankwatchError, match="Rank 1 could not be captured: Run it with sudo"):
        examined(folder("refused"), {0: stacks, 1: "Run it with sudo."})


def dumped(function, line=5, inner="threading.py"):
    def thread(number, *frames):
        listed = [{"name": name, "filename": file, "line": at} for name, file, at in frames]
        return {"pid": 1, "thread_id": number, "owns_gil": False, "frames": listed}

    main = thread(1, ("wait", inner, 327), (function, "train.py", line))
    return {"stacks.json": json.dumps([main, thread(2, ("beat", "metrics.py", 4))])}


@pytest.mark.parametrize("blamed", [[5], []])
def test_a_hang_groups_all_ranks_by_stack_whether_or_not_one_is_blamed(tmp_path, blamed):
    files = {rank: dumped("reduce") for rank in range(300)} | {5: dumped("fetch", 12), 7: "It has exited."}
    diagnosis = examined(tmp_path, files, kind="hang", ranks=blamed)
    assert diagnosis.summary == (
        "Rank 5 is stuck in wait (threading.py:327), under fetch (train.py:12). "
        "Ranks 0, 1, 2 and 295 more wait in wait (threading.py:327), under reduce (train.py:5)."
    )
    assert [(each.count, len(each.ranks), each.location.function) for each in diagnosis.groups] == [
        (1, 1, "fetch"),
        (298, 256, "reduce"),
    ]


@pytest.mark.parametrize(
    ("second", "fields", "state", "words"),
    [
        (
            "No such process.",
            {"cause": "process_exited"},
            "inconclusive",
            "Rank 1 gave no stack: it is gone.",
        ),
        (dumped("reduce"), {"ranks": []}, "inconclusive", "is in the same place"),
        (dumped("barrier"), {"ranks": []}, "inconclusive", "wait in different places"),
        (dumped("reduce"), {}, "inconclusive", "as the ranks that wait do"),
        (dumped("reduce"), {"cause": "process_stopped"}, "done", "Rank 1 is stopped in"),
    ],
)
def test_other_hangs(tmp_path, second, fields, state, words):
    diagnosis = examined(tmp_path, {0: dumped("reduce"), 1: second}, kind="hang", **fields)
    assert (diagnosis.state, words in diagnosis.summary) == (state, True)


def in_collective(function):
    return dumped(function, inner="torch/distributed/distributed_c10d.py")


@pytest.mark.parametrize(
    ("stacks", "stuck"),
    [
        ([in_collective("reduce"), dumped("fetch")], [1]),
        ([in_collective("send"), in_collective("receive"), dumped("fetch"), dumped("fetch")], [2, 3]),
        ([in_collective("send"), *[in_collective("receive")] * 3], []),
        ([in_collective("reduce"), *[dumped("fetch")] * 3], []),
    ],
)
def test_where_nobody_is_blamed_a_rank_that_waits_is_not_either(tmp_path, stacks, stuck):
    diagnosis = examined(tmp_path, dict(enumerate(stacks)), kind="hang", ranks=[])
    assert (diagnosis.state, diagnosis.ranks) == ("done" if stuck else "inconclusive", stuck)
    assert sum(group.count for group in diagnosis.groups) == len(stacks)


def censuses(steps=(), **sizes):
    """Each function's bytes, a second apart."""
    stacks = [[], *([["lib/site-packages/numpy/a.py", 3, "copy"], ["serve.py", 8, name]] for name in sizes)]
    taken = [
        {"time_ns": at * 10**9, "reserved_bytes": 0, "held": [[n, size, 1] for n, size in enumerate(row, 1)]}
        for at, row in enumerate(zip(*sizes.values(), strict=True))
    ]
    for census, step in zip(taken, steps, strict=False):
        census["steps_seen"] = step
    document = {"format": "rankwatch.memory", "version": 1, "device": "host"}
    return {"memory.host.json": json.dumps(document | {"stacks": stacks, "censuses": taken})}


def leak(folder, files, bytes_per_s):
    return examined(folder, files, {"bytes_per_s": bytes_per_s}, kind="memory_growth", pool="host")


def test_a_slow_leak_in_a_lone_worker_is_told_from_a_request_in_flight(tmp_path):
    worker = censuses(remember=range(0, 8 << 10, 1 << 10), infer=[0, 9**7, 0, 0, 9**7, 0, 9**7, 9**7])
    diagnosis = leak(tmp_path, {1: worker}, 1000)
    assert diagnosis.summary == (
        "Rank 1 never frees what remember (serve.py:8) allocates: 1.02 kB of host memory a second."
    )
    assert (diagnosis.location.file, diagnosis.peers) == ("serve.py", [])


def test_a_cache_that_fills_faster_than_the_rank_grows_is_not_the_leak(tmp_path):
    rank = censuses(cache=range(0, 8 << 22, 1 << 22), keep=range(0, 8 << 20, 1 << 20))
    assert leak(tmp_path, {1: rank}, 1e6).location.function == "keep"


def test_a_leak_on_every_rank_is_named_and_no_peer_is_captured(tmp_path):
    files = dict.fromkeys((0, 1), censuses(keep=range(0, 8 << 20, 1 << 20)))
    assert leak(tmp_path, files, 1e6).location.function == "keep"
    assert plan_capture(anomaly(kind="memory_growth"), (0, 1, 2), 0.1).ranks == [1]


def test_a_leak_is_judged_by_the_step_in_a_job_that_the_capture_slows(tmp_path):
    """Steps of 0.1 s take 3 s, so most censuses show no growth, and a second shows a thirtieth."""
    steps = [second // 3 for second in range(13)]
    # The probe has no count before the first step's end.
    rank = censuses([step or None for step in steps], keep=[step << 16 for step in steps])
    evidence = {"bytes_per_s": 10 << 16, "step_time_s": 0.1}
    diagnosis = examined(tmp_path, {1: rank}, evidence, kind="memory_growth", pool="host")
    assert (
        diagnosis.summary
        == "Rank 1 never frees what keep (serve.py:8) allocates: 65.5 kB of host memory a step."
    )


def test_a_line_that_holds_little_of_the_growth_is_not_blamed(tmp_path):
    diagnosis = leak(tmp_path, {1: censuses(log=range(0, 8 << 10, 1 << 10))}, 1e6)
    assert (diagnosis.state, diagnosis.HasField("location")) == ("inconclusive", False)


def test_memory_that_was_not_traced_is_not_said_to_be_outside_python(tmp_path):
    files = {1: censuses(log=range(0, 8 << 10, 1 << 10))}
    with pytest.raises(RankwatchError, match="GPU memory of rank 1 was not traced"):
        examined(tmp_path, files, {"bytes_per_s": 1e6}, kind="memory_growth", pool="gpu")


def test_a_steps_own_tensors_are_no_leak_when_there_are_few_censuses(tmp_path):
    diagnosis = leak(tmp_path, {1: censuses(forward=[0, 0, 1 << 30], keep=[0, 1 << 18, 2 << 18])}, 1e6)
    assert diagnosis.location.function == "keep"
    assert diagnosis.summary.endswith("so this may not be all.")


def test_fragmentation_gets_the_allocators_advice(tmp_path):
    save_snapshot(snapshot := tmp_path / "snapshot", [segment(0, (10, "keep"), (500, None), (10, "keep"))])
    files = {1: {"memory.gpu.pickle": snapshot.read_bytes()}}
    diagnosis = examined(tmp_path, files, kind="memory_growth", pool="gpu", cause="fragmentation")
    assert "524 MB of the 545 MB" in diagnosis.summary
    assert "expandable_segments" in diagnosis.advice[0]
