import gzip
import json
import random
import subprocess
import sys

import pytest

from rankwatch_cli.main import run
from tests.stream_processors.readers.files import EPOCH_S


@pytest.fixture
def replay(capsys):
    def document(*arguments):
        assert run(["replay", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return document


def verdicts(document):
    return sorted({(anomaly["kind"], *anomaly["ranks"]) for anomaly in document["anomalies"]})


def job_table(path, *, slow_s=0.0, offset_s=0.0, node="b", unfinished=False):
    """Write 80 steps of four ranks. Rank 2 works `slow_s` longer, and ranks 2 and 3 are on a second node."""
    noise = random.Random(0)
    lines, now = ["rank,node,step,op,group,seq,start_s,end_s"], EPOCH_S
    for step in range(80):
        starts = [now + 1 + noise.uniform(0, 0.01) + slow_s * (rank == 2) for rank in range(4)]
        now = max(starts) + 0.05
        for rank, start in enumerate(starts):
            name, shift = ("a", 0) if rank < 2 else (node, offset_s)
            end = "" if unfinished and step == 79 else f"{now + shift + noise.uniform(0, 1e-5):.6f}"
            if end or rank != 2:
                lines.append(f"{rank},{name},{step},all_reduce,0,{step},{start + shift:.6f},{end}")
    path.write_text("\n".join(lines) + "\n")
    return path


def test_the_slowed_worker_of_a_production_trace_is_the_only_straggler(data, replay):
    found = verdicts(replay(data / "straggler_AR" / "operations.csv.gz"))
    assert [verdict for verdict in found if verdict[0] == "straggler"] == [("straggler", 0)]


def test_a_heavy_last_stage_is_an_imbalance_however_the_table_was_saved(data, replay, tmp_path):
    path = data / "straggler_ST" / "operations.csv.gz"
    clean = replay(path)
    assert verdicts(clean) == [("imbalance", 6, 7)]

    header, *rows = gzip.decompress(path.read_bytes()).decode().splitlines()
    random.Random(0).shuffle(rows)
    lines = [";".join(line.split(",")[::-1]).replace(".", ",") for line in [header.upper(), "", *rows]]
    (tmp_path / "operations.csv").write_text("\r\n".join(["Run 7", *lines, ""]), "utf-8-sig")
    assert replay(tmp_path / "operations.csv") == clean


@pytest.mark.parametrize("name", ["flightrec_gpu_error_2nd", "flightrec_lock_gil_1st"])
def test_the_program_names_the_hung_ranks_in_real_dumps(data, name):
    done = subprocess.run(
        [sys.executable, "-m", "rankwatch_cli", "replay", data / name, "--json"],
        capture_output=True,
        check=True,
    )
    document = json.loads(done.stdout)
    assert list(document) == ["anomalies", "clocks", "warnings"]
    assert verdicts(document) == [("hang", 9, 14)]
    assert document["anomalies"][0]["job"] == name
    assert any("fault_injection.log" in warning for warning in document["warnings"])


def test_clocks_are_given_against_the_lowest_ranks_node(replay, tmp_path):
    document = replay(job_table(tmp_path / "job.csv", offset_s=-2.5))
    assert document["anomalies"] == []
    first, second = document["clocks"]
    assert list(second) == ["node", "offset_s", "drift_ppm", "error_s"]
    assert (first["node"], first["offset_s"], second["node"]) == ("a", 0, "b")
    assert abs(second["offset_s"] + 2.5) <= second["error_s"] < 1e-3


def test_operations_that_never_finished_give_a_hang(replay, tmp_path):
    assert verdicts(replay(job_table(tmp_path / "job.csv", unfinished=True))) == [("hang", 2)]


def test_a_leak_on_one_gpu_of_an_nvidia_smi_log_is_reported_with_its_time_left(replay, tmp_path):
    lines = ["timestamp, index, memory.used [MiB], memory.total [MiB]"]
    for second in range(0, 900, 2):
        time = f"2026/03/01 10:{second // 60:02}:{second % 60:02}.000"
        lines += [f"{time}, {gpu}, {20000 + 10 * second * gpu} MiB, 40000 MiB" for gpu in range(2)]
    (tmp_path / "gpu-02.csv").write_text("\n".join(lines))
    (anomaly,) = replay(tmp_path / "gpu-02.csv")["anomalies"]
    assert (anomaly["kind"], anomaly["ranks"], anomaly["nodes"]) == ("memory_growth", [1], ["gpu-02"])
    assert anomaly["evidence"]["bytes_per_s"] == pytest.approx(10 * 2**20, rel=0.1)
    assert 1000 < anomaly["evidence"]["seconds_to_oom"] < 2000


def test_a_thresholds_file_is_applied(replay, tmp_path):
    path = job_table(tmp_path / "job.csv", slow_s=0.3)
    assert verdicts(replay(path)) == [("straggler", 2)]
    (tmp_path / "thresholds.toml").write_text("straggler_excess_ratio = 0.5\n")
    assert ("straggler", 2) not in verdicts(replay(path, "--thresholds", tmp_path / "thresholds.toml"))


def test_the_terminal_form_shows_names_as_text(tmp_path, capsys):
    path = job_table(tmp_path / "job.csv", slow_s=0.5, offset_s=1.0, node="[red]\x1b[2J")
    (tmp_path / "notes.txt").write_text("hello")
    assert run(["replay", str(path.parent)]) == 0
    shown = capsys.readouterr().out
    for expected in [
        "320 operations of 4 ranks",
        "straggler",
        "rank 2",
        r"[red]\x1b[2J",
        "Clocks",
        "notes.txt",
    ]:
        assert expected in shown
    assert "\x1b" not in shown


def test_bad_input_gives_one_line_and_no_document(tmp_path, capsys):
    (tmp_path / "job.csv").write_text("rank,op,start_s\n0,barrier,soon\n")
    assert run(["replay", str(tmp_path / "job.csv"), "--json"]) == 2
    assert capsys.readouterr() == (
        "",
        f"rankwatch: {tmp_path}/job.csv, line 2: `start_s` 'soon' is not a number\n",
    )
