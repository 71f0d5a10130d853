"""The exception that ends a rank reaches the agent with its line, however the process ends."""

import json
import linecache
import os
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress

import psutil
import pytest

from edge_agent.attach.target import Target
from edge_agent.probe import startup, wire
from edge_agent.probe.always_on.exceptions import ExceptionWatch
from edge_agent.probe.always_on.locations import own_line
from edge_agent.probe.always_on.tracebacks import describe
from tests.edge_agent.attach.targets import oldest_and_newest, pythons
from tests.edge_agent.probe.listening import JOBS, Listener
from tests.frameworks.packages import installed
from tests.jobs import DEADLINE_S, OWN_NETWORK, wait_until

PYTHONS = pythons()
FAILURES = ["uncaught", "own_hook_that_never_returns", "exit_while_handling", "forked_child", "spawned_child"]
OTHER_ENDS = ["interrupted", "plain_exit", "survived", "background_thread", "terminated_while_handling"]
OTHER_ENDS += ["after_removal"]


@contextmanager
def started(command, folder, *paths, probed=True, **variables):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", **variables}
    if probed:
        environment |= startup.variables([str(wire.socket_path(folder))], False, False, None)
        paths = (environment["PYTHONPATH"], *paths)
    environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        (folder / "errors").open("w") as errors,
        subprocess.Popen(command, env=environment, cwd=folder, stderr=errors, text=True, **pipes) as job,
    ):
        try:
            yield job
        finally:
            with suppress(psutil.Error):
                for each in [*psutil.Process(job.pid).children(recursive=True), job]:
                    with suppress(psutil.Error):
                        each.send_signal(signal.SIGKILL)


def end(folder, python, ending, *paths, probed=True):
    """Return the exception of the tick in which the process ended, and what a user sees of that end."""
    command = [python, JOBS / "endings.py", ending]
    with Listener(folder) as listener, started(command, folder, *paths, probed=probed) as job:
        listener.watch([int(job.stdout.readline())])
        listener.tick()
        output, _ = job.communicate("\n", DEADLINE_S)
        listener.tick()
    return listener.heard[0].exception, (job.returncode, output, (folder / "errors").read_text())


def assert_is_the_fault(exception, message="Ran out of input"):
    assert (exception.type, exception.message, exception.location.function) == ("EOFError", message, "fail")
    assert linecache.getline(exception.location.file, exception.location.line).endswith("# fault\n")
    assert 0 < time.monotonic_ns() - exception.time_ns < DEADLINE_S * 1e9


@pytest.mark.parametrize("version", oldest_and_newest(PYTHONS))
@pytest.mark.parametrize("ending", FAILURES + OTHER_ENDS)
def test_only_a_failure_is_reported_and_the_job_ends_as_it_would_have(tmp_path, version, ending):
    # These ends need nothing from torch, except that its import starts the probe.
    (tmp_path / "torch.py").touch()
    exception, seen = end(tmp_path, PYTHONS[version], ending, tmp_path)
    if ending in FAILURES:
        assert_is_the_fault(exception)
    else:
        assert exception is None
    assert seen == end(tmp_path, PYTHONS[version], ending, tmp_path, probed=False)[1]


@pytest.mark.live
def test_a_loaders_worker_keeps_its_own_line(tmp_path, job_python):
    exception, (status, _, errors) = end(tmp_path, job_python, "loader_worker_under_record")
    assert_is_the_fault(exception, "Ran out of input (in DataLoader worker process 0)")
    assert status == 1 and "[rank0]: EOFError: Caught EOFError" in errors


@pytest.mark.live
def test_torchs_spawn(tmp_path, job_python):
    assert_is_the_fault(end(tmp_path, job_python, "torch_spawn")[0])


@pytest.mark.long
def test_a_signal_under_torchelastic_is_no_failure(tmp_path, job_python):
    exception, (_, _, errors) = end(tmp_path, job_python, "elastic_signal")
    assert exception is None and "SignalException" in errors


@pytest.mark.long
def test_the_time_is_from_before_the_peers_lose_their_connections(tmp_path, job_python):
    command = [job_python, JOBS / "endings.py", "clean_up_before_the_end"]
    with Listener(tmp_path) as listener, started(command, tmp_path) as job:
        listener.watch([int(job.stdout.readline())])
        listener.until(lambda heard: False in heard.partial and heard.samples, "reports")
        destroyed_ns = int(job.communicate("\n", DEADLINE_S)[0])
        listener.tick()
    assert_is_the_fault(listener.heard[0].exception)
    assert listener.heard[0].exception.time_ns < destroyed_ns


