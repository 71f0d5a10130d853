"""One file for each detector."""

from collections.abc import Callable

from stream_processors.engine.detector import Detector
from stream_processors.engine.detectors.device_straggler import DeviceStragglerDetector
from stream_processors.engine.detectors.hang import HangDetector
from stream_processors.engine.detectors.late_calls import LateCallsDetector
from stream_processors.engine.detectors.memory import MemoryDetector
from stream_processors.engine.detectors.network import NetworkDetector
from stream_processors.engine.detectors.slowdown import SlowdownDetector
from stream_processors.engine.detectors.stages import StageDetector
from stream_processors.engine.detectors.straggler import StragglerDetector
from stream_processors.engine.detectors.uneven import UnevenDetector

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
