"""Stage 5: the detectors. `base.py` defines what one must do, and `DETECTORS` lists them."""

from collections.abc import Callable

from stream_processors.engine.detectors.base import Detector
from stream_processors.engine.detectors.divergence.detector import DivergenceDetector
from stream_processors.engine.detectors.hang.detector import HangDetector
from stream_processors.engine.detectors.imbalance import ImbalanceDetector
from stream_processors.engine.detectors.memory.detector import MemoryDetector
from stream_processors.engine.detectors.network import NetworkDetector
from stream_processors.engine.detectors.pipeline_stages import StageDetector
from stream_processors.engine.detectors.slowdown import SlowdownDetector
from stream_processors.engine.detectors.straggler.detector import StragglerDetector
from stream_processors.engine.detectors.straggler.device_detector import DeviceStragglerDetector
from stream_processors.engine.detectors.straggler.late_calls_detector import LateCallsDetector

# They run in this order. Specific detectors come first, so that later ones can leave out what is explained.
DETECTORS: tuple[Callable[[], Detector], ...] = (
    StragglerDetector,
    LateCallsDetector,
    DeviceStragglerDetector,
    StageDetector,
    NetworkDetector,
    ImbalanceDetector,
    SlowdownDetector,
    HangDetector,
    MemoryDetector,
    DivergenceDetector,
)
