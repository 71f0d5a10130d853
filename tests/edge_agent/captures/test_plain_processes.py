"""Captures of processes without torch, and of probes that lie."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from edge_agent.attach.target import Target
from edge_agent.captures.recorder.files import CaptureFiles
from edge_agent.captures.recorder.plan import TYPES, Plan
from edge_agent.captures.recorder.processes import ProcessRef, find_processes
from edge_agent.captures.recorder.stacks.collapsed import as_bytes
from edge_agent.captures.recorder.stacks.sampling import StackSampler
from edge_agent.captures.recorder.starts import StartPoint, latest, propose
from edge_agent.collector import Roots
from edge_agent.probe import wire
from rankwatch._internal.captures.model import (
    MANIFEST,
    Capture,
    CaptureRequest,
    read_manifest,
    write_manifest,
)
from rankwatch.errors import RankwatchError
from tests.edge_agent.attach.targets import IDLE, pythons, target
from tests.edge_agent.captures.capturing import capture, first_growth, report_on
from tests.edge_agent.collectors.nvml_stand_in import StandIn, recorded_capture
from tests.edge_agent.collectors.ticks import MAP_TORCH, need_root
from tests.jobs import wait_until

PYTHONS = pythons()
# Its second thread allocates without the GIL.
LEAKING = """
import threading, time, zlib
packed, kept = zlib.compress(bytes(99_999)), []
def unpack():
    while True:
        zlib.decompress(packed); time.sleep(0.001)
threading.Thread(target=unpack, daemon=True).start()
class Cache:
    def fill(self):
        kept.append(bytes(50_000))
print(flush=True)
while True:
    Cache().fill(); time.sleep(0.01)
"""
LYING = """
import json, os, sys, time
from edge_agent.probe import wire
listener = wire.new_socket(); listener.setblocking(True)
listener.bind(wire.control_address(os.stat("/proc/self/ns/pid").st_ino, os.getpid())); listener.listen()
open("/proc/thread-self/comm", "w").write(wire.THREAD_NAME)
status = dict(phase="recording", done_ratio=0, has_torch=False, backward_passes=0, pace=[], windows=[],
              remarks={}, pauses=[], cut="", note="")
print(flush=True)
anchor, line = listener.accept()[0], listener.accept()[0]
line.send(wire.encode(wire.MessageKind.STATUS, status))
while True:
    line.send(%s)
