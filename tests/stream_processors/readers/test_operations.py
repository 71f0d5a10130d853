import pytest

from rankwatch.errors import FormatError
from rankwatch.v1 import events_pb2 as events
from stream_processors.readers import read_recording
from tests.stream_processors.readers.files import as_csv, assert_same, operations_rows, read_text

HEADER = "rank,op,group,seq,start_s,end_s\n"


def test_every_column_is_read(tmp_path):
    recording, warnings = read_text(
        tmp_path,
        "rank,op,timing,group,seq,node,step,peer,bytes,start_s,end_s\n"
        "0,AllReduce,,dp,7,a,3,,1024,1.5,2\n"
        "1,all_reduce,device,DP,7,b,,,,1.75,\n"
        "2,send,enqueue,pp,0,,3,4,8,3,\n",
    )
    table = recording.operations
    assert {name: list(column) for name, column in vars(table).items()} == {
        "rank": [0, 1, 2],
        "op": [events.OP_ALL_REDUCE, events.OP_ALL_REDUCE, events.OP_SEND],
        "start_ns": [1_500_000_000, 1_750_000_000, 3_000_000_000],
        "end_ns": [2_000_000_000, 1_750_000_000, 3_000_000_000],
        "finished": [True, False, True],
        "timing": [events.TIMING_BLOCKING, events.TIMING_DEVICE, events.TIMING_ENQUEUE],
        "group": [0, 0, 1],
        "groups": ["dp", "pp"],
        "seq": [7, 7, 0],
        "step": [3, -1, 3],
        "peer": [-1, -1, 4],
        "size_bytes": [1024, 0, 8],
    }
    assert (recording.name, recording.nodes, warnings) == ("table", {0: "a", 1: "b"}, [])


def test_one_file_for_each_rank_reads_as_one_table(tmp_path):
    header, *rows = operations_rows()
    (tmp_path / "ranks").mkdir()
    for rank, delimiter in [("0", ","), ("1", "\t")]:
        own = [row for row in rows[::-1] if row[1] == rank]
        (tmp_path / "ranks" / f"{rank}.csv").write_text(as_csv([header, *own], delimiter))
    assert_same(read_recording([tmp_path / "ranks"])[0], read_text(tmp_path, as_csv([header, *rows]))[0])


def test_with_only_the_required_columns_each_assumption_is_stated(tmp_path):
    recording, warnings = read_text(tmp_path, "rank,op,start_s\n0,barrier,2\n1,barrier,1\n0,barrier,1\n")
    table = recording.operations
    assert (list(table.rank), list(table.seq)) == ([0, 0, 1], [0, 1, 0])
    assert table.finished.all()
    assert set(table.timing) == {events.TIMING_ENQUEUE}
    assert [warning.split("`")[1] for warning in warnings] == ["end_s", "group", "seq"]


def test_a_misspelt_column_is_pointed_out(tmp_path):
    _, warnings = read_text(tmp_path, HEADER.replace("group", "groups") + "0,barrier,a,0,1,2\n")
    assert "column `groups` is not read; if it means `group`, rename it" in warnings[0]


def test_a_row_logged_at_its_start_and_again_at_its_end_is_no_hang(tmp_path):
    recording, (warning,) = read_text(tmp_path, HEADER + "0,barrier,a,0,1,\n0,barrier,a,0,1,2\n")
    assert list(recording.operations.finished) == [True]
    assert "line 2" in warning


def test_unfinished_rows_at_the_end_of_a_file_are_not_taken_for_a_cut(tmp_path):
    recording, _ = read_text(tmp_path, HEADER + "0,barrier,a,0,1,2\n0,barrier,a,1,3,\n1,barrier,a,1,3,")
    assert list(recording.operations.finished) == [True, False, False]


def test_a_send_without_a_peer_is_matched_to_nothing(tmp_path):
    recording, (warning,) = read_text(tmp_path, HEADER + "0,send,a,0,1,2\n0,send,a,0,3,4\n")
    assert list(recording.operations.seq) == [-1, -1]
    assert "no `peer`" in warning


def test_a_group_for_each_operation_is_refused(tmp_path):
    with pytest.raises(FormatError, match="line 1026: rank 3 is in more than 1,024 groups"):
        read_text(tmp_path, HEADER + "".join(f"3,barrier,id{n},0,{n},{n}\n" for n in range(2000)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER + "0,gossip,a,0,1,2\n", "line 2: `op` 'gossip' is not one of all_reduce"),
        (HEADER + "0,barrier,a,0,5,0.25\n", "line 2: `end_s` is before `start_s`"),
        (HEADER + "0,barrier,a,0,1,2\n0,barrier,a,0,3,4\n", "line 3: rank 0 has another .*, line 2"),
        ("rank,op,start_s,node\n0,barrier,1,a\n0,barrier,2,b\n", "line 3: rank 0 is on 'b' here and on 'a'"),
        ("rank,op,start_s,timing\n0,barrier,1,device\n", "line 2: this `timing` needs an `end_s`"),
        ("rank,op,start_s,timing\n0,barrier,1,wall\n", "line 2: `timing` 'wall' is not one of blocking"),
    ],
)
def test_contradictions_are_refused(tmp_path, content, message):
    with pytest.raises(FormatError, match=message):
        read_text(tmp_path, content)
