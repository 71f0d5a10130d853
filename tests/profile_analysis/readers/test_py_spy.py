"""Real py-spy output, of a program that these tests start."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.profile_analysis.made import kinds

pytestmark = pytest.mark.live
PY_SPY = Path(sys.executable).with_name("py-spy")
FORMATS = ("raw", "speedscope", "chrometrace", "flamegraph")


@contextmanager
def program(work):
    command = [sys.executable, Path(__file__).with_name("busy_python.py"), work]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield ["--pid", str(process.pid)]


def record_at_once(target, recordings):
    """Without pausing the program, several py-spy can watch it together."""
    common = [PY_SPY, "record", *target, "--duration", "2", "--nonblocking", "--threads"]
    running = [
        subprocess.Popen([*common, "--output", path, *flags], stdout=subprocess.DEVNULL)
        for path, flags in recordings.items()
    ]
    assert [process.wait() for process in running] == [0] * len(running)


@pytest.fixture(scope="module")
def spied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spied")
    with program("serialise") as target:
        recordings = {folder / name: ["--format", name] for name in FORMATS}
        record_at_once(
            target,
            recordings
            | {folder / "held.txt": ["-f", "raw", "--idle"], folder / "held.gil.txt": ["-f", "raw", "--gil"]},
        )
        for name, flags in (("dump.txt", ["--locals"]), ("dump.json", ["--json"])):
            (folder / name).write_bytes(subprocess.check_output([PY_SPY, "dump", *target, *flags]))
    with program("digest") as target:
        record_at_once(
            target,
            {folder / "free.txt": ["-f", "raw", "--idle"], folder / "free.gil.txt": ["-f", "raw", "--gil"]},
        )
        native = [
            PY_SPY,
            "record",
            *target,
            "-d",
            "1",
            "-r",
            "20",
            "--native",
            "-f",
            "raw",
            "-o",
            folder / "native",
        ]
        subprocess.run(native, stdout=subprocess.DEVNULL, check=True)
    return folder


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_shows_where_the_time_goes(spied, analyze, name):
    document = analyze(spied / name)
    (finding,) = document["findings"]
    assert (finding["kind"], finding["evidence"]["name"]) == ("cpu_bound", "serialisation")
    assert "serialise (" in finding["summary"] and finding["cost_ratio"] > 0.6
    assert document["cpu"][0]["gil_ratio"] is None


def test_the_picture_holds_as_many_samples_as_it_says(spied, analyze):
    samples = int((spied / "flamegraph").read_text().partition("<title>all (")[2].split()[0])
    assert analyze(spied / "flamegraph")["cpu"][0]["sampled_s"] == pytest.approx(samples / 100)


def test_time_under_the_gil_is_told_from_time_outside_it(spied, analyze):
    held = analyze(spied / "held.txt", spied / "held.gil.txt")
    assert kinds(held) == ["gil_bound"] and held["cpu"][0]["gil_ratio"] > 0.7
    assert "Serialise less" in held["findings"][0]["advice"][0]
    free = analyze(spied / "free.txt", spied / "free.gil.txt")
    assert kinds(free) == [] and free["cpu"][0]["gil_ratio"] < 0.3
    assert "only stacks that held the GIL" in analyze(spied / "held.gil.txt")["warnings"][0]


@pytest.mark.parametrize("name", ["dump.txt", "dump.json"])
def test_a_dump_shows_each_thread_and_proves_nothing(spied, analyze, name):
    document = analyze(spied / name)
    functions = [function["name"] for function in document["cpu"][0]["top_functions"]]
    assert len(functions) == 2 and any(name.startswith("<module> (") for name in functions)
    assert document["findings"] == []


def test_native_frames_are_read(spied, analyze):
    assert any(
        "libcrypto" in function["name"] or "_hashlib" in function["name"]
        for function in analyze(spied / "native")["cpu"][0]["top_functions"]
    )


def test_diff_compares_shares_of_samples(spied, cli):
    (change,) = json.loads(cli("diff", spied / "held.txt", spied / "free.txt", "--json")[1])["changes"]
    assert any(
        row["name"] == "digest (busy_python.py)" and row["base_ratio"] == 0 for row in change["functions"]
    )


@pytest.mark.parametrize("name", FORMATS[1:])
def test_a_cut_off_recording_is_refused(spied, cli, tmp_path, name):
    (tmp_path / name).write_bytes((spied / name).read_bytes()[:-200])
    status, _, errors = cli("analyze", tmp_path / name)
    assert status == 2 and "cut-off py-spy recording" in errors


@pytest.mark.parametrize(
    ("main", "other"),
    [("thread (1): MainThread;", "thread (2): server;"), ("thread (1);", "thread (2);"), ("", "")],
)
def test_a_helper_thread_waiting_on_a_socket_is_no_problem(analyze, tmp_path, main, other):
    waiting = "accept (socket.py:294) 200\n"
    helper = f"{other}Thread._bootstrap (threading.py:1002);{waiting}"
    (tmp_path / "helper").write_text(f"{main}step (train.py:5) 200\n{helper}")
    (tmp_path / "both").write_text(f"{main}step (train.py:5);{waiting}{helper}")
    assert kinds(analyze(tmp_path / "helper")) == []
    (finding,) = analyze(tmp_path / "both")["findings"]
    assert (finding["kind"], finding["cost_ratio"]) == ("cpu_bound", 1)


def test_samples_that_lost_their_outer_frames_do_not_hide_the_caller(analyze, tmp_path):
    (tmp_path / "cpu").write_text(
        "encode (json/encoder.py:4) 70\nsave (train.py:5);encode (json/encoder.py:9) 30\n"
    )
    assert "save (train.py:5)" in analyze(tmp_path / "cpu")["findings"][0]["summary"]
