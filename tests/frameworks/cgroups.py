"""The cgroups of one job, under cgroup v1 or v2. They hold all the job's processes, even orphans."""

import os
import re
import secrets
import subprocess
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
_ENTER = 'echo $$ >"$1/cgroup.procs" && echo $$ >"$2/cgroup.procs" && shift 2 && exec "$@"'
# Its input ends when this process closes it or is killed.
_REAPER = """read line
for each; do
    until rmdir "$each" || [ ! -d "$each" ]; do kill -9 $(cat "$each/cgroup.procs"); sleep 0.1; done
done 2>/dev/null"""


def _parent(controller):
    """Under v1 this is the caller's own cgroup, so its limits still hold. v2 allows no child there."""
    pattern = rf"^\d+:(?:\w+,)*{controller}(?:,\w+)*:/(.*)$"
    own = re.search(pattern, Path("/proc/self/cgroup").read_text(), re.MULTILINE)
    return _ROOT / controller / own[1] if own else _ROOT


def may_make_cgroups():
    return all(os.access(_parent(controller), os.W_OK) for controller in ("memory", "cpu"))


class JobCgroup:
    """For a `with` block, at whose end its processes are killed. `prefix` runs a command in it."""

    def __init__(self):
        name = f"rankwatch-test-{secrets.token_hex(4)}"
        self._memory, self._cpu = folders = _parent("memory") / name, _parent("cpu") / name
        self._is_v2 = self._memory == self._cpu
        self.prefix = ("sh", "-c", _ENTER, "sh", *map(str, folders))
        self._reaper = subprocess.Popen(
            ["sh", "-c", _REAPER, "sh", *folders], stdin=subprocess.PIPE, process_group=0
        )
        for folder in folders:
            folder.mkdir(exist_ok=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._reaper.communicate()

    def pids(self):
        return [int(pid) for pid in (self._memory / "cgroup.procs").read_text().split()]

    def signal(self, number):
        for pid in self.pids():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def favour(self, weight):
        """When cores are short, give it that many times the usual share of them."""
        name, default = ("cpu.weight", 100) if self._is_v2 else ("cpu.shares", 1024)
        (self._cpu / name).write_text(str(default * weight))

    def limit(self, headroom_bytes):
        """Let it use only that much more memory than it does now."""
        if self._is_v2:
            used, limit, swap = "memory.current", "memory.max", "memory.swap.max"
        else:
            used, limit, swap = "memory.usage_in_bytes", "memory.limit_in_bytes", "memory.swappiness"
        with suppress(OSError):
            (self._memory / swap).write_text("0")
        (self._memory / limit).write_text(str(int((self._memory / used).read_text()) + headroom_bytes))