@pytest.mark.long
def test_it_is_repeated_to_a_new_agent_and_withdrawn_if_training_goes_on(tmp_path, job_python):
    with started([job_python, JOBS / "endings.py", "caught_exit"], tmp_path) as job:
        pid = int(job.stdout.readline())
        print(file=job.stdin, flush=True)
        wait_until(lambda: "EOFError" in (tmp_path / "errors").read_text(), "the failure")
        with Listener(tmp_path, [pid]) as listener:
            listener.until(lambda heard: heard.exception, "the exception")
            print(file=job.stdin, flush=True)
            listener.until(lambda heard: heard.exception is None, "its withdrawal")


@pytest.mark.long
@pytest.mark.skipif(os.geteuid() != 0, reason="a network namespace needs root")
@pytest.mark.parametrize("launcher", ["jax", "ray 1", "ray 0", "lightning ddp", "lightning ddp_fork"])
def test_other_frameworks(tmp_path, launcher):
    name, *arguments = launcher.split()
    paths = [] if name == "lightning" else [installed(name)]
    variables = {"HOME": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    if name == "ray":
        # Without these, Ray looks for a route to the internet, and asks the clouds' metadata servers.
        (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        variables |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        variables["RAY_TRAIN_V2_ENABLED"] = arguments.pop()
    command = [*OWN_NETWORK, sys.executable, JOBS / "other_launchers.py", name, *arguments]
    with Listener(tmp_path) as listener, started(command, tmp_path, *paths, **variables) as job:
        wait_until(lambda: (tmp_path / "pid").exists() or job.poll() is not None, "the rank")
        assert job.poll() is None, (tmp_path / "errors").read_text()
        listener.watch([pid := int((tmp_path / "pid").read_text())])
        listener.until(lambda heard: heard.samples, "reports")
        assert Target(pid).has_probe()
        (tmp_path / "go").touch()
        assert job.wait(DEADLINE_S)
        listener.tick()
    assert_is_the_fault(listener.heard[0].exception)


def raised(function):
    try:
        function()
    except Exception as error:
        return describe(error)


def test_any_message_fits_in_a_batch():
    def fail(error):
        raise error

    assert raised(lambda: fail(ValueError("\udcff" + "é" * 5000)))["message"] == "?" + "é" * 1023


def test_no_code_of_the_job_runs_on_its_way_out():
    calls, messages = [], []

    class OwnError(Exception):
        def __str__(self, *_):
            calls.append(self)
            return ""

        __repr__ = __eq__ = __str__
        __hash__ = None

    def leave(error):
        with suppress(SystemExit):
            try:
                raise error
            except Exception:
                sys.exit(OwnError())
        return json.loads(wire.split(messages.pop())[1])["exception"]

    with closing(ExceptionWatch(messages.append)):
        own = leave(OwnError("no data", 3))
        holding = leave(ValueError("bad batch", [OwnError()]))
        known = leave(subprocess.CalledProcessError(2, ["cp", "a"]))
    assert not calls
    assert (own["message"], holding["message"]) == ("no data, 3", "bad batch")
    assert own["type"].endswith(".OwnError") and known["type"] == "subprocess.CalledProcessError"
    assert "non-zero exit status 2" in known["message"]


def test_a_librarys_wrapper_gives_way_to_its_cause():
    library = "def run(f):\n try: f()\n except Exception as e: raise RuntimeError('stage failed') from e"
    exec(compile(library, "<library>", "exec"), names := {})

    def forward():
        raise MemoryError("no room")

    found = raised(lambda: names["run"](forward))
    assert (found["type"], found["message"], found["location"][2]) == ("MemoryError", "no room", "forward")


def test_the_line_is_the_nearest_to_the_jobs_own_code():
    probe, standard = ("<_rankwatch_probe.always_on.steps>", 1, "f"), (os.__file__, 2, "f")
    package, own = ("/env/site-packages/trainer/loop.py", 3, "f"), ("/home/a/train.py", 4, "f")
    stack = [probe, standard, package, own, ("/home/a/main.py", 5, "f")]
    assert [own_line(stack[:depth]) for depth in (0, 2, 3, 5)] == [None, standard, package, own]
