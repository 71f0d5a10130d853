"""Files as they really come: damaged, old, foreign, or saved in another way."""

import gzip
import json
import pickle
import subprocess
import sys
import zlib
from fractions import Fraction

import pytest

from profile_analysis.readers import unpacking
from tests.profile_analysis.made import EPOCH_US, save_snapshot, segment, steady


def bomb(opening, filling):
    packer = zlib.compressobj(wbits=31)
    member = packer.compress(filling * ((8 << 20) // len(filling))) + packer.flush()
    # Members are read as one stream, here of 8 GiB.
    return gzip.compress(opening) + member * 1024


GOOD = json.dumps({"traceEvents": steady().events}).encode()
BAD_FILES = {
    "truncated": (lambda: GOOD[: len(GOOD) // 2], "cut off"),
    "truncated between events": (lambda: GOOD[:-2], "cut off"),
    "truncated gzip": (lambda: gzip.compress(GOOD)[:-30], "cut-off gzip"),
    "empty": (lambda: b"", "is empty"),
    "no events": (lambda: b'{"traceEvents": []}', "holds no operators"),
    "another program's trace": (lambda: b'[{"ph": "X", "cat": "v8", "ts": 1, "dur": 2}]', "not a PyTorch"),
    "wrong types": (lambda: b'{"traceEvents": [{"ph": "X", "ts": []}]}', "event.ts"),
    "foreign JSON": (lambda: b'{"name": "left-pad"}', "not a PyTorch"),
    "picture": (lambda: b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "not a PyTorch"),
    "bomb of zeros": (lambda: bomb(b"\0", b"\0"), "not a PyTorch"),
    "bomb of spaces": (lambda: bomb(b'{"traceEvents": [', b" "), "gzip bomb"),
    "bomb of events": (
        lambda: bomb(b'{"traceEvents": [', b'{"ph": "X", "cat": "cpu_op", "ts": 1},'),
        "gzip bomb",
    ),
    "bomb in a pickle": (lambda: bomb(b"\x80\x04", b"N"), "gzip bomb"),
    "deep nesting": (lambda: b'{"traceEvents": [{"args": {"x": ' + b"[" * 100_000, "not valid JSON"),
    "pickle with a class": (lambda: pickle.dumps({"segments": [Fraction(1, 2)]}), "could run code"),
    "foreign pickle": (lambda: pickle.dumps({"entries": []}), "no memory snapshot"),
    "malformed snapshot": (lambda: pickle.dumps({"segments": [{"blocks": 3}]}), "malformed memory snapshot"),
    "newer series": (lambda: b'{"format": "rankwatch.series", "version": 2}', "reads up to 1: upgrade"),
    "text in a table": (lambda: b"step,loss\n1,0.5\n2,low\n", "line 3: `loss` 'low' is not a number"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_is_refused_and_spoils_no_other(cli, tmp_path, case):
    content, words = BAD_FILES[case]
    bad, good = tmp_path / "bad", steady().save(tmp_path / "good.json")
    bad.write_bytes(content())
    status, out, errors = cli("analyze", bad, "--json")
    assert (status, out, errors.count("\n")) == (2, "", 1)
    assert words in errors and str(bad) in errors
    status, out, errors = cli("analyze", bad, good, "--json")
    document = json.loads(out)
    assert status == 0 and [rank["file"] for rank in document["ranks"]] == [str(good)]
    assert words in document["warnings"][0] and words in errors


def test_a_folder_may_hold_other_things(cli, analyze, tmp_path):
    (tmp_path / "notes.txt").write_text("Batch of 64 (second try)\n")
    assert "no profiler trace" in cli("analyze", tmp_path)[2]
    steady().save(tmp_path / "trace.json")
    missing, passed_over = analyze(tmp_path, tmp_path / "missing")["warnings"]
    assert "No such file" in missing and "notes.txt" in passed_over


SAVED = {
    "gzipped": gzip.compress,
    "byte order mark": lambda text: b"\xef\xbb\xbf" + text,
    "bare list": lambda text: text[text.index(b"[") : -1],
    "bare infinity": lambda text: text.replace(b'"args": {', b'"args": {"rate": inf, "share": -nan,').replace(
        b",}", b"}"
    ),
    "stray bytes": lambda text: text.replace(b'"ph"', b'"Trace name": "C:\\Users\xff\t", "ph"'),
    "boundaries inside events": lambda text: text.replace(b'"ph"', b'"x": [{"a": "},{"}, {}, {}], "ph"'),
    "metadata last": lambda text: text[:-1] + b', "deviceProperties": [' + b'{"id": 1}, ' * 200 + b"{}]}",
}


@pytest.mark.parametrize("chunk_bytes", [37, 500, 1 << 20])
@pytest.mark.parametrize("way", SAVED)
def test_a_trace_reads_alike_however_it_was_saved_and_cut(analyze, tmp_path, monkeypatch, way, chunk_bytes):
    path = tmp_path / "trace"
    path.write_bytes(GOOD)
    expected = analyze(path)
    monkeypatch.setattr(unpacking, "_CHUNK_BYTES", chunk_bytes)
    path.write_bytes(SAVED[way](GOOD))
    assert analyze(path) == expected


def test_the_autograd_profilers_format_is_read(analyze, tmp_path):
    events = [
        {"name": "mm", "ph": "X", "ts": start, "dur": 40.5, "tid": 0, "pid": process, "args": {}}
        for process, start in (("CPU functions", 0), ("CUDA functions", 20), ("CUDA functions", 100))
    ]
    (tmp_path / "old.json").write_text(json.dumps(events))
    (rank,) = analyze(tmp_path / "old.json")["ranks"]
    assert (rank["compute_us"], rank["idle_us"]) == (81, 39.5)


def test_gaps_in_a_trace_are_stated(analyze, tmp_path):
    trace = steady(distributedInfo={"rank": 5, "world_size": 8})
    trace.events = [event for event in trace.events if event["cat"] == "kernel"]
    trace.events[0]["ts"] = 0
    document = analyze(trace.save(tmp_path / "trace.json"), "--html", tmp_path / "report.html")
    assert document["ranks"][0]["gpu_span_us"] == 6980 and document["findings"] == []
    for words in ("1 event with a zero", "no host events", "no communication", "1 of 8 ranks"):
        assert any(words in warning for warning in document["warnings"]), words


def test_each_gpu_of_a_snapshot_is_a_pool_in_json_too(analyze, tmp_path):
    segments = [segment(0, (2, "a")), segment(0, (3, "b"), (1, None), device=1)]
    (tmp_path / "s.json").write_text(json.dumps({"segments": segments}))
    for path in (save_snapshot(tmp_path / "s.pickle", segments), tmp_path / "s.json"):
        pools = [
            (pool["device"], pool["allocated_bytes"] >> 20, pool["reserved_bytes"] >> 20)
            for pool in analyze(path)["memory"]
        ]
        assert pools == [("cuda:0", 2, 2), ("cuda:1", 3, 4)]


SERIES = {"version": 1, "series": [{"name": "loss", "step": [1, 2, 3], "values": [0.5, "nan", None]}]}


@pytest.mark.parametrize("source", ["series file", "metadata", "counter", "table", "spreadsheet"])
def test_losses_come_from_wherever_they_were_recorded(analyze, tmp_path, source):
    trace = steady(4, **({"rankwatch": SERIES} if source == "metadata" else {}))
    if source == "counter":
        for time, value in ((1500, 0.5), (2500, "nan")):
            trace.events.append(
                {"ph": "C", "name": "train/loss", "ts": EPOCH_US + time, "args": {"value": value}}
            )
    beside = {
        "series file": json.dumps({"format": "rankwatch.series"} | SERIES).replace('"nan"', "NaN"),
        "table": "epoch,step,train_loss\n0,1,0.5\n0,2,nan\n0,3,\n",
        "spreadsheet": "\ufeffRun 7\r\nStep;Loss\r\n1;0,5\r\n\r\n2;NaN\r\n",
    }
    (tmp_path / "beside").write_text(beside.get(source, ""))
    (tmp_path / "other").write_text(
        json.dumps(
            {
                "format": "rankwatch.series",
                "version": 1,
                "rank": 3,
                "series": [{"name": "loss", "step": [0], "values": [9]}],
            }
        )
    )
    trace.save(tmp_path / "trace.json")
    steps = analyze(tmp_path)["ranks"][0]["steps"]
    assert [(step["loss"], step["outlier"]) for step in steps] == [
        (None, False),
        (0.5, False),
        (None, True),
        (None, False),
    ]


def test_nvidia_smi_in_local_time_joins_the_merged_trace(data, analyze, tmp_path):
    # The recording starts at 2025-06-13 00:27:52.195, here taken to be seven hours behind UTC.
    trace = steady(kernel_us=1_000_000)
    for event in trace.events:
        event["ts"] += 1_749_799_673_000_000 - EPOCH_US
    merged = tmp_path / "merged.json"
    analyze(
        trace.save(tmp_path / "trace.json"),
        data / "nvidia_smi_csv_series/miris_v100s.csv",
        "--perfetto",
        merged,
    )
    used = [
        e for e in json.loads(merged.read_text())["traceEvents"] if e["name"] == "GPU 0 gpu_memory_used_bytes"
    ]
    assert len(used) == 9 and (used[1]["ts"], used[1]["args"]) == (196_000, {"value": 1 << 20})


def test_names_stay_text_on_a_terminal(cli, tmp_path):
    out = cli(
        "analyze", steady(name="\x1b[2J[red]k", operator="[/x]\x07").save(tmp_path / "[bold]\x1b.json")
    )[1]
    assert "\x1b" not in out and "\x07" not in out and "[red]k" in out and "[/x]" in out


def test_an_output_never_replaces_an_input(cli, tmp_path):
    path = steady().save(tmp_path / "trace.json")
    before = path.read_bytes()
    assert "one of the inputs" in cli("analyze", path, "--html", path)[2]
    assert "not a merged trace" in cli("analyze", tmp_path, "--perfetto", path)[2]
    assert "folder that exists" in cli("analyze", path, "--html", tmp_path / "no/report.html")[2]
    assert path.read_bytes() == before


def test_one_trace_needs_neither_the_report_nor_the_engine(tmp_path):
    script = "import sys; from rankwatch_cli.main import run; run(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", script, "analyze", steady().save(tmp_path / "trace.json")]
    modules = (
        subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[-1].split()
    )
    assert "msgspec" in modules and not {"plotly", "jinja2", "stream_processors"} & set(modules)


def test_a_long_read_shows_progress_on_a_terminal_only(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("rankwatch_cli.output.profiles._BAR_AFTER_S", 0)
    path = steady().save(tmp_path / "trace.json")
    assert cli("analyze", path, "--json")[2] == ""
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    _, out, errors = cli("analyze", path, "--json")
    assert "━" in errors and json.loads(out)["ranks"]
