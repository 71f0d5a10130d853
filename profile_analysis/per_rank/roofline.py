"""The roofline model: decides from shapes and the data sheet whether compute or memory limits an operator."""

import math
import re
from typing import NamedTuple

from profile_analysis.model.trace import OperatorInputs, element_bytes


class Peaks(NamedTuple):
    """Dense TFLOP/s by type, and TB/s. A GPU without TF32 has its FP32 rate there."""

    fp32: float
    tf32: float
    half: float
    bandwidth: float


# The first match is used. A family has the figures of its SXM model, and its other models are close.
_PEAKS = {
    "V100": Peaks(15.7, 15.7, 125, 0.9),
    "T4": Peaks(8.1, 8.1, 65, 0.32),
    "A100": Peaks(19.5, 156, 312, 2.04),
    "H100 PCIe": Peaks(51, 378, 756, 2.0),
    "H100": Peaks(67, 495, 989, 3.35),
    "H200": Peaks(67, 495, 989, 4.8),
    "MI300X": Peaks(163, 654, 1307, 5.3),
}
# Kernels that run float tensors on tensor cores. By default, matrix products do not use them.
TF32_KERNEL = r"tf32|tensorop|s1688|nvjet|^Cijk_\w+?_S_MX_"
_RATED_TYPES = ("float", "c10::Half", "c10::BFloat16")
# For unlisted GPUs: the range of the ridge point, the FLOP per byte above which compute is the limit.
_LOWEST_RIDGE, _HIGHEST_RIDGE = 10, 600
# For each operator, which arguments are its two factors.
_PRODUCTS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2), "_addmm_activation": (1, 2)}
_CONVOLUTIONS = {"cudnn_convolution": (0, 1), "miopen_convolution": (0, 1), "convolution_backward": (1, 2)}


class Workload(NamedTuple):
    """One call's arithmetic and memory traffic. If the shapes allow a range, each end is a `Workload`."""

    flop: float
    size_bytes: float
    # The field of `Peaks` that limits it.
    precision: str

    def flop_rate(self, peaks: Peaks) -> float:
        return float(getattr(peaks, self.precision))


def peaks_of(gpu_name: str) -> Peaks | None:
    return next((peaks for model, peaks in _PEAKS.items() if re.search(rf"\b{model}(?!\d)", gpu_name)), None)


def workloads(operator: str, inputs: OperatorInputs, tf32: bool) -> list[Workload]:
    """Return the possible workloads of a matrix product or a convolution. Other operators have none."""
    name = operator.removeprefix("aten::")
    factors = _PRODUCTS.get(name) or _CONVOLUTIONS.get(name)
    if not factors or min(len(inputs.shapes), len(inputs.types)) <= factors[1]:
        return []
    left, right = inputs.shapes[factors[0]], inputs.shapes[factors[1]]
    element = inputs.types[factors[0]]
    if len(left) < 2 or len(left) != len(right) or 0 in left + right or element not in _RATED_TYPES:
        return []
    width, read = element_bytes(element), math.prod(left) + math.prod(right)
    precision = "half" if width == 2 else "tf32" if tf32 else "fp32"
    if name in _PRODUCTS:
        written = math.prod(left[:-1]) * right[-1]
        return [Workload(2 * written * left[-1], (read + written) * width, precision)]
    # The stride is not among the shapes. It is nearly always 1 or 2, or the filter's size for patches.
    strides = {1, 2, right[-1]} if right[-1] > 7 else {1, 2}
    outputs = [left[0] * right[0] * math.prod(left[2:]) / stride ** len(left[2:]) for stride in strides]
    return [Workload(2 * out * math.prod(right[1:]), (read + out) * width, precision) for out in outputs]


def bound(possible: list[Workload], peaks: Peaks | None) -> str | None:
    """Return `compute` or `memory` if all possible workloads agree, and otherwise None."""
    verdicts: set[str | None] = set()
    for load in possible:
        ridges = [load.flop_rate(peaks) / peaks.bandwidth] if peaks else [_LOWEST_RIDGE, _HIGHEST_RIDGE]
        verdicts |= {"compute" if load.flop / load.size_bytes >= ridge else "memory" for ridge in ridges}
    return verdicts.pop() if len(verdicts) == 1 else None


def least_us(possible: list[Workload], peaks: Peaks | None) -> float:
    """Return the shortest time that the data sheet allows, or NaN unless the workload is known exactly."""
    if peaks is None or len(possible) != 1:
        return math.nan
    (load,) = possible
    return max(load.flop / load.flop_rate(peaks), load.size_bytes / peaks.bandwidth) / 1e6
