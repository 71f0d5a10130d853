"""`rankwatch run --memory-history`."""

import subprocess
import sys
import time

import pytest

from rankwatch.errors import RankwatchError
from tests.edge_agent.attach.targets import target
from tests.edge_agent.captures.capturing import WITHOUT_PRIVILEGES, leaks_in, report_on
from tests.edge_agent.probe.listening import run_prefix
from tests.jobs import wait_until

pytestmark = pytest.mark.live

RUNNING_OUT = """
import sys, threading, time
def handle(cache):
    cache.append(bytearray(200_000))
def main():
    cache, ended = [], threading.Event()
    threading.Thread(target=lambda: (sys.stdin.readline(), ended.set())).start()
    print(flush=True)
    while not ended.wait(0.02):
        handle(cache)
    bytearray(1 << 60)
main()
"""


def flags(folder):
    return "--memory-history", "--memory-history-dir", str(folder), "--memory-history-every", "0.5"


def wait_for_leaks(folder, devices):
    def found():
        time.sleep(0.4)
        try:
            leaks = {leak["device"]: leak for leak in leaks_in(report_on(folder))}
        except RankwatchError:
            return None
        return leaks if leaks.keys() == devices else None

    return wait_until(found, "the leaks to be named")


def failures_in(folder):
    return [finding for finding in report_on(folder)["findings"] if finding["kind"] == "out_of_memory"]


def test_a_python_without_torch_leaves_its_leak_and_its_last_allocation(tmp_path):
    folder = tmp_path / "history"
    # As in a container that has restarted, an earlier process had the same PID.
    restarted = "sh", "-c", f'mkdir -p {folder}/pid$$ && exec "$@"', "sh"
    prefix = [*restarted, *WITHOUT_PRIVILEGES, *run_prefix(tmp_path, *flags(folder))]
    with target(RUNNING_OUT, prefix=prefix) as process:
        assert wait_for_leaks(folder, {"host"})["host"]["where"].endswith("(<string>:4)")
        assert process.communicate("\n")[0].endswith("MemoryError\n")
        assert process.returncode == 1
    assert [file.parent.name for file in folder.glob("*/*")] == [f"pid{process.pid}.2"]
    (failure,) = failures_in(folder)
    assert "<string>:11" in failure["summary"]
    assert "<string>:4" in failure["advice"][0]


@pytest.mark.long
def test_a_process_that_goes_on_importing_is_not_traced_meanwhile(tmp_path):
    code = """
import sys, time, types
def wait(is_tracing):
    while bool(sys.modules["_rankwatch_probe.memory.allocations"]._sampler) != is_tracing:
        time.sleep(0.01)
print(flush=True)
wait(True)
sys.modules |= {f"late{n}": types.ModuleType("late") for n in range(99)}
wait(False)
wait(True)
"""
    with target(code, prefix=run_prefix(tmp_path, *flags(tmp_path))) as process:
        assert process.wait(120) == 0


@pytest.mark.parametrize(
    ("flag", "value", "words"),
    [
        ("--memory-history-every", "0", "0.5 to 86,400 seconds"),
        ("--memory-history-dir", "/dev/null/x", "Cannot save"),
    ],
)
def test_bad_settings_are_refused_before_the_job_starts(tmp_path, flag, value, words):
    command = [*run_prefix(tmp_path, "--memory-history", flag, value), sys.executable, "-c", "print(1)"]
    done = subprocess.run(command, capture_output=True, text=True, check=False, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr
