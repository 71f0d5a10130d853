"""Start a CUDA job on timed GPUs, or with all its ranks on one real GPU, and plant faults in it."""

import json
import os
from pathlib import Path

from tests.jobs import Job
from tests.timed_gpu import frameworks
from tests.timed_gpu.gpus import TimedGpus

_SCRIPTS = Path(__file__).parent / "jobs"

LAYOUTS = ("ddp", "fsdp", "tensor_parallel", "pipeline", "experts", "graph", "batched_pipeline")


class _CudaJob(Job):
    """`layout` is one of LAYOUTS or FRAMEWORK_LAYOUTS, or the path of any script.

    `prefix` is a command to run each rank under. Every step is logged, so `steps(rank)` is the truth.
    """

    def __init__(self, folder, layout, arguments, ranks, rank_environments, prefix=(), **options):
        self._planted = [{} for _ in range(ranks)]
        self._faults = Path(folder) / "faults"
        self._faults.mkdir(parents=True)
        shared = {"JOB_FAULTS": str(self._faults)} | options.pop("environment", {})
        environments = {rank: rank_environments(rank) | shared for rank in range(ranks)}
        if layout in frameworks.FRAMEWORK_LAYOUTS:
            layout, *arguments = *frameworks.FRAMEWORK_LAYOUTS[layout], *arguments
            for each in environments.values():
                paths = each.get("PYTHONPATH"), str(frameworks.installed())
                each["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        super().__init__(
            folder,
            *arguments,
            script=_SCRIPTS / f"{layout}.py" if isinstance(layout, str) else layout,
            ranks=ranks,
            rank_environments=environments,
            **{"prefixes": dict.fromkeys(range(ranks), prefix)} | options,
        )

    def plant(self, rank, **faults):
        """Set faults that the job's own code acts on, from its next step. jobs/training.py names them."""
        self._planted[rank] |= faults
        (self._faults / "next").write_text(json.dumps(self._planted[rank]))
        (self._faults / "next").replace(self._faults / f"{rank}.json")

    def slow_host(self, rank, delay_s):
        """Make the rank sleep before each step, as a slow data loader does. 0 ends the fault."""
        self.plant(rank, host_delay_s=delay_s)

    def stuck_host(self, rank, stuck=True):
        self.plant(rank, host_stuck=stuck)


class TimedJob(_CudaJob):
    """A job with a timed GPU for each rank. Use it in a `with` block.

    Pass `gpus` to choose their memory or noise, or to plant a fault before the job starts. Jobs that share
    `gpus` each have their own `first_gpu`; faults then go by the GPU's number, not the rank's.
    Start an agent with `agent_environment` for it to see the GPUs through NVML.
    """

    def __init__(self, folder, layout="ddp", *arguments, ranks=4, gpus=None, first_gpu=0, **options):
        self.gpus = gpus or TimedGpus(folder, ranks)
        self._first_gpu = first_gpu
        self.agent_environment = self.gpus.nvml.environment
        self.slow_gpu = self.gpus.slow_gpu
        self.slow_link = self.gpus.slow_link
        self.stuck_gpu = self.gpus.stuck_gpu
        super().__init__(
            folder, layout, arguments, ranks, lambda rank: self.gpus.environment(first_gpu + rank), **options
        )

    def stop(self):
        super().stop()
        for rank in range(self.ranks):
            self.gpus.show_idle(self._first_gpu + rank)


class SharedGpuJob(_CudaJob):
    """A job with every rank on the first visible real GPU."""

    def __init__(self, folder, layout="ddp", *arguments, ranks=4, **options):
        self.agent_environment = {}
        super().__init__(folder, layout, arguments, ranks, self._rank_environment, **options)

    @staticmethod
    def _rank_environment(rank):
        # NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
        return {
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
            "NCCL_HOSTID": f"rank{rank}",
            "NCCL_NET": "Socket",
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_IB_DISABLE": "1",
            "NCCL_NVLS_ENABLE": "0",
            "NCCL_MNNVL_ENABLE": "0",
        }
