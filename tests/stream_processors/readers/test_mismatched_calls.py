"""Recordings of ranks that made different calls as the same collective."""

import pytest

from stream_processors.engine.offline.run import evaluate_recording
from tests.stream_processors.readers.files import EPOCH_S, read_text
from tests.stream_processors.readers.test_flight_recorder import dump, entry, read_dumps

TORCH = {"name": "call", "filename": "/env/site-packages/torch/distributed/distributed_c10d.py", "line": 9}


def found_in(recording):
    return evaluate_recording(recording).anomalies


def table(folder, last_calls, timing):
    lines = ["rank,op,start_s,end_s,timing,group,seq,bytes"]
    for rank, last in enumerate(last_calls):
        for seq, (op, size) in enumerate([("all_reduce", 64)] * 8 + [last]):
            end_s = EPOCH_S + seq + 0.1 if seq < 8 and timing != "enqueue" else ""
            lines.append(f"{rank},{op},{EPOCH_S + seq},{end_s},{timing},world,{seq},{size}")
    return read_text(folder, "\n".join(lines))[0]


@pytest.mark.parametrize("timing", ["blocking", "device", "enqueue"])
@pytest.mark.parametrize("odd", [("broadcast", 64), ("all_reduce", 68)])
@pytest.mark.parametrize("ranks", [2, 4])
def test_a_table_names_the_odd_rank_and_both_calls(tmp_path, ranks, odd, timing):
    (found,) = found_in(table(tmp_path, [odd] + [("all_reduce", 64)] * (ranks - 1), timing))
    assert (found.kind, found.cause, list(found.ranks)) == ("hang", "collective_mismatch", [0])
    assert f"rank 0 called {odd[0]} of {odd[1]} bytes" in found.summary
    assert found.summary.endswith("called all_reduce of 64 bytes.")


def test_a_table_that_ends_in_equal_calls_has_no_mismatch(tmp_path):
    assert not found_in(table(tmp_path, [("all_to_all", 8), ("all_to_all", 16)], "enqueue"))


def dump_ending_in(title, frames, group="0"):
    past = [entry(seq, "all_reduce", seq + 1) for seq in range(5)]
    last = entry(5, title, 6 if group == "0" else 1, done=False, group=group, pg_id=int(group), frames=frames)
    return dump([*past, last], {"0": [0, 1, 2], "1": [0, 1, 2]})


def called_at(line):
    return [TORCH, {"name": "main", "filename": "/job/train.py", "line": line}]


@pytest.mark.parametrize("group", ["0", "1"])
def test_dumps_give_the_two_lines_too(tmp_path, group):
    usual = dump_ending_in("all_reduce", called_at(40))
    (found,) = found_in(read_dumps(tmp_path, usual, dump_ending_in("broadcast", called_at(77), group), usual))
    assert (found.cause, list(found.ranks), list(found.victims)) == ("collective_mismatch", [1], [0, 2])
    calls = [found.evidence[name] for name in ("operation", "location", "peer_operation", "peer_location")]
    assert calls == ["broadcast", "/job/train.py:77", "all_reduce", "/job/train.py:40"]


@pytest.mark.parametrize("frames", [7, [7], [{"filename": 7}], [{"filename": "a.py"}], called_at(-1)])
def test_damaged_frames_cost_only_the_line(tmp_path, frames):
    (final,) = read_dumps(tmp_path, dump_ending_in("broadcast", frames)).progress
    assert (final.call.seq, final.call.location.file) == (6, "")
