"""The messages of a capture, which pass over a connection to the probe's own socket.

The caller sends `RECORD`, reads the job's latest step from `STATUS`, and sends `BEGIN`. It then receives more
`STATUS` messages, each file as `DATA`, and, for the type `network`, each `REPORT`. Closing the connection
ends the capture. The probe answers a second `RECORD` with `BUSY`. `STACKS` is not part of a capture: the
probe answers it at once. All times are Unix times.
"""

from __future__ import annotations

from typing import TypedDict

# The capture types that the probe records. For any other type, it only reports the window.
GPU_KERNEL, MEMORY, NETWORK = "gpu_kernel", "memory", "network"
OK, PARTIAL, SKIPPED, FAILED = "ok", "partial", "skipped", "failed"
PREPARING, WAITING, RECORDING, SAVING, DONE = PHASES = ("preparing", "waiting", "recording", "saving", "done")

TRACE_FILE, STEPS_FILE, CALLS_FILE = "trace.json.gz", "steps.json", "python_calls.json"
HOST_MEMORY_FILE, GPU_MEMORY_FILE = "memory.host.json", "memory.gpu.pickle"
SAMPLES_FORMAT = "rankwatch.samples"
CHUNK_BYTES = 128 * 1024


class UnavailableError(Exception):
    """A capture type, or a part of it, cannot be recorded in this process now. The message says why."""


class _TraceOptions(TypedDict, total=False):
    # 0 means the default. Keys in a `total=False` class are missing when an older release is the sender.
    max_events: int
    python_calls: bool


class Record(_TraceOptions):
    """Asks the probe to prepare these capture types. The capture ends after `limit_ns` at the latest."""

    types: list[str]
    limit_ns: int


class Begin(TypedDict):
    """Record `steps` steps, for at most `span_ns` unless that is 0. If `steps` is 0, record for `span_ns`."""

    steps: int
    span_ns: int
    start_ns: int
    # If `group` is set, start at the first step boundary where its sequence number has reached `number`.
    group: str
    number: int


class LatestStep(TypedDict):
    end_ns: int
    step_ns: int
    # For each group: its sequence number at the step's end, its increase in the step, and the group's size.
    groups: dict[str, tuple[int, int, int]]


class Window(TypedDict):
    """A period of recording. `end_ns` is 0 until the period is over."""

    types: list[str]
    start_ns: int
    end_ns: int
    steps: int
    # The sequence number, at the start, of the group that `Begin` names, or -1.
    number: int


class _Costs(TypedDict, total=False):
    # The start, end and reason of each time that the capture paused the job.
    pauses: list[tuple[int, int, str]]


class Status(_Costs):
    phase: str
    done_ratio: float
    has_torch: bool
    backward_passes: int
    # Empty until the probe has seen a whole step. Then it has one entry.
    pace: list[LatestStep]
    windows: list[Window]
    # The state and its reason, for each capture type that has something to report.
    remarks: dict[str, tuple[str, str]]
    # Why the capture was cut short.
    cut: str
    note: str


class Data(TypedDict):
    """The header of one chunk of a file. The chunk's bytes follow it. `whole` is true for the last chunk."""

    file: str
    whole: bool


class _KernelThread(TypedDict, total=False):
    tid: int


class Thread(_KernelThread):
    """A thread's stack: file, line and function, innermost first."""

    id: int
    name: str
    is_main: bool
    frames: list[tuple[str, int, str]]


class Stacks(TypedDict):
    """The answer to `STACKS`."""

    threads: list[Thread]


def is_probe_file(file: str) -> bool:
    """Return whether a frame's file is part of the probe, whether it was loaded from disk or by `attach`."""
    return "/edge_agent/probe/" in file or file.startswith("<_rankwatch_probe")
