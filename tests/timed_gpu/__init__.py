"""Real CUDA PyTorch with no GPU: stand-ins for CUDA, cuBLAS and NCCL that keep time and compute nothing.

    with TimedJob(tmp_path, "fsdp", "--step-s", 0.25, ranks=3) as job:
        job.wait_for_steps(5)
        job.slow_gpu(1, 1.2)

docs/internals/timed-gpu.md says what they can and cannot show.
"""

from tests.timed_gpu.frameworks import FRAMEWORK_LAYOUTS
from tests.timed_gpu.gpus import TimedGpus
from tests.timed_gpu.job import LAYOUTS, SharedGpuJob, TimedJob

__all__ = ["FRAMEWORK_LAYOUTS", "LAYOUTS", "SharedGpuJob", "TimedGpus", "TimedJob"]
