"""What discovery and the collectors that read /proc, /sys and NVML cost, watching 8 ranks once a second.

The ranks are real processes with torch's library mapped, 4 forked workers and 16 TCP connections each.
With RANKWATCH_TEST_DATA set, 8 stand-in GPUs and the recorded InfiniBand tree are read too: a real
driver's and adapter's own time is then not in the figures. The baseline polls the same tree with psutil.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

from edge_agent.collector import RankReading, Roots, Tick
from edge_agent.collectors.gpu.nvml import NvmlCollector
from edge_agent.collectors.host.cgroup import CgroupCollector
from edge_agent.collectors.host.memory import MemoryCollector
from edge_agent.collectors.host.scheduler import SchedulerCollector
from edge_agent.collectors.network.infiniband import InfinibandCollector
from edge_agent.collectors.network.tcp import TcpCollector
from edge_agent.discovery import Discovery
from tests.edge_agent.collectors.nvml_stand_in import StandIn, recorded_capture
from tests.edge_agent.collectors.ticks import MAP_TORCH, puppet

RANKS = 8
BYSTANDERS = 1000
WARM_UP_S = 15
SET_UP = (
    MAP_TORCH,
    "import socket, threading; table = b'x' * (200 << 20)",
    "for _ in range(4): os.fork() or os._exit(len(os.read(gate[0], os.close(gate[1]) or 1)))",
    "for _ in range(12): threading.Thread(target=threading.Event().wait, daemon=True).start()",
    "server = socket.create_server(('127.0.0.1', 0))",
    "ends = [(socket.create_connection(server.getsockname()), server.accept()) for _ in range(8)]",
)


def start_ranks(stack):
    pids = []
    for rank in range(RANKS):
        process = stack.enter_context(puppet(["env", f"RANK={rank}", f"WORLD_SIZE={RANKS}"]))
        # The workers end when their rank's end of this pipe closes.
        for line in ("gate = os.pipe()", *SET_UP):
            process.run(line)
        pids.append(process.pid)
    return pids


def add_hardware(stack, folder, pids):
    if data := os.environ.get("RANKWATCH_TEST_DATA"):
        gpus = StandIn(folder, [recorded_capture(Path(data)) | {"gpm": 1, "field_138": 1}] * RANKS)
        gpus.load(stack.enter_context(pytest.MonkeyPatch.context()))
        for index, pid in enumerate(pids):
            gpus.set_processes(index, {pid: 1 << 30})
        (folder / "class").mkdir()
        archive = Path(data, "infiniband_sysfs/h100_node.tar.gz")
        subprocess.run(["tar", "-xf", archive, "-C", folder / "class"], check=True)


def poll_with_psutil():
    for process in psutil.Process().children(recursive=True):
        process.as_dict(["cmdline", "environ", "memory_full_info", "cpu_times"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument(
        "--whole-node",
        action="store_true",
        help=f"scan all of a PID namespace of its own, with {BYSTANDERS} idle processes in it (needs root)",
    )
    options = parser.parse_args()
    seconds = options.seconds
    if options.whole_node and os.getpid() != 1:
        # Everything in the namespace ends with its first process.
        alone = ["unshare", "--pid", "--mount-proc", "--kill-child", *sys.orig_argv]
        sys.exit(subprocess.call(alone))
    spent_s = Counter()

    @contextmanager
    def charged_to(name):
        started = time.process_time()
        yield
        spent_s[name] += time.process_time() - started

    with ExitStack() as stack:
        for _ in range(BYSTANDERS * options.whole_node):
            os.posix_spawnp("sleep", ["sleep", "infinity"], {})
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        add_hardware(stack, folder, start_ranks(stack))
        roots = Roots()
        discovery = Discovery(roots, node="bench", only_tree=None if options.whole_node else os.getpid())
        nvml = NvmlCollector(roots)
        collectors = [nvml, InfinibandCollector(Roots(sys=folder))]
        collectors += [
            kind(roots) for kind in (MemoryCollector, SchedulerCollector, CgroupCollector, TcpCollector)
        ]
        for second in range(WARM_UP_S + seconds):
            if second == WARM_UP_S:
                spent_s.clear()
            time.sleep(1 - time.monotonic() % 1)
            with charged_to("discovery"):
                ranks = discovery.scan(nvml.gpu_pids())
            now_ns = time.monotonic_ns()
            tick = Tick(now_ns - 10**9, now_ns, {rank: RankReading() for rank in ranks})
            for collector in collectors:
                with charged_to(collector.name):
                    collector.collect(tick)
        if len(ranks) != RANKS:
            sys.exit(f"found {len(ranks)} of {RANKS} ranks")
        spent_s["all of these"] = sum(spent_s.values())
        with charged_to("baseline: psutil"):
            poll_with_psutil()
        spent_s["baseline: psutil"] *= seconds
        for collector in collectors:
            collector.close()
    for name, cost_s in spent_s.items():
        print(f"{name:18}{cost_s / seconds:7.2%} of a core")


if __name__ == "__main__":
    main()
