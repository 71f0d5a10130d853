"""A /proc tree that tests fill in, for launchers and clusters that cannot run here."""

import itertools
import os
import shutil
import socket
import struct

from edge_agent.collector import Roots
from edge_agent.discovery import Discovery
from tests.edge_agent.collectors.ticks import write_tree

TORCH_MAPS = "7f00-7f10 r-xp 00000000 08:01 7 /opt/torch/lib/libtorch_cpu.so\n"
# The flags of the sockets of torch's TCPStore client, of gRPC and of gloo, as real jobs have them.
BLOCKING, GRPC, GLOO = (
    os.O_RDWR | each for each in (os.O_CLOEXEC, os.O_CLOEXEC | os.O_NONBLOCK, os.O_NONBLOCK)
)
SPAWNED = "python -c spawn_main() --multiprocessing-fork"


def stat_line(pid, name="python", state="S", parent=1, forked=False, threads=1, start=0, image=1, io_ticks=0):
    """The fields are numbered as in proc(5)."""
    fields = {
        3: state,
        4: parent,
        9: 0x40 * forked,
        20: threads,
        22: start,
        23: 1 << 30,
        28: image,
        42: io_ticks,
    }
    return f"{pid} ({name}) " + " ".join(str(fields.get(number, 0)) for number in range(3, 53))


def torch_variables(rank, size=2, address="10.0.0.1", port=29500, **more):
    return {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": address, "MASTER_PORT": port, **more}


class Machine:
    def __init__(self, folder, **settings):
        self.proc = folder
        self.uptime_s = 1000
        write_tree(folder, {"sys/kernel/random/boot_id": folder.name, "net/tcp": "sl\n", "net/tcp6": "sl\n"})
        self._inodes = itertools.count(1)
        # By PID: the memberships that the collectors see.
        self.groups = {}
        self.discovery = Discovery(Roots(proc=folder), node=folder.name, **settings)

    def start(
        self,
        pid,
        command="python train.py",
        variables=None,
        *,
        torch=True,
        group=False,
        uid=0,
        network=1,
        age_s=0,
        files=None,
        threads=(),
        open_files=None,
        **stat,
    ):
        """Add or replace a process. `group` gives it the threads of a process group."""
        stat = {"start": (self.uptime_s - age_s) * 100, "threads": 1 + group + len(threads)} | stat
        self.end(pid)
        own = {
            "stat": stat_line(pid, **stat),
            "status": f"Name:\tpython\nUid:\t{uid}\t{uid}\t{uid}\t{uid}\nNSpid:\t{pid}\n",
            "cmdline": command.replace(" ", "\0") + "\0",
            "environ": "".join(f"{key}={value}\0" for key, value in (variables or {}).items()),
            "maps": TORCH_MAPS * torch,
            "cgroup": "0::/\n",
            f"task/{pid}/comm": "pt_nccl_watchdg\n" if group else "python\n",
        }
        own |= {f"task/{pid}{index:03}/comm": f"{name}\n" for index, name in enumerate(threads)}
        write_tree(self.proc / str(pid), own | (files or {}))
        (self.proc / f"{pid}/fd").mkdir()
        for descriptor, target in (open_files or {}).items():
            (self.proc / f"{pid}/fd/{descriptor}").symlink_to(target)
        (self.proc / f"{pid}/ns").mkdir()
        (self.proc / f"{pid}/ns/net").symlink_to(f"net:[{network}]")

    def connect(self, pid, local, remote=None, flags=BLOCKING, ipv6=True):
        """Give a process a TCP socket, which listens if it has no `remote`. An address is (host, port)."""

        def column(host, port):
            packed = socket.inet_pton(
                *((socket.AF_INET6, f"::ffff:{host}") if ipv6 else (socket.AF_INET, host))
            )
            return "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", packed)) + f":{port:04X}"

        folder, inode = self.proc / str(pid), next(self._inodes)
        descriptor = 100 + len(list(folder.glob("fd/*")))
        (folder / f"fd/{descriptor}").symlink_to(f"socket:[{inode}]")
        write_tree(folder, {f"fdinfo/{descriptor}": f"pos:\t0\nflags:\t0{flags:o}\n"})
        ends = f"{column(*local)} {column(*remote or ('0.0.0.0', 0))} {'01' if remote else '0A'}"
        with (self.proc / "net" / ("tcp6" if ipv6 else "tcp")).open("a") as table:
            table.write(f"   0: {ends} 00000000:00000000 00:00000000 00000000     0        0 {inode} 1\n")
        if not (folder / "net").exists():
            (folder / "net").symlink_to(self.proc / "net")

    def end(self, pid):
        shutil.rmtree(self.proc / str(pid), ignore_errors=True)

    def scan(self, gpu_pids=(), after_s=1):
        """Return the ranks by PID."""
        self.uptime_s += after_s
        write_tree(self.proc, {"uptime": f"{self.uptime_s}.00 0.00\n"})
        return {rank.pid: rank for rank in self.discovery.scan(gpu_pids, self.groups)}

    def numbers(self, gpu_pids=(), after_s=1):
        return {pid: rank.rank for pid, rank in self.scan(gpu_pids, after_s).items()}
