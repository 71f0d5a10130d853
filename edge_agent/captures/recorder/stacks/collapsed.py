"""The collapsed-stack format of py-spy and flame graph tools: a line a stack, outermost frame first."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from edge_agent.probe.capture_wire import is_probe_file

# The format states no rate, and readers assume py-spy's default.
SAMPLES_PER_S = 100

# The probe's module that does a capture's work. In earlier releases it was not under `capture/`.
_CAPTURING = re.compile(r"/edge_agent/probe/(capture/)?schedule\.py|<_rankwatch_probe\.(capture\.)?schedule>")

# Seconds by stack.
Seconds = dict[str, float]


class StackFrame(NamedTuple):
    file: str
    line: int
    function: str


def parse(contents: bytes, rate_hz: float) -> Seconds:
    """Read what py-spy wrote with `--threads`, without the probe's threads and frames."""
    counts: Counter[str] = Counter()
    for line in contents.decode(errors="replace").split("\n"):
        stack, _, count = line.rpartition(" ")
        thread, *frames = stack.split(";")
        kept = job_frames([frame.partition(" (")[2] for frame in frames])
        if kept and count.isascii() and count.isdigit():
            counts[_joined([thread, *(frames[index] for index in kept)])] += int(count[:15])
    return {stack: count / rate_hz for stack, count in counts.items()}


def format_stack(thread: str, frames: Sequence[StackFrame]) -> str:
    """Return the line for a thread's stack, whose innermost frame is first."""
    places = (f"{name} ({file}:{line})" if line else f"{name} ({file})" for file, line, name in frames[::-1])
    return _joined([thread, *places])


def job_frames(files: Sequence[str]) -> list[int]:
    """Given the files of a stack, outermost first, return which frames are the job's own.

    There are none on a thread of the probe, or while a job's thread does a capture's work.
    """
    is_probes = list(map(is_probe_file, files))
    if not any(is_probes):
        return list(range(len(files)))
    # With `--native`, a thread's outermost frames are the C library's. `<string>` may be the probe's loader.
    python = (own for own, file in zip(is_probes, files, strict=True) if own or ".py" in file)
    if next(python) or any(map(_CAPTURING.search, files)):
        return []
    return [index for index, own in enumerate(is_probes) if not own]


def _joined(parts: Iterable[str]) -> str:
    return ";".join(" ".join(part.replace(";", ",").split()) for part in parts)


def as_bytes(seconds: Mapping[str, float]) -> bytes:
    """Return the file's contents."""
    counts = ((stack, round(each * SAMPLES_PER_S)) for stack, each in sorted(seconds.items()))
    return "".join(f"{stack} {count}\n" for stack, count in counts if count).encode(errors="replace")