"""


def shell():
    return target("echo; read line", "sh")


@pytest.mark.parametrize("version", PYTHONS)
def test_each_python_names_the_line_and_goes_on(tmp_path, version):
    (tmp_path / "job.py").write_text(LEAKING)
    with target("import job", PYTHONS[version], cwd=tmp_path) as process:
        outcome, _ = capture(process.pid, tmp_path / "out", "memory,gpu_kernel", seconds=0.4)
        wait_until(lambda: not Target(process.pid).has_probe(), "the probe to leave")
        assert process.poll() is None
    assert [each.state for each in outcome.types] == ["ok", "skipped"], outcome
    (pool,) = report_on(tmp_path / "out")["memory"]
    assert first_growth(pool) == (str(tmp_path / "job.py"), 10)
    assert pool["growth"][0]["stack"][0]["function"] == "fill"


def test_a_process_in_namespaces_of_its_own_with_nowhere_to_write(tmp_path):
    need_root()
    hide = f"mount -t tmpfs -o ro none {tmp_path} && mount -t tmpfs -o ro none {Path(wire.__file__).parent}"
    namespaces = ["unshare", "--mount", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
    with target(LEAKING, prefix=[*namespaces, "sh", "-c", hide + ' && exec "$@"', "sh"]) as process:
        (subject,) = find_processes(process.pid)
        outcome, _ = capture(subject.pid, tmp_path, "memory", seconds=0.4)
    assert outcome.state == "ok", outcome
    assert first_growth(report_on(tmp_path)["memory"][0]) == ("<string>", 10)


@pytest.mark.long
def test_native_frames_are_added_on_request(tmp_path):
    with target(IDLE) as process:
        _, types = capture(process.pid, tmp_path, "cpu", seconds=1, native=True)
    assert types["cpu"].state == "ok", types
    assert "libc" in (tmp_path / f"pid{process.pid}/cpu.txt").read_text()


def test_the_sampler_gives_each_stretch_once_and_says_when_the_process_has_gone(tmp_path):
    with target(IDLE) as process:
        sampler = StackSampler(ProcessRef(process.pid), rate_hz=20)
        seconds = wait_until(lambda: time.sleep(0.5) or sampler.take(), "a sample")
        (tmp_path / "cpu.txt").write_bytes(as_bytes(seconds))
        assert not Target(process.pid).has_probe()
    with pytest.raises(RankwatchError):
        for _ in range(2):
            sampler.take()
    assert report_on(tmp_path)["cpu"][0]["top_functions"][0]["name"].startswith("<module> (<string>")


def test_py_spy_dies_with_its_caller():
    with target(IDLE) as process:
        code = "from edge_agent.captures.recorder.stacks.sampling import *\n"
        code += f"StackSampler(ProcessRef({process.pid}))\n{IDLE}"
        with target(code) as caller:
            (spy,) = wait_until(
                lambda: [c for c in psutil.Process(caller.pid).children() if c.name() == "py-spy"], "py-spy"
            )
        wait_until(lambda: not spy.is_running() or spy.status() == "zombie", "py-spy to end")


def test_a_program_that_is_not_python_gets_its_gpu_and_its_ports(tmp_path, data, monkeypatch):
    gpus = StandIn(tmp_path, [recorded_capture(data)] * 2)
    gpus.load(monkeypatch)
    (tmp_path / "class").mkdir()
    subprocess.run(
        ["tar", "-xf", data / "infiniband_sysfs/h100_node.tar.gz", "-C", tmp_path / "class"], check=True
    )
    with shell() as process:
        gpus.set_processes(1, {process.pid: 2 << 30})
        (tmp_path / f"{process.pid}/fd").mkdir(parents=True)
        (tmp_path / f"{process.pid}/fd/40").symlink_to("/dev/infiniband/uverbs0")
        roots = Roots(tmp_path, tmp_path)
        outcome, types = capture(
            process.pid, tmp_path / "out", ",".join(TYPES), steps=5, seconds=1, roots=roots
        )
    assert outcome.state == "ok"
    assert {kind for kind in types if types[kind].state == "skipped"} == {"cpu", "gpu_kernel", "memory"}
    assert types["cpu"].message == f"PID {process.pid} is not a Python process."
    means = {(row["name"], row["label"]): row["mean"] for row in report_on(tmp_path / "out")["counters"]}
    assert means["gpu_utilization_ratio", "GPU 1"] == 1
    assert means["gpu_memory_used_bytes", "this process"] == 2 << 30
    assert means["nic_link_up", "mlx5_0:1"] == 1
    assert ("gpu_utilization_ratio", "GPU 0") not in means


def test_a_process_that_has_gone_fails_alone(tmp_path):
    with shell() as process:
        pass
    with pytest.raises(RankwatchError, match="no running process"):
        find_processes(process.pid)
    outcome, _ = capture(process.pid, tmp_path, "cpu,gpu", seconds=60)
    assert (outcome.state, outcome.message) == (
        "failed",
        f"There is no running process with PID {process.pid}.",
    )


def test_another_user_is_given_the_command_that_would_work(tmp_path):
    need_root()
    with target(IDLE) as process:
        code = f"""
import json, os, pathlib
from edge_agent.captures.recorder.plan import Plan
from edge_agent.captures.recorder.processes import ProcessRef
from edge_agent.captures.recorder.node_capture import record
os.setuid(65534)
plan = Plan(["cpu", "memory"], seconds=0.1, start_delay_s=0, remedy="sudo it")
(outcome,) = record([ProcessRef({process.pid})], plan, pathlib.Path())
print(json.dumps([each.message for each in outcome.types]))
"""
        messages = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path))
    assert [message.endswith("Run: sudo it") for message in messages] == [True, True]


def test_a_parent_stands_for_its_workers():
    worker = f"{MAP_TORCH}; print(flush=True); input()"
    code = f"""
