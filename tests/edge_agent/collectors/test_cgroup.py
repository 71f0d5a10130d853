import os
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from edge_agent.collector import Roots
from edge_agent.collectors.host.cgroup import CgroupCollector
from rankwatch.v1 import events_pb2 as e
from rankwatch.v1 import measures_pb2 as m
from tests.edge_agent.collectors.ticks import collect, need_root, puppet, rank_of, write_tree

MB = 10**6
RANK, PEER = rank_of(7), rank_of(8)
POD = "kubepods.slice/kubepods-pod0a1b2c3d_0000_4000_8000_00000000abcd.slice"
CONTAINER = f"{POD}/cri-containerd-{'e' * 64}.scope"


@contextmanager
def real_cgroup(controller, v2_limits, v1_limits):
    """Gives a function that moves a process into a new cgroup with those limits."""
    need_root()
    mount = Path("/sys/fs/cgroup")
    unified = (mount / "cgroup.controllers").exists()
    if not unified:
        rows = (line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines())
        mount = next(
            Path(f"{mount}/{names}{path}") for _, names, path in rows if controller in names.split(",")
        )
    folder = mount / f"rankwatch-test-{os.getpid()}"
    try:
        try:
            folder.mkdir()
            write_tree(folder, v2_limits if unified else v1_limits)
        except OSError as error:
            pytest.skip(f"no {controller} cgroup can be made here: {error}")
        yield lambda pid: (folder / "cgroup.procs").write_text(str(pid))
    finally:
        if folder.exists():
            folder.rmdir()


def test_a_real_quota_set_mid_run_shows_as_throttling():
    collector = CgroupCollector(Roots())
    limits = {"cpu.max": "1000 20000"}, {"cpu.cfs_period_us": 20000, "cpu.cfs_quota_us": 1000}
    with real_cgroup("cpu", *limits) as move, puppet() as process:
        rank = rank_of(process.pid)
        collect(collector, [rank], 0)
        move(process.pid)
        collect(collector, [rank], 100)
        started = time.monotonic()
        process.run("import time; end = time.process_time() + 0.03")
        process.run("while time.process_time() < end: pass")
        elapsed_s = time.monotonic() - started
        samples = collect(collector, [rank], 200)[0].ranks[rank].samples
    assert samples[m.MEASURE_CGROUP_CPU_LIMIT_RATIO] == 0.05
    assert 0.02 < samples[m.MEASURE_CPU_THROTTLED_RATIO] * 100 < elapsed_s + 1


def test_a_real_memory_limit_leaves_out_page_cache_and_shows_the_kill(tmp_path):
    collector = CgroupCollector(Roots())
    limit = 128 << 20
    limits = (
        {"memory.max": limit, "memory.swap.max": 0},
        {"memory.limit_in_bytes": limit, "memory.swappiness": 0},
    )
    with real_cgroup("memory", *limits) as move, puppet() as victim, puppet() as survivor:
        ranks = [rank_of(victim.pid), rank_of(survivor.pid)]
        move(victim.pid)
        move(survivor.pid)
        victim.run(f"kept = b'x' * {30 * MB}; open('{tmp_path}/cached', 'wb').write(kept)")
        samples = collect(collector, ranks, 0)[0].ranks[ranks[0]].samples
        assert samples[m.MEASURE_CGROUP_MEMORY_LIMIT_BYTES] == limit
        # On tmpfs the file is memory that cannot be dropped.
        on_disk = _file_system(tmp_path) != "tmpfs"
        assert samples[m.MEASURE_CGROUP_MEMORY_BYTES] == pytest.approx(
            (30 if on_disk else 60) * MB, abs=6 * MB
        )
        victim.run(f"more = b'x' * {2 * limit}")
        assert victim.wait() == -9
        tick, _ = collect(collector, ranks, 1)
    assert [reading.out_of_memory for reading in tick.ranks.values()] == [True, False]


