"""Runs the compiler and the planner, each in a process of its own."""

import json
import os
import platform
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from edge_agent.collector import Roots
from edge_agent.discovery import procfs
from edge_agent.ebpf import kernel
from edge_agent.ebpf.plan import Field, Plan, Site, Uprobe, source_digest

# Each takes a second or two on an idle machine.
_TIMEOUT_S = 120
_LAST_LINES = 3
# The compiler's output, saved for a machine that has no BCC.
_COMPILED = Path(__file__).with_name("compiled.json")


class UnavailableError(Exception):
    """Uprobes are not available. The message says what is missing and how to fix it."""


class Programs(NamedTuple):
    """The compiled programs, and what the kernel needs to attach them."""

    instructions: dict[Site, bytes]
    # The descriptors by which the instructions name the two maps.
    layouts: int
    events: int
    attach_method: kernel.AttachMethod


def _run(module: str, *arguments: str, stdin: int = subprocess.DEVNULL) -> Any:
    name = module.rpartition(".")[2]
    # -P keeps the current folder, which may be anyone's, off the module path of a process that is root.
    command = [sys.executable, "-P", "-m", f"{__package__}.{module}", *arguments]
    try:
        done = subprocess.run(command, stdin=stdin, capture_output=True, timeout=_TIMEOUT_S, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UnavailableError(f"the {name} did not finish: {error}") from error
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines()
        errors = [line for line in lines if "error: " in line][:_LAST_LINES] or lines[-1:]
        raise UnavailableError(" ".join(errors) or f"the {name} ended with status {done.returncode}")
    return json.loads(done.stdout)


def _compiled() -> Any:
    with suppress(OSError, ValueError, KeyError):
        document = json.loads(_COMPILED.read_bytes())
        if document["digest"] == source_digest():
            return document
    return _run("compiler")


def compile_programs(roots: Roots) -> Programs:
    """Check that this machine can run the programs, and compile them."""
    if platform.machine() not in kernel.SYSTEM_CALLS:
        raise UnavailableError(f"uprobes need x86-64 or aarch64, and this is {platform.machine()}")
    # The kernel reads PIDs in the caller's namespace, where PIDs from this /proc would name other processes.
    if procfs.link(f"{roots.proc}/self") != str(os.getpid()):
        raise UnavailableError(f"{roots.proc} is of another PID namespace: run the agent with hostPID")
    try:
        source = int((roots.sys / "bus/event_source/devices/uprobe/type").read_text())
    except OSError as error:
        raise UnavailableError(
            "the kernel has no uprobes (CONFIG_UPROBE_EVENTS), or /sys is hidden"
        ) from error
    try:
        kernel.RingBuffer(os.sysconf("SC_PAGE_SIZE"), 8).close()
        attach_method = kernel.AttachMethod(None if kernel.has_links() else source)
    except PermissionError as error:
        raise UnavailableError(
            "not allowed to use BPF: run the agent as root, or start jobs with `rankwatch run`"
        ) from error
    except OSError as error:
        raise UnavailableError(f"no BPF ring buffer ({error.strerror}): it needs Linux 5.8+") from error
    document = _compiled()
    instructions = {Site[name]: bytes.fromhex(code) for name, code in document["programs"].items()}
    return Programs(instructions, attach_method=attach_method, **document["maps"])


def plan_library(descriptor: int, kind: str) -> Plan:
    try:
        document = _run("disassembly.planner", kind, stdin=descriptor)
    except UnavailableError as error:
        return Plan(notes=[f"it could not be analysed ({error})"])
    return Plan(
        [Uprobe(Site(site), offset, emulated) for site, offset, emulated in document["uprobes"]],
        {Field(int(field)): offset for field, offset in document["offsets"].items()},
        document["notes"],
    )
