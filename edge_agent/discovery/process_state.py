"""Finds out whether a rank is stopped by a signal, a debugger or a frozen cgroup."""

import os
from contextlib import suppress

from edge_agent.collector import Roots
from edge_agent.discovery import procfs


def is_stopped(roots: Roots, pid: int) -> bool:
    """Return whether the process is stopped. Return False if it cannot be read."""
    with suppress(OSError):
        state = procfs.read(f"{roots.proc}/{pid}/stat").rpartition(b") ")[2][:1]
        if state in (b"T", b"t"):
            return True
        # A frozen task looks asleep.
        if state != b"R":
            # A cgroup's name may hold any character but a newline.
            lines = os.fsdecode(procfs.read(f"{roots.proc}/{pid}/cgroup")).split("\n")
            return any(_is_frozen(roots, *line.split(":", 2)[1:]) for line in lines if line)
    return False


def _is_frozen(roots: Roots, controllers: str, path: str) -> bool:
    with suppress(OSError):
        if not controllers:
            return procfs.field(procfs.read(f"{roots.sys}/fs/cgroup{path}/cgroup.events"), b"frozen ") == 1
        if controllers == "freezer":
            return procfs.read(f"{roots.sys}/fs/cgroup/freezer{path}/freezer.state").startswith(b"FROZEN")
    return False
