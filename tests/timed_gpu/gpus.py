"""A node of timed GPUs: their faults, what was called on them, and the environment that reaches them."""

import ctypes
import mmap
import os
from pathlib import Path
from typing import NamedTuple

from tests.edge_agent.collectors.nvml_stand_in import StandIn
from tests.timed_gpu import build

_MAX_GPUS = 64


class _Gpu(ctypes.Structure):
    """`Gpu` of native/node.h."""

    _fields_ = (
        ("compute_factor", ctypes.c_double),
        ("link_factor", ctypes.c_double),
        ("noise_ratio", ctypes.c_double),
        ("total_bytes", ctypes.c_uint64),
        ("stuck", ctypes.c_uint32),
        ("doorbell", ctypes.c_uint32),
    )


class Call(NamedTuple):
    """A call of the CUDA runtime, and the thread that made it."""

    function: str
    on_main_thread: bool
    thread_id: int
    thread_name: str


class TimedGpus:
    """GPUs for any process that is started with `environment(gpu)`, one process on each.

    `nvml` is the NVML stand-in, which they feed. `stripped_nccl` hides NCCL's counters from the agent.
    `packages` is the site-packages folder of a job with another release of torch.
    """

    def __init__(
        self, folder, count=1, *, memory_bytes=80 << 30, noise_ratio=0.01, stripped_nccl=False, packages=None
    ):
        self._packages = packages
        self._folder = Path(folder) / "timed-gpu"
        self._stripped_nccl = stripped_nccl
        idle = {"name": "Timed GPU", "total_bytes": memory_bytes, "gpm": 1, "reasons": 0, "mig": 0}
        idle |= {"celsius": 55, "power_mw": 250_000, "power_limit_mw": 400_000}
        idle |= {"sm_mhz": 2000, "max_sm_mhz": 2000, "memory_mhz": 1600}
        self.nvml = StandIn(self._folder, [idle] * count)
        (self._folder / "calls").touch()
        with (self._folder / "gpus").open("w+b") as file:
            file.truncate(ctypes.sizeof(_Gpu * _MAX_GPUS))
            self._gpus = (_Gpu * count).from_buffer(mmap.mmap(file.fileno(), 0))
        for index in range(count):
            self._gpus[index] = _Gpu(1, 1, noise_ratio, memory_bytes)
            self.show_idle(index)

    def environment(self, gpu=0):
        """Variables for a process that is to use this GPU, which it sees as `cuda:0`."""
        built = build.built(self._packages)
        wheels = built / "stripped" if self._stripped_nccl else built
        libraries = [built / name for name in (build.DRIVER, build.BLAS, build.CUPTI)]
        libraries += [wheels / name for name in (build.RUNTIME, build.NCCL)]
        return self.nvml.environment | {
            "TIMED_GPU": str(self._folder),
            "CUDA_VISIBLE_DEVICES": str(gpu),
            "LD_PRELOAD": ":".join(map(str, libraries)),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(wheels), os.environ.get("PYTHONPATH")])),
        }

    def show_idle(self, gpu):
        """Make NVML show no process on the GPU, for when its process has ended."""
        free = self._gpus[gpu].total_bytes
        self.nvml.set(gpu, busy_percent=0, memory_busy_percent=0, gpm_2=0, used_bytes=0, free_bytes=free)
        self.nvml.set_processes(gpu, {})

    def slow_gpu(self, gpu, factor):
        """Make its kernels take `factor` times as long. 1 ends the fault."""
        self._gpus[gpu].compute_factor = factor

    def slow_link(self, gpu, factor):
        """Make each transfer that it takes part in last `factor` times as long, for all who take part."""
        self._gpus[gpu].link_factor = factor

    def stuck_gpu(self, gpu, stuck=True):
        """Make its next compute kernel run until it is released."""
        self._gpus[gpu].stuck = stuck

    def syncs(self, gpu):
        """Each call so far that made a thread wait for the GPU."""
        return self._calls(gpu, "sync")

    def capture_breaks(self, gpu):
        """Each call so far that CUDA forbids during a graph capture."""
        return self._calls(gpu, "broke-capture")

    def _calls(self, gpu, effect):
        lines = (line.split(" ", 5) for line in (self._folder / "calls").read_text().splitlines())
        return [
            Call(function, thread == pid, int(thread), name)
            for index, kind, function, pid, thread, name in lines
            if (int(index), kind) == (gpu, effect)
        ]
