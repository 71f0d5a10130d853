"""The target outlives the injector, wherever that dies."""

import itertools
import os
import platform
import signal
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from edge_agent.attach import aarch64
from tests.edge_agent.attach.targets import target

# Answers each line with the count of signals, and ends if any of its state has changed.
STEADY = """
import ctypes, select, sys
steady = ctypes.CDLL("{library}")
steady.prepare()
print(flush=True)
while steady.is_intact(ctypes.c_uint64({rounds})):
    if select.select([0], [], [], {wait_s})[0]:
        sys.stdin.readline()
        print(steady.signals_seen(), flush=True)
"""

# For each line, forks an injector that is killed before its Nth access to the target.
INJECTORS = """
import os, signal, sys
from edge_agent import attach
from edge_agent.attach import injection, ptrace, target

pid = int(sys.argv[1])
process = target.Target(pid)
interpreter = process.interpreter()
injection._TRIES_FOR_SYSCALL = 0
left = 0

def mortal(function):
    def call(*arguments):
        global left
        left -= 1
        if left == 3:
            os.kill(pid, signal.SIGRTMIN)
        if left < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments)
    return call

ptrace.Tracee._request = mortal(ptrace.Tracee._request)
ptrace.Tracee._wait = mortal(ptrace.Tracee._wait)
target.Target.write = mortal(target.Target.write)
for line in sys.stdin:
    left = int(line)
    if (child := os.fork()) == 0:
        injection.inject(process, interpreter, attach._MACHINES[os.uname().machine], "pass")
        os._exit(left > 3)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("steady") / "steady.so"
    widest = ["-march=native"] if platform.machine() == "x86_64" else []
    source = Path(__file__).with_name("steady.c")
    subprocess.run(["cc", "-O1", *widest, "-shared", "-fPIC", source, "-o", path, "-lm"], check=True)
    return path


def ask(process, line):
    print(line, file=process.stdin, flush=True)
    return int(process.stdout.readline())


@pytest.mark.parametrize(
    ("rounds", "wait_s"), [(10_000_000, 0), (1, 99)], ids=["computing", "in a system call"]
)
def test_death_at_each_step_loses_no_state_and_no_signal(library, rounds, wait_s):
    with target(STEADY.format(library=library, rounds=rounds, wait_s=wait_s)) as process:
        command = [sys.executable, "-c", INJECTORS, str(process.pid)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as injectors:
            signals = 0
            for steps in itertools.count():
                status = ask(injectors, steps)
                assert status in (-signal.SIGKILL, 0, 1)
                signals += steps > 3 and status != 1
                # The second answer comes after a whole round of checks.
                assert (ask(process, ""), ask(process, "")) == (signals, signals)
                if status == 1:
                    break
    assert steps > 15


class StoppedArm:
    """Stands in for a stopped aarch64 thread."""

    def __init__(self, **sets):
        general = struct.pack("<34Q", *range(100, 131), 0x7FFF0008, 0x4000, 0x60000C00)
        self.sets = {
            1: general,
            2: b"v" * 512 + b"statctrl" + bytes(8),
            **{int(k): v for k, v in sets.items()},
        }

    def registers(self, kind):
        if kind not in self.sets:
            raise OSError(os.strerror(22))
        return self.sets[kind]

    def signal_mask(self):
        return 0x800


def test_the_aarch64_frame_has_the_kernels_layout():
    thread = StoppedArm()
    frame = aarch64.ArmFrame(thread, 0x9000)
    context = frame.data[128:]
    assert struct.unpack_from("<Q", context, 40) == (0x800,)
    assert context[184:456] == thread.sets[1]
    assert context[464:] == (struct.pack("<II", 0x46508001, 528) + b"statctrl" + b"v" * 512).ljust(
        4096, b"\0"
    )
    registers = struct.unpack("<34Q", frame.calling(0x5000, 7, -1))
    assert registers[:3] == (7, 2**64 - 1, 102)
    assert registers[30:] == (0x9000, frame.address, 0x5000, 0x60000000)
    assert frame.address % 16 == 0
    assert frame.address + len(frame.data) <= 0x7FFF0008
    assert frame.is_complete
    assert not aarch64.ArmFrame(StoppedArm(**{str(0x405): bytes(12) + b"\1\0\0\0"}), 0).is_complete
