"""Known faults of CPython that a capture must not set off. Each runs in a process of its own."""

import subprocess
import sys
from pathlib import Path

from edge_agent import probe
from tests.edge_agent.attach.targets import pythons

PYTHONS = pythons()
LOAD = f"""
import gc, sys, threading, time, tracemalloc, types
sys.modules["probe"] = types.ModuleType("probe")
sys.modules["probe"].__path__ = [{str(Path(probe.__file__).parent)!r}]
from probe import capture_wire
from probe.capture import stacks
from probe.memory import allocations
"""


def run(code, python=sys.executable):
    done = subprocess.run(
        [python, "-c", LOAD + code], capture_output=True, text=True, timeout=60, check=False
    )
    return done.returncode, done.stderr


def test_no_collection_runs_while_the_interpreters_threads_are_locked():
    code = """
import faulthandler
def descend(depth):
    return descend(depth - 1) if depth else (ready.release(), time.sleep(99))
ready = threading.Semaphore(0)
for _ in range(20):
    threading.Thread(target=descend, args=(3,), daemon=True).start()
    ready.acquire()
faulthandler.dump_traceback_later(30, exit=True)
# A finaliser that starts a thread needs that lock.
gc.callbacks.append(lambda *_: threading._start_new_thread(int, ()))
gc.set_threshold(5)
assert stacks.answer().count(b"descend") >= 80 and gc.isenabled()
gc.callbacks.clear()
"""
    assert run(code) == (0, "")
