"""How a reader is chosen, and the tables that `analyze` reads by the same rules as `replay`."""

import json
import math

import pytest

from profile_analysis.model.counters import Traffic
from profile_analysis.model.series import MetricSeries
from profile_analysis.readers import inputs
from rankwatch._internal.formats.readers import Match, Reader
from tests.profile_analysis.made import steady


def read_beside_a_trace(folder, content):
    folder.mkdir(exist_ok=True)
    (folder / "table").write_bytes(content if isinstance(content, bytes) else content.encode())
    return inputs.read_inputs([folder / "table", steady().save(folder / "trace.json")])


def test_the_order_of_the_readers_does_not_matter(tmp_path, monkeypatch):
    series = {"format": "rankwatch.series", "version": 1}
    series["series"] = [{"name": "loss", "label": "traceEvents", "step": [1], "values": [2]}]
    (tmp_path / "series").write_text(json.dumps(series))
    edges = [
        {"cat": "py-spy", "ph": ph, "name": "f", "ts": ts, "pid": 1, "tid": 1, "args": {}}
        for ph, ts in (("B", 0), ("E", 9))
    ]
    (tmp_path / "py-spy").write_text(json.dumps(edges))
    steady(rankwatch=series, segments=[]).save(tmp_path / "trace")
    for readers in (inputs.READERS, inputs.READERS[::-1]):
        monkeypatch.setattr(inputs, "READERS", readers)
        found = inputs.read_inputs([tmp_path])
        assert [type(item).__name__ for item in found.of(object)] == ["Samples", "MetricSeries", "Trace"]


def test_a_reader_of_a_new_type_needs_only_a_place_in_the_list(tmp_path, monkeypatch):
    reader = Reader("a note", lambda s: Match.MARKER.when(s.head.startswith("note")), lambda s: [s.text()])
    monkeypatch.setattr(inputs, "READERS", (*inputs.READERS, reader))
    (tmp_path / "a").write_text("note 1")
    (tmp_path / "b").write_text("other")
    found = inputs.read_inputs([tmp_path / "a", tmp_path / "b"])
    assert found.of(str) == ["note 1"] and found.refusals[0].endswith("a memory snapshot or a note")


def test_a_trace_in_utf16_is_refused_with_the_remedy(tmp_path):
    found = read_beside_a_trace(tmp_path, json.dumps({"traceEvents": steady().events}).encode("utf-16"))
    assert found.refusals[0].endswith("is saved as UTF-16: save it as UTF-8")


LOSSES = {
    "three decimals and semicolons": b"step;loss\n1;2.345\n2;1.500\n",
    "short last value": b"step,loss\n1,2.345\n2,1.5",
    "rows that end early": b"step,loss,accuracy\n1,2.345\n2,1.5,0.3\n",
    "rows with no step or no loss": b"step,loss\n,7\n2,1.5\n3,n/a\n1,2.345\n",
    "unit": b"Global Step,train/loss [nats]\n1,2.345\n2,1.5\n",
    "BOM and a stray byte": b"\xef\xbb\xbfstep,loss,note\n1,2.345,\xff\n2,1.5,\n",
    "repeated cp1252 header": "step,Größe,loss\n1,1,2.345\nstep,Größe,loss\n2,1,1.5\n".encode("cp1252"),
    "UTF-16 without BOM": "step\tloss\r\n1\t2.345\r\n2\t1.5\r\n".encode("utf-16-le"),
}


@pytest.mark.parametrize("form", LOSSES)
def test_a_table_of_losses_as_people_save_it(tmp_path, form):
    found = read_beside_a_trace(tmp_path, LOSSES[form])
    (loss,) = found.of(MetricSeries)
    assert (loss.name, loss.step.tolist(), loss.values.tolist()) == ("loss", [1, 2], [2.345, 1.5])
    assert found.warnings == []


def test_a_loss_may_be_negative_or_infinite(tmp_path):
    (loss,) = read_beside_a_trace(tmp_path, "step,loss\n1,-1e-3\n2,inf\n").of(MetricSeries)
    assert loss.values.tolist() == [-0.001, math.inf]


def test_an_nvidia_smi_log_gives_each_gpus_series_in_our_units(tmp_path):
    log = (
        "timestamp, uuid, utilization.gpu [%], memory.used [GiB], power.draw [W], clocks.current.sm [MHz]\n"
        "2026/03/01 10:00:00.000, GPU-b, 50 %, 2, 70.5 W, 1980 MHz\n"
        "Unable to determine the device handle\n"
        "2026/03/01 10:00:00.001, GPU-a, [N/A], 512 MiB, [N/A], [N/A]\n"
    )
    series = read_beside_a_trace(tmp_path, log).of(MetricSeries)
    assert [(one.label, one.name, *one.values) for one in series] == [
        ("GPU GPU-a", "gpu_memory_used_bytes", 2**29),
        ("GPU GPU-b", "gpu_utilization_ratio", 0.5),
        ("GPU GPU-b", "gpu_memory_used_bytes", 2**31),
        ("GPU GPU-b", "gpu_power_w", 70.5),
        ("GPU GPU-b", "gpu_sm_clock_hz", 1.98e9),
    ]
    assert series[0].zone_unknown and series[0].time_ns.tolist() == [1772359200_001_000_000]


COLLECTIVES = (
    "rank,op,timing,group,seq,peer,bytes,start_s,end_s\n"
    "3,all_reduce,blocking,dp,1,,100,1772359200.000000000,1772359200.000001000\n"
    "3,all_reduce,blocking,dp,2,,200,1772359201.000000000,1772359201.000003000\n"
    "3,send,enqueue,pp,,4,8,1772359202.000000000,\n"
)


def test_a_captures_collectives_are_summed(tmp_path):
    path = tmp_path / "rank3/table"
    assert read_beside_a_trace(path.parent, COLLECTIVES).of(Traffic) == [
        Traffic(path, 3, "dp", "all_reduce", 2, 300, 4, 2, 3),
        Traffic(path, 3, "pp", "send", 1, 8, None, None, None),
    ]
    backwards = COLLECTIVES.replace("1772359201.000003", "1772359200.000003")
    assert "line 3: `end_s` is before `start_s`" in read_beside_a_trace(path.parent, backwards).refusals[0]
    assert "use `rankwatch replay`" in read_beside_a_trace(tmp_path, COLLECTIVES).refusals[0]
