"""The type `memory`: the lines that allocate host and GPU memory and do not free it."""

from edge_agent.captures.recorder.types.base import ProbeRecorder
from edge_agent.probe.capture_wire import GPU_MEMORY_FILE, HOST_MEMORY_FILE, MEMORY


class MemoryRecorder(ProbeRecorder):
    """The work is done by the probe's `MemoryStage`."""

    name = MEMORY
    probe_files = HOST_MEMORY_FILE, GPU_MEMORY_FILE
