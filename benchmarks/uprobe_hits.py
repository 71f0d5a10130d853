"""What one hit of a uprobe adds to a call: the agent's own programs, on functions of this process."""

import ctypes
import statistics
import subprocess
from pathlib import Path

from edge_agent.collector import Roots
from edge_agent.ebpf.plan import Site
from edge_agent.ebpf.selftest import trial_uprobe
from edge_agent.ebpf.toolchain import compile_programs

CALLS = 2000
ROUNDS = 15
# Between two collectives a job pushes the kernel's code and data out of the nearer caches.
EVICTED_BYTES = 2 << 20


def hit_costs_ns(folder: Path) -> dict[tuple[str, bool], float]:
    """Return the cost by kind of function, and by whether the caches were cold."""
    built = folder / "uprobe_hits.so"
    subprocess.run(
        ["cc", "-O2", "-shared", "-fPIC", "-o", built, Path(__file__).with_suffix(".c")], check=True
    )
    library, programs = ctypes.CDLL(str(built)), compile_programs(Roots())
    library.median_ns.restype = ctypes.c_long
    costs = {}
    for kind in ("emulated", "stepped"):
        if function := getattr(library, kind, None):
            for cold in (False, True):
                arguments = function, CALLS // (10 if cold else 1), EVICTED_BYTES if cold else 0
                added = []
                for _ in range(ROUNDS):
                    without = library.median_ns(*arguments)
                    # This is the program that reads the most.
                    with trial_uprobe(programs, Site.GLOO_ENQUEUE, function) as hits:
                        added.append(library.median_ns(*arguments) - without)
                        assert hits() == arguments[1]
                costs[kind, cold] = statistics.median(added)
    return costs