def _file_system(path):
    return subprocess.check_output(["stat", "-f", "-c", "%T", path], text=True).strip()


class Tree:
    def __init__(self, root, listing):
        self.root = root
        self.collector = CgroupCollector(Roots(root / "proc", root / "sys"))
        write_tree(
            root / "proc", {"7/cgroup": listing, "7/statm": "9 9 1", "8/cgroup": listing, "8/statm": "9 9 1"}
        )

    def write(self, cgroup, files):
        write_tree(self.root / "sys/fs/cgroup" / cgroup, files)

    def read(self, at_s):
        tick, self.health = collect(self.collector, [RANK, PEER], at_s)
        return tick.ranks[RANK]


def test_a_container_under_cgroup_v2(tmp_path):
    tree = Tree(tmp_path, f"0::/{CONTAINER}\n")
    tree.write("", {"cgroup.controllers": "cpu io memory"})
    tree.write(POD, {"memory.max": "max\n", "cpu.max": "max 100000\n"})
    write_tree(tmp_path, {"sys/dev/block/253:0/slaves/nvme0n1": ""})
    (tmp_path / "proc/7/ns").mkdir()
    (tmp_path / "proc/7/ns/net").symlink_to("net:[5]")
    for turn in (0, 1):
        io = f"rbytes={turn * 5000} wbytes={turn * 700} rios=1 wios=1 dbytes=0 dios=0\n"
        cpu = f"usage_usec {turn * 20 * MB}\nnr_periods 9\n"
        cpu += f"nr_throttled {turn * 40}\nthrottled_usec {turn * 90 * MB}\n"
        memory = "anon 3000\nfile 9000\nkernel 5\nshmem 200\nanon_thp 100\ninactive_anon 7\n"
        tree.write(
            CONTAINER, {"cpu.max": "200000 100000\n", "cpu.stat": cpu, "io.stat": f"253:0 {io}259:0 {io}"}
        )
        tree.write(CONTAINER, {"memory.max": "8000\n", "memory.stat": memory, "memory.swap.current": "64\n"})
        tree.write(CONTAINER, {"memory.events": "low 0\noom 3\noom_kill 2\noom_group_kill 0\n"})
        traffic = f"{turn * 900} 1 0 0 0 0 0 0 {turn * 400} 1 0 0 0 0 0 0\n"
        write_tree(tmp_path, {"proc/7/net/dev": f"Inter-|\n face |\n    lo: {traffic}  eth0: {traffic}"})
        reading = tree.read(turn * 10)
    assert not reading.out_of_memory
    assert reading.samples == pytest.approx(
        {
            m.MEASURE_CGROUP_CPU_USED_RATIO: 2,
            m.MEASURE_CGROUP_CPU_LIMIT_RATIO: 2,
            m.MEASURE_CPU_THROTTLED_RATIO: 0.4,
            m.MEASURE_CGROUP_MEMORY_BYTES: 3200,
            m.MEASURE_CGROUP_MEMORY_LIMIT_BYTES: 8000,
            m.MEASURE_CGROUP_SWAP_BYTES: 64,
            m.MEASURE_CGROUP_OOM_KILLS_TOTAL: 2,
            m.MEASURE_CGROUP_DISK_READ_BYTES_PER_S: 500,
            m.MEASURE_CGROUP_DISK_WRITE_BYTES_PER_S: 70,
            m.MEASURE_NETWORK_RECEIVE_BYTES_PER_S: 90,
            m.MEASURE_NETWORK_TRANSMIT_BYTES_PER_S: 40,
        }
    )


