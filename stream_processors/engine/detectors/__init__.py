"""One file for each detector."""

from collections.abc import Callable

from stream_processors.engine.detectors.base import Detector
from stream_processors.engine.detectors.hang.detector import HangDetector
from stream_processors.engine.detectors.imbalance import UnevenDetector
from stream_processors.engine.detectors.memory.detector import MemoryDetector
from stream_processors.engine.detectors.network import NetworkDetector
from stream_processors.engine.detectors.pipeline_stages import StageDetector
from stream_processors.engine.detectors.slowdown import SlowdownDetector
from stream_processors.engine.detectors.straggler.detector import StragglerDetector
from stream_processors.engine.detectors.straggler.device_times import DeviceStragglerDetector
from stream_processors.engine.detectors.straggler.late_calls import LateCallsDetector

# The more specific verdict comes first, so that a later detector leaves out what it explains.
DETECTORS: tuple[Callable[[], Detector], ...] = (
    StragglerDetector,
    LateCallsDetector,
    DeviceStragglerDetector,
    StageDetector,
    NetworkDetector,
    UnevenDetector,
    SlowdownDetector,
    HangDetector,
    MemoryDetector,
)
