import os
import pickle
import shutil
from dataclasses import replace

import pytest

from rankwatch._internal.formats.readers import table_reader
from rankwatch._internal.formats.tables import Column
from rankwatch.errors import RankwatchError
from stream_processors.readers import read_recording, reading
from stream_processors.readers.source import Part
from tests.stream_processors.readers.files import (
    as_csv,
    assert_same,
    memory_rows,
    operations_rows,
    read_text,
)


def test_other_files_in_a_folder_only_give_a_warning(data):
    whole, (warning,) = read_recording([data / "straggler_ST"])
    assert_same(whole, read_recording([data / "straggler_ST" / "operations.csv.gz"])[0])
    assert whole.name == "straggler_ST"
    assert warning.startswith("Skipped files that are neither dumps nor known tables: collectives.json, ")


@pytest.mark.parametrize(
    "name",
    [
        "straggler_ST/trace-ST.parquet",
        "straggler_ST/trace-ST.csv.gz",
        "kineto_ddp_rank0of2_a100/nccl_data.json.gz",
        "memory_snapshots/magma27_memory_snapshot.pickle.gz",
    ],
)
def test_a_named_file_of_another_format_is_an_error(data, name):
    with pytest.raises(RankwatchError, match=f"{name} is in no known format"):
        read_recording([data / "straggler_ST", data / name])


def test_a_broken_table_in_a_folder_is_an_error(tmp_path):
    (tmp_path / "a.csv").write_text(as_csv(memory_rows()))
    (tmp_path / "b.csv").write_text(as_csv([*memory_rows(), ["x"] * 4]))
    with pytest.raises(RankwatchError, match=r"b\.csv, line 18"):
        read_recording([tmp_path])


def test_a_folder_with_nothing_of_ours_is_an_error(tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    with pytest.raises(RankwatchError, match=r"nothing to replay .* expected a Flight Recorder dump"):
        read_recording([tmp_path])


def test_a_pickle_with_code_is_refused_by_name(tmp_path):
    with pytest.raises(RankwatchError, match=r"dump_0: .* could run code"):
        read_text(tmp_path, pickle.dumps({"entries": [os.getcwd]}), "dump_0")


def test_a_pipe_is_read(tmp_path):
    read_end, writing = os.pipe()
    with os.fdopen(read_end, "rb"):
        with os.fdopen(writing, "w") as pipe:
            pipe.write(as_csv(memory_rows()))
        piped, _ = read_recording([f"/dev/fd/{read_end}"])
    assert_same(piped, read_text(tmp_path, as_csv(memory_rows()))[0])


def test_tables_and_dumps_join_into_one_recording(data, tmp_path):
    shutil.copy(data / "flightrec_gpu_error_2nd" / "_dump_9", tmp_path)
    (tmp_path / "operations.csv").write_text(as_csv(operations_rows()))
    (tmp_path / "memory.csv").write_text(as_csv(memory_rows()))
    recording, _ = read_recording([tmp_path])
    table = recording.operations
    assert {table.groups[code] for code in table.group[table.rank == 0]} == {"dp", "pp"}
    assert {table.groups[code] for code in table.group[table.rank == 9]} == {
        s.group for s in recording.progress
    }
    assert len(recording.memory.rank) == 16


def test_a_reader_with_a_part_of_its_own_needs_only_a_place_in_the_list(tmp_path, monkeypatch):
    class Members(Part):
        def add_to(self, recording):
            return replace(recording, members={"all": self.ranks})

    def read(table, source):
        source.parts.of(Members).ranks = tuple(table.read({"member": Column(int)})["member"])
        return 2

    reader = table_reader("a list of members", ("member", "host"), read)
    monkeypatch.setattr(reading, "READERS", (reader, *reading.READERS))
    assert read_text(tmp_path, "member,host\n0,a\n1,b\n")[0].members == {"all": (0, 1)}
    with pytest.raises(RankwatchError, match=r"expected a list of members \(CSV with member \+ host\), "):
        read_text(tmp_path, "hello")
