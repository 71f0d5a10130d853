"""Numbers recorded beside a trace: device samples over time, and scalars by step."""

import re
from dataclasses import dataclass
from pathlib import Path

from rankwatch._internal.model.columns import Array

LOSS = "loss"
GRAD_NORM = "grad_norm"
GPU_UTILIZATION = "gpu_utilization_ratio"

_NAME_PATTERNS = {
    LOSS: re.compile(r"(train(ing)?[ _/.-])?(lm[ _])?loss", re.IGNORECASE),
    GRAD_NORM: re.compile(r"(train(ing)?[ _/.-])?grad(ient)?[ _-]?norm", re.IGNORECASE),
}


@dataclass(frozen=True)
class MetricSeries:
    """Values by `time_ns` (Unix time on the clock of the rank's node) or by `step`, never both."""

    name: str
    values: Array
    time_ns: Array | None = None
    step: Array | None = None
    # The device or port that was measured.
    label: str = ""
    # None if the series applies to every rank.
    rank: int | None = None
    # The times are in an unknown local time zone, and were read as if they were UTC.
    zone_unknown: bool = False
    # The file that the series came from. None if it came from a trace.
    path: Path | None = None


def scalar_name(text: str) -> str | None:
    """Return `LOSS` or `GRAD_NORM` for the names under which training loops log them."""
    return next((name for name, pattern in _NAME_PATTERNS.items() if pattern.fullmatch(text.strip())), None)
