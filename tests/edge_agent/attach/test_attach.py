import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from edge_agent import attach as attaching
from edge_agent import probe
from edge_agent.attach import attach, remove
from edge_agent.attach.ptrace import Tracee
from edge_agent.attach.target import Target
from edge_agent.probe.wire import socket_path
from rankwatch.errors import RankwatchError
from rankwatch.v1.measures_pb2 import MEASURE_GC_PAUSE_RATIO
from rankwatch_cli.main import run
from tests.edge_agent.attach.targets import IDLE, oldest_and_newest, pythons, target
from tests.edge_agent.collectors.ticks import need_root
from tests.edge_agent.probe.listening import Listener
from tests.jobs import wait_until

PYTHONS = pythons()
COLLECTING = "import gc, time\nprint(flush=True)\nwhile True: gc.collect(); time.sleep(0.002)"
NOBODY = 65534


@pytest.mark.parametrize("version", oldest_and_newest(PYTHONS))
def test_each_python_takes_the_probe_and_reports(tmp_path, version):
    with target(COLLECTING, PYTHONS[version]) as process, Listener(tmp_path, [process.pid]) as listener:
        assert attach(process.pid, [str(socket_path(tmp_path))])
        listener.until(lambda heard: any(heard.samples[MEASURE_GC_PAUSE_RATIO]), "a pause")
        assert remove(process.pid)
        assert process.poll() is None
        process.kill()
        assert process.stdout.read() == ""


def test_a_probe_that_has_left_gives_way_to_one_of_another_release(tmp_path, monkeypatch):
    with target() as process:
        for release in ("first", "first", "second"):
            sources = shutil.copytree(Path(probe.__file__).parent, tmp_path / release, dirs_exist_ok=True)
            with (sources / "reporter.py").open("a") as file:
                file.write(f"print({release!r}, flush=True)\n")
            with monkeypatch.context() as patch:
                patch.setattr(probe, "__file__", str(sources / "__init__.py"))
                assert attach(process.pid, [str(socket_path(tmp_path))])
            assert remove(process.pid)
            wait_until(lambda: len(psutil.Process(process.pid).threads()) == 1, "the probe's thread to end")
        process.kill()
        assert process.stdout.read().split() == ["first", "second"]


def test_the_commands(tmp_path, capsys):
    with target() as process:
        pid = str(process.pid)
        for arguments in [["attach", pid, "--data-dir", str(tmp_path)]] * 2 + [["remove", pid]] * 2:
            assert run(["probe", *arguments]) == 0
    assert capsys.readouterr().out.splitlines() == [
        f"The probe is running in PID {pid}.",
        f"It will report once an agent runs with --data-dir {tmp_path}.",
        f"PID {pid} has the probe already.",
        f"The probe has left PID {pid}.",
        f"PID {pid} has no probe.",
    ]


def test_a_blocked_call_goes_on_and_the_probe_starts_after_it():
    code = "import os, time; print(flush=True); print(os.read(0, 9), dir(), flush=True); time.sleep(99)"
    with target(code) as process:
        wait_until(lambda: psutil.Process(process.pid).status() == "sleeping", "the read")
        with pytest.raises(RankwatchError, match="stays queued"):
            attach(process.pid, [], timeout_s=0.05)
        process.stdin.write("x")
        process.stdin.flush()
        assert re.fullmatch(r"b'x' \[('__\w+__', )+'os', 'time'\]\n", process.stdout.readline())
        wait_until(Target(process.pid).has_probe, "the probe")
        # The main thread is blocked again, and removal does not need it.
        assert remove(process.pid)


def test_a_container_needs_only_the_socket_folder(tmp_path):
    need_root()
    (tmp_path / "hidden").mkdir()
    # It has none of rankwatch's files, and its own PIDs and network.
    hidden = (tmp_path / "hidden", Path(attaching.__file__).parents[1])
    hide = "".join(f"mount -t tmpfs none '{folder}' && " for folder in hidden) + 'exec "$@"'
    namespaces = ["unshare", "--mount", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
    with target(COLLECTING, prefix=[*namespaces, "sh", "-c", hide, "sh"]) as process:
        pid = psutil.Process(process.pid).children()[0].pid
        with Listener(tmp_path / "hidden"), pytest.raises(RankwatchError, match="Mount that folder"):
            attach(pid, [str(socket_path(tmp_path / "hidden"))])
        with Listener(tmp_path, [pid]) as listener:
            assert attach(pid, [str(socket_path(tmp_path))])
            listener.until(lambda heard: heard.samples, "a report")
        assert remove(pid)


def test_another_user_is_told_the_command_and_cannot_remove_the_probe(tmp_path):
    need_root()
    with target() as process:
        pid = str(process.pid)

        def as_nobody(*arguments):
            # The interpreter's own files may be closed to that user, so the command has run once before.
            code = (
                "import os, sys; from rankwatch_cli.main import run;"
                "run(['probe', 'remove', str(os.getpid())]);"
                f"os.setuid({NOBODY}); sys.exit(run(sys.argv[1:]))"
            )
            command = [sys.executable, "-c", code, "probe", *arguments]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            assert done.returncode == 2, done.stderr
            return done.stderr.partition("Run: sudo ")[2].split()

        subprocess.run(as_nobody("attach", pid, "--data-dir", str(tmp_path)), check=True)
        assert as_nobody("remove", pid)[1:] == ["probe", "remove", pid]
        assert Target(process.pid).has_probe()


@pytest.mark.parametrize(
    ("changed", "owner", "mode", "is_run"),
    [
        ("bin/python", 0, 0o755, True),
        ("bin/python", NOBODY, 0o755, False),
        (".", NOBODY, 0o755, False),
        ("bin", 0, 0o775, False),
    ],
)
def test_root_runs_no_interpreter_that_another_user_could_have_put_there(
    tmp_path, monkeypatch, changed, owner, mode, is_run
):
    need_root()
    (tmp_path / "bin").mkdir(0o755)
    program = str(shutil.copy(sys.executable, tmp_path / "bin/python"))
    os.chown(tmp_path / changed, owner, 0)
    (tmp_path / changed).chmod(mode)
    monkeypatch.setenv("PYTHONHOME", sys.base_prefix)
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{sys.base_prefix}/lib")
    # Every release takes this path, and the script only creates a file to show that it ran.
    monkeypatch.setattr(attaching, "_FIRST_WITH_REMOTE_EXEC", (3, 9))
    monkeypatch.setattr(attaching, "_REMOTE_EXEC", f"open({str(tmp_path / 'ran')!r}, 'w'); raise OSError")
    with target(python=program) as process:
        assert attach(process.pid, [])
    assert (tmp_path / "ran").exists() == is_run


def test_what_cannot_be_attached_to_is_refused():
    with target("echo; read line", "sh") as shell, pytest.raises(RankwatchError, match="no CPython"):
        attach(shell.pid, [])
    with pytest.raises(RankwatchError, match="no running process"):
        attach(shell.pid, [])
    with target(IDLE) as process:
        process.send_signal(signal.SIGSTOP)
        wait_until(lambda: psutil.Process(process.pid).status() == "stopped", "the stop")
        with pytest.raises(RankwatchError, match=f"kill -CONT {process.pid}"):
            attach(process.pid, [])
        Tracee(process.pid)
        with pytest.raises(RankwatchError, match="being traced"):
            attach(process.pid, [])
        # A tracer is notified of the stop, and Popen would take that for the end and kill nothing.
        psutil.Process(process.pid).kill()
