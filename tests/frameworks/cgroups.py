"""A memory cgroup for one job, under cgroup v1 or v2. It finds all the job's processes, even orphans."""

import os
import re
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
# Its input ends when this process closes it or is killed.
_REAPER = """read line
until rmdir "$1" || [ ! -d "$1" ]; do kill -9 $(cat "$1/cgroup.procs"); sleep 0.1; done 2>/dev/null"""


def parent_folder():
    """Under v1 this is the caller's own cgroup, so its limits still hold. v2 allows no child there."""
    own = re.search(r"^\d+:memory:/(.*)$", Path("/proc/self/cgroup").read_text(), re.MULTILINE)
    return _ROOT / "memory" / own[1] if own else _ROOT


class MemoryCgroup:
    """For a `with` block, at whose end its processes are killed. `prefix` runs a command in it."""

    def __init__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="rankwatch-test-", dir=parent_folder()))
        self.prefix = ("sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', str(self._folder))
        self._reaper = subprocess.Popen(
            ["sh", "-c", _REAPER, "sh", self._folder], stdin=subprocess.PIPE, process_group=0
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._reaper.communicate()

    def pids(self):
        return [int(pid) for pid in (self._folder / "cgroup.procs").read_text().split()]

    def signal(self, number):
        for pid in self.pids():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def limit(self, headroom_bytes):
        """Let it use only that much more than it does now."""
        if (self._folder / "memory.max").exists():
            used, limit, swap = "memory.current", "memory.max", "memory.swap.max"
        else:
            used, limit, swap = "memory.usage_in_bytes", "memory.limit_in_bytes", "memory.swappiness"
        with suppress(OSError):
            (self._folder / swap).write_text("0")
        (self._folder / limit).write_text(str(int((self._folder / used).read_text()) + headroom_bytes))
