"""Exceptions in the log of a Ray Train worker. Python prints the tracebacks, and the /proc is a fixture."""

import json
import os
import time
import traceback
from contextlib import closing

import pytest

from edge_agent.collector import JobIdentity, Rank, RankReading, Roots, Tick
from edge_agent.collectors.host.ray_train import RayTrainCollector
from edge_agent.probe.wire import MAX_TEXT_LENGTH
from rankwatch.v1.events_pb2 import UncaughtException

LIBRARY = """
def fail(error):
    raise error
def wrap(function):
    try:
        function()
    except Exception as error:
        raise RuntimeError("a stage failed") from error
"""
LOST_PEER = "[gloo/transport/tcp/pair.cc:547] Connection closed by peer"
FROM_LOADER = """Caught KeyError in DataLoader worker process 0.
Original Traceback (most recent call last):
  File "/job/data.py", line 7, in __getitem__
    return rows[index]
  File "/usr/lib/python3.11/collections/__init__.py", line 9, in __getitem__
KeyError: 3
"""


def printed(body, library="/venv/lib/python3.11/site-packages/torch/stage.py"):
    names = {}
    exec(compile(LIBRARY, library, "exec"), names)
    exec(compile(f"def train():\n    {body}", "/job/train.py", "exec"), names)
    try:
        names["train"]()
    except BaseException:
        return traceback.format_exc()


def record(text, **fields):
    message = f"Error in training function:\n{text}"
    return json.dumps({"levelname": "ERROR", "message": message, **fields}) + "\n"


class Worker:
    def __init__(self, folder, collector):
        self.collector, self.uid, self.now_ns = collector, os.getuid(), 0
        self.log = folder / "session_1/logs/train/ray-train-sys-worker-a.log"
        self.title, self.link = folder / "10/cmdline", folder / "10/fd/40"
        for path in (self.log, self.link):
            path.parent.mkdir(parents=True)
        self.title.write_text("ray::RayTrainWorker\0")
        self.link.symlink_to(self.log)
        self.write('{"message": "Setting up process group"}\n')

    def write(self, text):
        with self.log.open("a") as log:
            log.write(text)

    def read(self, from_probe=None):
        reading = RankReading(exception=from_probe)
        rank = Rank(10, 1, 0, JobIdentity("id", "name", 2), self.uid)
        self.now_ns += 10**9
        self.collector.collect(Tick(self.now_ns - 10**9, self.now_ns, {rank: reading}))
        return reading.exception


@pytest.fixture
def worker(tmp_path):
    with closing(RayTrainCollector(Roots(proc=tmp_path))) as collector:
        yield Worker(tmp_path, collector)


@pytest.mark.parametrize(
    ("body", "kind", "message", "place"),
    [
        ("raise ValueError('bad: batch\\nsecond line')", "ValueError", "bad: batch\nsecond line", None),
        ("assert False", "AssertionError", "", None),
        ("import json; json.loads('')", "json.decoder.JSONDecodeError", "Expecting value", None),
        (f"fail(RuntimeError({LOST_PEER!r}))", "RuntimeError", LOST_PEER, None),
        ("wrap(lambda: 1 / 0)", "ZeroDivisionError", "division by zero", ("/job/train.py", 2, "<lambda>")),
        ("raise RuntimeError('own') from KeyError(1)", "RuntimeError", "own", None),
        ("raise ExceptionGroup('both', [KeyError(1)])", "ExceptionGroup", "both", None),
        (f"fail(RuntimeError({FROM_LOADER!r}))", "KeyError", "3", ("/job/data.py", 7, "__getitem__")),
        ("raise ValueError('\\udc80' * 9999)", "ValueError", "?" * MAX_TEXT_LENGTH, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_error_has_its_type_its_message_and_the_line_of_the_job(worker, body, kind, message, place):
    worker.write(record(printed(body)))
    found = worker.read()
    assert (found.type, found.message[: len(message)]) == (kind, message)
    assert len(found.message) <= MAX_TEXT_LENGTH
    at = found.location
    assert (at.file, at.line, at.function) == (place or ("/job/train.py", 2, "train"))


def test_ray_is_not_the_jobs_code_wherever_it_is_installed(worker):
    worker.write(record(printed("fail(OSError())", library="/opt/ray/train/v2/api.py")))
    assert worker.read().location.file == "/job/train.py"


def test_an_error_is_read_after_the_worker_has_gone_and_keeps_its_time(worker):
    assert worker.read() is None
    text = record(printed("1 / 0"), timestamp_ns=time.time_ns() - 30 * 10**9)
    raised_ns = time.monotonic_ns() - 30 * 10**9
    worker.write("{}\n" * 200_000 + text[:90])
    assert worker.read() is None
    worker.write(text[90:])
    worker.link.unlink()
    worker.log.unlink()
    found = worker.read()
    assert found.time_ns == pytest.approx(raised_ns, abs=10 * 10**9)
    assert worker.read() == found


@pytest.mark.parametrize("stamp", [10**40, -(10**40), "soon", None])
def test_a_time_that_cannot_be_true_is_limited(worker, stamp):
    worker.write(record(printed("1 / 0"), timestamp_ns=stamp))
    earliest_ns = time.monotonic_ns() - 60 * 10**9
    assert earliest_ns <= worker.read().time_ns <= time.monotonic_ns()


@pytest.mark.parametrize(
    "text",
    [
        record(printed("raise SystemExit(0)")),
        record(printed("try: raise KeyboardInterrupt\n    finally: 1 / 0")),
        record(""),
        json.dumps({"message": f"Reporting training result: {record(printed('1 / 0'))}"}) + "\n",
        record("cut short")[:-4] + "\n",
        "[" * 100_000 + record("ValueError"),
        record("ValueError: " + "x" * 300_000),
    ],
    ids=["exit", "clean-up", "empty", "metrics", "broken", "deep", "huge"],
)
def test_a_request_to_stop_or_an_unsound_record_is_no_error_and_hides_no_later_one(worker, text):
    worker.write(text)
    assert worker.read() is None
    worker.write(record(printed("1 / 0")))
    assert worker.read().type == "ZeroDivisionError"


def test_the_probes_report_is_kept(worker):
    worker.write(record(printed("1 / 0")))
    assert worker.read(UncaughtException(type="FromProbe")).type == "FromProbe"


@pytest.mark.parametrize("flaw", ["another owner", "a pipe", "not a worker"])
def test_only_a_workers_own_regular_file_is_read(worker, flaw):
    worker.write(record(printed("1 / 0")))
    if flaw == "another owner":
        worker.uid += 1
    elif flaw == "a pipe":
        worker.log.unlink()
        os.mkfifo(worker.log)
    else:
        worker.title.write_text("python\0train.py\0")
    assert worker.read() is None


def test_a_log_that_comes_late_is_found_and_is_closed_when_the_rank_has_ended(worker):
    def is_open():
        return any(os.path.realpath(each) == str(worker.log) for each in os.scandir("/proc/self/fd"))

    worker.link.unlink()
    worker.read()
    worker.link.symlink_to(worker.log)
    worker.read()
    assert is_open()
    worker.collector.collect(Tick(0, 1, {}))
    assert not is_open()
