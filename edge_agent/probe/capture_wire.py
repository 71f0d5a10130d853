"""The messages of a capture, which pass over a connection to the probe's own socket.

The caller sends `RECORD`, learns the job's pace from `STATUS`, and sends `BEGIN`. It then gets more `STATUS`,
each file as `DATA`, and with the type `network` each `REPORT`. Closing the connection ends the capture.
A second `RECORD` is answered with `BUSY`.
`STACKS` stands alone: it is answered at once, with one `Thread` for each thread. Times are Unix times.
"""

from __future__ import annotations

from typing import TypedDict

# The types that the probe does something for. For any other, it only marks the window.
GPU_KERNEL, MEMORY, NETWORK = "gpu_kernel", "memory", "network"
OK, PARTIAL, SKIPPED, FAILED = "ok", "partial", "skipped", "failed"
PREPARING, WAITING, RECORDING, SAVING, DONE = PHASES = ("preparing", "waiting", "recording", "saving", "done")

TRACE_FILE, STEPS_FILE, CALLS_FILE = "trace.json.gz", "steps.json", "python_calls.json"
HOST_MEMORY_FILE, GPU_MEMORY_FILE = "memory.host.json", "memory.gpu.pickle"
SAMPLES_FORMAT = "rankwatch.samples"
CHUNK_BYTES = 128 * 1024


class UnavailableError(Exception):
    """A type, or a part of one, cannot be recorded in this process now. The text says why."""


class _TraceOptions(TypedDict, total=False):
    # 0 for the default. Like all keys that may be missing, an older release does not send these.
    max_events: int
    python_calls: bool


class Record(_TraceOptions):
    """Get ready for these types, and give up after so long whatever happens."""

    types: list[str]
    limit_ns: int


class Begin(TypedDict):
    """Record so many steps, for at most `span_ns` unless that is 0. With no steps, record for `span_ns`."""

    steps: int
    span_ns: int
    start_ns: int
    # With a group, start at the first end of a step at which its collectives have reached the number.
    group: str
    number: int


class LatestStep(TypedDict):
    """The latest step."""

    end_ns: int
    step_ns: int
    # For each group: its number at the step's end, by how much the step raised it, and the group's size.
    groups: dict[str, tuple[int, int, int]]


class Window(TypedDict):
    """A stretch of recording. `end_ns` is 0 until it is over."""

    types: list[str]
    start_ns: int
    end_ns: int
    steps: int
    # The number of the group in `Begin` at the start, or -1.
    number: int


class _Costs(TypedDict, total=False):
    # When the capture held the job up: start, end and reason.
    pauses: list[tuple[int, int, str]]


class Status(_Costs):
    """Where the capture stands."""

    phase: str
    done_ratio: float
    has_torch: bool
    backward_passes: int
    # It holds one `LatestStep` once a whole step has been seen.
    pace: list[LatestStep]
    windows: list[Window]
    # A state and its reason, for each type of which there is something to say.
    remarks: dict[str, tuple[str, str]]
    # Why the capture was cut short.
    cut: str
    note: str


class Data(TypedDict):
    """The bytes after this belong to that file. The last part has `whole` set."""

    file: str
    whole: bool


class _KernelThread(TypedDict, total=False):
    # The kernel's id for it.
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
    """Tell whether a frame is the probe's own, loaded from files or from the text that attaching brings."""
    return "/edge_agent/probe/" in file or file.startswith("<_rankwatch_probe")