def test_a_slurm_task_under_cgroup_v1_is_held_by_its_jobs_limit(tmp_path):
    job = "slurm/uid_1000/job_42"
    task = f"{job}/step_0/task_3"
    tree = Tree(tmp_path, f"5:blkio:/{task}\n4:memory:/{task}\n3:cpu,cpuacct:/{task}\n0::/\n")
    tree.write(
        f"memory/{task}", {"memory.limit_in_bytes": "9223372036854771712\n", "memory.stat": "total_rss 1\n"}
    )
    stat = "cache 5\nrss 0\ntotal_cache 900\ntotal_rss 4000\ntotal_rss_huge 9\ntotal_shmem 50\ntotal_swap 8\n"
    tree.write(f"memory/{job}", {"memory.limit_in_bytes": "6000\n", "memory.stat": stat})
    for turn in (0, 1):
        tree.write(
            f"cpu,cpuacct/{task}", {"cpu.cfs_quota_us": "-1\n", "cpuacct.usage": f"{turn * 5 * 10**9}\n"}
        )
        io = f"8:0 Read {turn * 100}\n8:0 Write {turn * 30}\n8:0 Sync 1\n8:0 Total 130\nTotal 130\n"
        tree.write(f"blkio/{task}", {"blkio.throttle.io_service_bytes_recursive": io})
        reading = tree.read(turn * 10)
    assert reading.samples == {
        m.MEASURE_CGROUP_CPU_USED_RATIO: 0.5,
        m.MEASURE_CPU_THROTTLED_RATIO: 0,
        m.MEASURE_CGROUP_MEMORY_BYTES: 4050,
        m.MEASURE_CGROUP_MEMORY_LIMIT_BYTES: 6000,
        m.MEASURE_CGROUP_SWAP_BYTES: 8,
        m.MEASURE_CGROUP_DISK_READ_BYTES_PER_S: 10,
        m.MEASURE_CGROUP_DISK_WRITE_BYTES_PER_S: 3,
    }


def test_a_kill_is_seen_in_the_pod_when_the_container_has_gone(tmp_path):
    tree = Tree(tmp_path, f"0::/{CONTAINER}\n")
    tree.write("", {"cgroup.controllers": "memory"})
    for cgroup in (POD, CONTAINER):
        tree.write(cgroup, {"memory.events": "oom_kill 0\n"})
    tree.read(0)
    shutil.rmtree(tmp_path / "sys/fs/cgroup" / CONTAINER)
    shutil.rmtree(tmp_path / "proc/7")
    tree.write(POD, {"memory.events": "oom_kill 1\n"})
    assert tree.read(5).out_of_memory


def test_a_login_session_is_not_taken_for_the_jobs_container(tmp_path):
    tree = Tree(tmp_path, "0::/user.slice/session-4.scope\n")
    tree.write("", {"cgroup.controllers": "memory"})
    tree.write("user.slice/session-4.scope", {"memory.max": "max\n", "memory.stat": "anon 5\nshmem 0\n"})
    assert tree.read(0).samples == {m.MEASURE_CPU_THROTTLED_RATIO: 0}


def test_a_cgroup_out_of_sight_gives_no_figures_and_says_why(tmp_path):
    tree = Tree(tmp_path, "0::/../../other.scope\n")
    tree.write("", {"cgroup.controllers": "memory", "memory.max": "5000\n", "memory.stat": "anon 5\n"})
    assert tree.read(0).samples == {}
    assert tree.health.state == e.COLLECTOR_STATE_DEGRADED
    assert "cgroup namespace" in tree.health.detail


def test_a_pod_without_a_limit_is_not_given_the_memory_of_all_pods(tmp_path):
    tree = Tree(tmp_path, f"0::/{CONTAINER}\n")
    tree.write("", {"cgroup.controllers": "memory"})
    tree.write("kubepods.slice", {"memory.max": "9000\n", "memory.stat": "anon 8000\n"})
    tree.write(CONTAINER, {"memory.max": "max\n", "memory.stat": "anon 5\n"})
    assert tree.read(0).samples == {m.MEASURE_CPU_THROTTLED_RATIO: 0, m.MEASURE_CGROUP_MEMORY_BYTES: 5}
