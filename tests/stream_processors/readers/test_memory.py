import numpy as np
import pytest

from rankwatch.errors import FormatError, RankwatchError
from stream_processors.readers import read_recording
from tests.stream_processors.readers.files import EPOCH_S, read_text

MIB = 2**20


def used_mib(recording):
    table = recording.memory
    return {int(rank): list(table.used_bytes[table.rank == rank] / MIB) for rank in np.unique(table.rank)}


def log(header, rounds):
    lines = [
        f"2026/03/01 10:00:{second:02}.{gpu * 3:03}, {row}\n"
        for second, rows in enumerate(rounds)
        for gpu, row in enumerate(rows)
    ]
    return f"timestamp, {header}\n" + "".join(lines)


def test_a_memory_table_keeps_unknown_figures_unknown(tmp_path):
    recording, _ = read_text(
        tmp_path, "time_s,used_bytes,allocated_bytes,rank,node\n1,8,,3,a\n2,,,3,a\n3,9,7,3,a\n"
    )
    np.testing.assert_equal(
        vars(recording.memory),
        {
            "rank": [3, 3],
            "time_ns": [10**9, 3 * 10**9],
            "used_bytes": [8, 9],
            "total_bytes": [np.nan, np.nan],
            "allocated_bytes": [np.nan, 7],
        },
    )
    assert recording.nodes == {3: "a"}


@pytest.mark.parametrize(("names", "ranks"), [(("rank4", "rank_9"), (4, 9)), (("a", "b"), (0, 1))])
def test_files_without_a_rank_column_stay_apart(tmp_path, names, ranks):
    for size, name in enumerate(names, 1):
        (tmp_path / f"{name}.csv").write_text(f"time_s,used_bytes\n1,{size * MIB}\n")
    assert used_mib(read_recording([tmp_path])[0]) == {ranks[0]: [1], ranks[1]: [2]}


def test_nodes_without_a_rank_column_stay_apart(tmp_path):
    recording, _ = read_text(tmp_path, f"time_s,used_bytes,node\n1,{2 * MIB},b\n1,{MIB},a\n")
    assert (used_mib(recording), recording.nodes) == ({0: [1], 1: [2]}, {0: "a", 1: "b"})


def test_readings_that_share_times_are_pointed_out(tmp_path):
    _, (warning,) = read_text(tmp_path, f"time_s,used_bytes\n{EPOCH_S},5\n{EPOCH_S},6\n")
    assert "add a `rank` column" in warning


def test_real_logs_with_and_without_units(data):
    with_units, warnings = read_recording([data / "nvidia_smi_csv_series" / "miris_v100s.csv"])
    table = with_units.memory
    assert (table.time_ns[0], table.used_bytes[0], table.total_bytes[0]) == (1749774472_195000000, MIB, 2**35)
    without, more = read_recording([data / "nvidia_smi_csv_series" / "rectified_point_flow.csv"])
    assert without.memory.time_ns[0] == EPOCH_S * 10**9
    assert used_mib(without)[0][:3] == [1, 442, 4846]
    assert warnings + more == []


def test_the_real_output_of_every_field(data, tmp_path):
    capture = next((data / "nvidia_smi_captures").glob("*h100*")).read_text().splitlines(keepends=True)
    at = next(number for number, line in enumerate(capture) if line.startswith("timestamp, driver_version"))
    recording, _ = read_text(tmp_path, "".join(capture[at : at + 2]))
    assert list(recording.memory.total_bytes) == [81559 * MIB]


def test_several_gpus_missing_readings_messages_and_a_restarted_logger(tmp_path):
    header = "index, memory.used [MiB], memory.total [MiB]"
    rounds = [["2, 10 MiB, [N/A]", "5, 20 MiB, 80 MiB"], ["2, [GPU is lost], [N/A]", "5, 21, 80"]]
    text = log(header, rounds) + "Failed to initialize NVML\n" + log(header, [[], [], ["2, 1 GiB, 80"]])
    recording, warnings = read_text(tmp_path, text, "gpu-02.log")
    assert used_mib(recording) == {2: [10, 1024], 5: [20, 21]}
    assert recording.nodes == {2: "gpu-02", 5: "gpu-02"}
    assert "first line 6" in warnings[0]
    assert "1 of 5 rows have no reading" in warnings[1]


@pytest.mark.parametrize(
    ("header", "rounds"),
    [
        ("uuid, memory.used", [["GPU-a, 1", "GPU-b, 7"], ["GPU-b, 8", "GPU-a, 2"], ["GPU-a, 3"]]),
        ("memory.used [MiB]", [["1", "7"], ["2", "8"], ["3"]]),
        ("Memory Used (KiB)", [["1024", "7168"], ["2048", "8192"], ["3072"]]),
    ],
)
def test_gpus_are_told_apart_without_an_index(tmp_path, header, rounds):
    assert used_mib(read_text(tmp_path, log(header, rounds))[0]) == {0: [1, 2, 3], 1: [7, 8]}


def test_logs_of_several_nodes_get_ranks_in_order(tmp_path):
    for node, size in [("b", 3), ("a", 1)]:
        (tmp_path / f"{node}.csv").write_text(log("index, memory.used", [[f"0, {size}", f"1, {size + 1}"]]))
    recording, (warning,) = read_recording([tmp_path])
    assert used_mib(recording) == {0: [1], 1: [2], 2: [3], 3: [4]}
    assert recording.nodes == {0: "a", 1: "a", 2: "b", 3: "b"}
    assert f"2 is GPU 0 in {tmp_path / 'b.csv'}" in warning


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (log("memory.used", [[1, 7, 9], [2, 8], [3, 9, 9], [4, 9, 9]]), "line 5: .* add `index`"),
        (log("index, uuid, memory.used", [["0, GPU-a, 1"], ["0, GPU-b, 1"]]), "line 3: GPU 0 has another"),
        (log("memory.used", [["12 MB"]]), "line 2: `memory_used` '12 MB' is not"),
        ("index, memory.used [MiB]\n0, 1 MiB\n", "line 1: .* lacks the column `timestamp`"),
    ],
)
def test_logs_that_would_be_misread_are_refused(tmp_path, content, message):
    with pytest.raises(FormatError, match=message):
        read_text(tmp_path, content)


def test_a_log_with_no_readings_does_not_pass_for_healthy(tmp_path):
    with pytest.raises(RankwatchError, match=r"nothing to replay .* no reading"):
        read_text(tmp_path, log("memory.used [MiB]", [["[N/A]"]]))