import os, subprocess, sys
workers = [subprocess.Popen([sys.executable, "-c", {worker!r}], stdout=subprocess.PIPE) for _ in range(2)]
[worker.stdout.readline() for worker in workers]; print(flush=True); input()
"""
    with target(code) as parent:
        children = sorted(child.pid for child in psutil.Process(parent.pid).children())
        assert find_processes(parent.pid) == [ProcessRef(pid) for pid in children]
        assert find_processes(children[0]) == [ProcessRef(children[0])]


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ("wire.encode(wire.MessageKind.DATA, dict(file='../escaped', whole=True), b'x')", "not asked for"),
        ("wire.encode(wire.MessageKind.STATUS, status | dict(done_ratio=7))", "impossible status"),
        ("wire.encode(wire.MessageKind.STATUS, {'phase': []})", "malformed"),
        ("b'\\x09' + bytes(9)", "format 9"),
    ],
)
def test_a_probe_that_lies_ends_the_capture_and_writes_nothing(tmp_path, message, words):
    with target(
        LYING % message, env=os.environ | {"PYTHONPATH": str(Path(wire.__file__).parents[2])}
    ) as process:
        _, types = capture(process.pid, tmp_path / "out", "memory", seconds=60)
    assert words in types["memory"].message
    assert not list(tmp_path.rglob("*"))


def test_the_probe_of_an_older_release_is_not_asked_for_a_trace(tmp_path):
    code = LYING.replace("pauses=[], ", "") % "time.sleep(99)"
    with target(code, env=os.environ | {"PYTHONPATH": str(Path(wire.__file__).parents[2])}) as process:
        _, types = capture(process.pid, tmp_path, "memory,cpu", seconds=1)
    assert "older rankwatch" in types["memory"].message
    assert types["cpu"].state == "ok"


def test_a_capture_that_overruns_does_not_blame_the_process(tmp_path, monkeypatch):
    monkeypatch.setattr(Plan, "running_s", lambda *_: 0.5)
    window = "windows=[dict(types=['memory'], start_ns=1, end_ns=2, steps=0, number=-1)]"
    code = LYING.replace("windows=[]", window) % "time.sleep(99)"
    with target(code, env=os.environ | {"PYTHONPATH": str(Path(wire.__file__).parents[2])}) as process:
        _, types = capture(process.pid, tmp_path, "memory", seconds=1)
    assert types["memory"].state == "failed"
    assert "may itself have held the job up" in types["memory"].message


@pytest.mark.parametrize(
    "fields",
    [
        {"types": ["disk"]},
        {"types": []},
        {"steps": 1001},
        {"steps": -1},
        {"seconds": 301},
        {"seconds": float("nan")},
    ],
)
def test_a_plan_past_the_limits_is_refused(fields):
    with pytest.raises(RankwatchError):
        Plan(**{"types": ["cpu"]} | fields)


def test_a_link_in_the_folder_of_a_capture_is_not_followed(tmp_path):
    out, elsewhere = tmp_path / "out", tmp_path / "elsewhere"
    for folder in (out, elsewhere):
        folder.mkdir()
    (out / "rank-0").symlink_to(elsewhere)
    with pytest.raises(RankwatchError, match="rank-0 is a link"):
        CaptureFiles(out / "rank-0", 100).write("cpu.txt", b"main 1")

    files = CaptureFiles(out / "rank-1", 100)
    files.append("cpu.txt", b"main", is_last=False)
    (out / "rank-1").rename(out / "moved")
    (out / "rank-1").symlink_to(elsewhere)
    files.append("cpu.txt", b" 1", is_last=True)
    assert (out / "moved/cpu.txt").read_bytes() == b"main 1"

    (out / f".{MANIFEST}").symlink_to(elsewhere / "victim")
    write_manifest(Capture(request=CaptureRequest("1")), out)
    assert read_manifest(out).request.target == "1"
    assert not list(elsewhere.iterdir())


def test_a_name_cannot_leave_the_folder():
    with pytest.raises(RankwatchError, match="cannot name a folder"):
        ProcessRef(1, name="../up")


def test_the_start_is_a_whole_step_past_the_lead_in_the_widest_shared_group():
    def pace(end_s, **groups):
        return {"end_ns": end_s * 10**9, "step_ns": 10**9, "groups": groups}

    paces = [
        pace(100, all=(50, 2, 8), pair=(9, 1, 2), own=(7, 1, 16)),
        pace(101, all=(52, 2, 8), pair=(9, 1, 2)),
    ]
    assert propose(paces, 101 * 10**9, start_delay_s=2) == StartPoint(103_500_000_000, "all", 58)
    assert latest([StartPoint(5, "all", 58), StartPoint(9)]) == StartPoint(9)
