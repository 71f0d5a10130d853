"""What a rank's GPUs say about the rank. Most ranks work on one GPU, but a JAX process drives several."""

from collections.abc import Mapping, Sequence
from statistics import fmean, median

import pynvml

from rankwatch.v1 import measures_pb2 as m

Samples = Mapping[m.Measure.ValueType, float]

# These measures are copied to each rank that uses the GPU. Power, traffic and error counts are not, because a
# sum over ranks that share the GPU would count them twice.
_MEMORY = (m.MEASURE_GPU_MEMORY_LIMIT_BYTES, m.MEASURE_GPU_MEMORY_AVAILABLE_BYTES)
_SPEED = (
    *(m.MEASURE_GPU_SM_CLOCK_HZ, m.MEASURE_GPU_MAX_SM_CLOCK_HZ),
    *(m.MEASURE_GPU_THROTTLE_REASONS, m.MEASURE_GPU_TEMPERATURE_CELSIUS),
)
_ACTIVITY = (
    *(m.MEASURE_GPU_UTILIZATION_RATIO, m.MEASURE_GPU_MEMORY_UTILIZATION_RATIO),
    *(m.MEASURE_GPU_SM_ACTIVE_RATIO, m.MEASURE_GPU_TENSOR_ACTIVE_RATIO, m.MEASURE_GPU_DRAM_ACTIVE_RATIO),
)
# With less than this share of what it holds on its fullest GPU, a rank has only a stray context there.
_WORKING_RATIO = 0.5
# A context alone takes up to a gigabyte or so, which is more than half of all that a small model holds.
_MIN_WORKING_BYTES = 2 << 30
# The power cap is normal under load, so without a fault only a clock well below the others' stands out.
_LOW_CLOCK_RATIO = 0.9
_FAULTS = (
    pynvml.nvmlClocksEventReasonSwThermalSlowdown
    | pynvml.nvmlClocksEventReasonHwThermalSlowdown
    | pynvml.nvmlClocksEventReasonHwSlowdown
    | pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown
)


def working_gpus(held_bytes: Mapping[str, int | None]) -> list[str]:
    """Return the GPUs on which a rank works, starting with the one on which it holds the most memory."""
    amounts = {device_id: used or 0 for device_id, used in held_bytes.items()}
    fullest, *others = sorted(amounts, key=lambda gpu: -amounts[gpu])
    least = max(_WORKING_RATIO * amounts[fullest], _MIN_WORKING_BYTES)
    return [fullest, *(gpu for gpu in others if amounts[gpu] >= least)]


def _reasons(samples: Samples) -> int:
    return int(samples.get(m.MEASURE_GPU_THROTTLE_REASONS, 0))


def slowed_gpu(gpus: Mapping[str, Samples]) -> str | None:
    """Return the GPU that holds the others back, if there is one. An idle GPU's low clock is no fault."""
    clocks = {
        gpu: samples[m.MEASURE_GPU_SM_CLOCK_HZ]
        for gpu, samples in gpus.items()
        if m.MEASURE_GPU_SM_CLOCK_HZ in samples
        and not _reasons(samples) & pynvml.nvmlClocksEventReasonGpuIdle
    }
    low = _LOW_CLOCK_RATIO * median(clocks.values() or [0])
    slowed = (gpu for gpu in clocks if clocks[gpu] < low or _reasons(gpus[gpu]) & _FAULTS)
    return min(slowed, key=clocks.__getitem__, default=None)


def rank_samples(gpus: Sequence[Samples], pace: Samples) -> dict[m.Measure.ValueType, float]:
    """Return the memory of the first GPU, the clocks of `pace`, and the mean activity of all."""
    samples = {measure: gpus[0][measure] for measure in _MEMORY if measure in gpus[0]}
    samples |= {measure: pace[measure] for measure in _SPEED if measure in pace}
    for measure in _ACTIVITY:
        if values := [each[measure] for each in gpus if measure in each]:
            samples[measure] = fmean(values)
    return samples
