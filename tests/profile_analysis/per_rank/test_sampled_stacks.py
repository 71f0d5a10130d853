"""A capture's samples: laid on its trace, and with waiting told from working."""

import json

import pytest

from tests.profile_analysis.made import (
    COLLATING,
    COMPUTING,
    GEMM,
    LOADING,
    POLLING,
    TRAIN,
    MadeTrace,
    kinds,
    sampled_thread,
    samples_json,
)

TOKENIZING = f"{TRAIN};tokenize (/job (copy)/text.py:8)"
IDLE_THREAD = sampled_thread((600, "_bootstrap (threading.py:1002);beat (/job/metrics.py:4)", 0), name="beat")


def captured(folder, between, *others, running=1, on_gpu=True, call=None, trains=True):
    """Six steps of 100 ms, in each of which the host is in this stack for 70 ms and then has work done."""
    trace = MadeTrace()
    for step in range(6):
        start = step * 100_000
        trace.step(step, start, 100_000)
        if call:
            trace.host(call[0], start, 70_000, call[1])
        if on_gpu:
            trace.kernel(GEMM, start + 70_010, 29_900)
        else:
            trace.host("aten::mm", start + 70_010, 29_900)
        if trains:
            trace.host("Optimizer.step#SGD.step", start + 99_990, 5, "user_annotation")
    (folder := folder / "rank0").mkdir()
    trace.save(folder / "trace.json")
    main = sampled_thread((70, between, running), (30, COMPUTING, 1), repeats=6)
    (folder / "samples.json").write_text(samples_json(main, *others))
    return folder


@pytest.mark.parametrize("on_gpu", [True, False])
@pytest.mark.parametrize(("running", "kind"), [(1, "cpu_bound"), (0, "host_waits")])
def test_a_finding_gets_its_line_from_the_samples_and_says_whether_it_computes(
    tmp_path, analyze, on_gpu, running, kind
):
    document = analyze(captured(tmp_path, TOKENIZING, running=running, on_gpu=on_gpu))
    [finding] = document["findings"]
    assert (finding["kind"], finding["cost_ratio"]) == (kind, pytest.approx(0.7, abs=0.01))
    assert finding["evidence"]["stack"][0] == {
        "file": "/job (copy)/text.py",
        "line": 8,
        "function": "tokenize",
    }
    assert {gap["stack"][0]["function"] for gap in document["ranks"][0]["longest_gaps"][:5]} <= {"tokenize"}
    assert "with_stack" not in json.dumps(document) and "Passed over" not in json.dumps(document)


def test_allocator_stalls_get_their_line_from_the_samples(tmp_path, analyze):
    document = analyze(captured(tmp_path, TOKENIZING, call=("cudaMalloc", "cuda_runtime")))
    assert "comes from tokenize" in document["findings"][0]["summary"]
    assert document["ranks"][0]["malloc_bursts"][0]["stack"][0]["function"] == "tokenize"


@pytest.mark.parametrize("with_trace", [True, False])
def test_a_wait_for_the_loader_names_the_workers_line(tmp_path, analyze, with_trace):
    worker = sampled_thread((600, COLLATING, 1), pid=20, role="worker")
    call = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__", "user_annotation"
    folder = captured(tmp_path, LOADING, worker, running=0, call=call)
    document = analyze(folder if with_trace else folder / "samples.json")
    assert kinds(document) == ["input_starvation"]
    assert document["findings"][0]["summary"].endswith("100% of their time in collate (/job/data.py:12).")
    assert document["cpu"][0]["workers"][0]["pid"] == 20


@pytest.mark.parametrize("on_gpu", [True, False])
def test_a_server_that_waits_on_an_empty_queue_is_not_cpu_bound(tmp_path, analyze, on_gpu):
    folder = captured(
        tmp_path, f"serve (/job/serve.py:5);{POLLING}", running=None, on_gpu=on_gpu, trains=False
    )
    assert kinds(analyze(folder)) == []


def test_nor_is_one_whose_calls_were_traced_as_in_a_capture_of_the_last_release(tmp_path, analyze):
    call = "<built-in method poll of select.poll object at 0x7f00>", "python_function"
    folder = captured(tmp_path, TOKENIZING, on_gpu=False, call=call, trains=False)
    assert kinds(analyze(folder / "trace.json")) == []


def test_idle_threads_do_not_head_the_cpu_table(tmp_path, analyze, cli):
    folder = captured(tmp_path, f"serve (/job/serve.py:5);{POLLING}", IDLE_THREAD, running=0)
    (folder / "cpu.txt").write_text(f"thread (9): MainThread;{COMPUTING} 60\n")
    (folder / "cpu.gil.txt").write_text(f"thread (9): MainThread;{COMPUTING} 6\n")
    [cpu] = analyze(folder)["cpu"]
    first, *idle = cpu["top_functions"]
    assert (first["name"].split()[0], first["working_s"], cpu["gil_ratio"]) == ("Linear.forward", 0.18, 0.1)
    assert [each["working_s"] for each in idle] == [0, 0]
    assert "beat" not in cli("analyze", folder)[1]


def test_traced_calls_take_the_place_of_samples_while_they_last(tmp_path, analyze):
    folder = captured(tmp_path, TOKENIZING)
    calls = sampled_thread((100, f"{TRAIN};exact (/job/a.py:1)", None), period_ns=0)
    (folder / "python_calls.json").write_text(samples_json(calls))
    document = analyze(folder)
    gaps = sorted(document["ranks"][0]["longest_gaps"][:6], key=lambda gap: gap["start_us"])
    assert [gap["stack"][0]["function"] for gap in gaps] == ["exact", *["tokenize"] * 5]
    assert len(document["cpu"]) == 1


def test_perfetto_gets_the_samples_as_nested_calls(tmp_path, cli):
    assert cli("analyze", captured(tmp_path, TOKENIZING), "--perfetto", tmp_path / "merged.json")[0] == 0
    events = json.loads((tmp_path / "merged.json").read_text())["traceEvents"]
    calls = [
        (event["name"].split()[0], event["ts"], event["dur"])
        for event in events
        if event.get("cat") == "sample"
    ]
    assert calls[:3] == [("main", 0, 600_000), ("Trainer.train", 0, 600_000), ("tokenize", 0, 70_000)]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 2}, "reads up to 1: upgrade"),
        ({"stacks": [[99]]}, "malformed samples"),
        ({"stacks": []}, "malformed samples"),
        ({"threads": [{"pid": 1}]}, "malformed samples"),
    ],
)
def test_damaged_samples_are_left_out_and_the_trace_is_analysed(tmp_path, analyze, change, words):
    path = captured(tmp_path, TOKENIZING) / "samples.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    document = analyze(path.parent)
    assert words in document["warnings"][0] and len(document["ranks"]) == 1


@pytest.mark.parametrize(
    ("operator", "is_hot"),
    [
        ("aten::item", False),
        ("aten::_local_scalar_dense", False),
        ("_c10d_functional::wait_tensor", False),
        ("record_param_comms", False),
        ("aten::cumsum", True),
    ],
)
def test_an_operator_that_only_waits_is_not_one_to_fuse(tmp_path, analyze, operator, is_hot):
    folder = captured(tmp_path, COMPUTING, on_gpu=False, call=(operator, "cpu_op"))
    assert ("hot_operator" in kinds(analyze(folder))) == is_hot
