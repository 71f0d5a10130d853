"""Reads all input files. A file's content decides its reader, and a bad file does not stop the others."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from profile_analysis.model.counters import Traffic
from profile_analysis.model.memory import Pool
from profile_analysis.model.samples import Samples
from profile_analysis.model.series import MetricSeries
from profile_analysis.model.stack_spans import StackSpans
from profile_analysis.model.trace import Trace
from profile_analysis.readers import (
    allocator_snapshot,
    capture,
    capture_samples,
    heap_history,
    kineto,
    otlp,
    py_spy,
    series_files,
)
from profile_analysis.readers.event_stream import BytesCallback
from profile_analysis.readers.otlp import Pause, RequestFile, Requests
from profile_analysis.readers.source import ProfileSource
from profile_analysis.support.rank_from_path import is_in_process_folder
from rankwatch._internal.formats.readers import ForeignFileError, Reader, best_reader, list_formats
from rankwatch._internal.formatting import counted
from rankwatch._internal.io.files import InputFile, list_files, read_start
from rankwatch.errors import FormatError, RankwatchError

# Called on the reading thread with the current file, the bytes read so far, and the bytes of all files.
ProgressCallback = Callable[[Path, int, int], None]

# Enough to get past the device properties of 16 GPUs, or one very deep stack.
_SNIFF_BYTES = 64 << 10
_MAX_LISTED_FILES = 5
_UNLISTED_PAUSE_NS = 60 * 10**9

READERS: tuple[Reader[ProfileSource, Iterable[object]], ...] = (
    kineto.READER,
    py_spy.READER,
    otlp.READER,
    series_files.SERIES_READER,
    series_files.STEP_TABLE_READER,
    series_files.NVIDIA_SMI_READER,
    heap_history.READER,
    capture_samples.SAMPLES_READER,
    capture_samples.PAUSES_READER,
    capture.MANIFEST_READER,
    capture.OPERATIONS_READER,
    allocator_snapshot.READER,
)

_Item = TypeVar("_Item")


class Inputs:
    """Everything that the readers returned."""

    def __init__(self, found: list[object], warnings: list[str], refusals: list[str]) -> None:
        self._found = found
        self.warnings = warnings
        # The error of each file that could not be read.
        self.refusals = refusals
        self.samples = _without_copies(py_spy.pair_with_gil(self.of(Samples)))
        # Among a capture's ranks, the pool that grew most comes first.
        self.pools = sorted(
            self.of(Pool), key=lambda pool: -pool.growth[0].size_bytes if pool.heap and pool.growth else 0
        )
        # Keyed by the folder of the process.
        self._spans: dict[Path, list[StackSpans]] = {}
        for spans in self.of(StackSpans):
            self._spans.setdefault(spans.path.absolute().parent, []).append(spans)

    def of(self, kind: type[_Item]) -> list[_Item]:
        """Return the results of one type, in the order of their files."""
        return [item for item in self._found if isinstance(item, kind)]

    def joined_requests(self) -> Requests:
        pauses = [
            pause._replace(pid=next((s.pid for s in self.spans_beside(pause.path) if not s.is_worker), 0))
            for pause in self.of(Pause)
        ]
        # Older captures put Python calls in the trace. Writing it paused the job, and they did not say so.
        for trace in self.of(Trace):
            if len(trace.python) and is_in_process_folder(trace.path):
                end_ns = int(trace.unix_ns(trace.extent.end)[0])
                pauses.append(Pause(trace.path, end_ns, end_ns + _UNLISTED_PAUSE_NS))
        return Requests(self.of(RequestFile), pauses)

    def spans_beside(self, path: Path) -> list[StackSpans]:
        """Return the stacks of the process whose folder the file is in."""
        return self._spans.get(path.absolute().parent, [])


def read_inputs(paths: Iterable[Path], on_progress: ProgressCallback | None = None) -> Inputs:
    """Read files and folders. It is an error only if nothing in them can be analysed."""
    paths = list(paths)
    found: list[object] = []
    warnings: list[str] = []
    refusals: list[str] = []
    files: dict[Path, tuple[InputFile, int]] = {}
    for path in paths:
        try:
            files |= {file.path.resolve(): (file, file.path.stat().st_size) for file in list_files([path])}
        except RankwatchError as error:
            refusals.append(str(error))
    total, done = sum(length for _, length in files.values()), 0
    foreign = []
    for file, length in files.values():
        progress = partial(_report, on_progress, file.path, done, total)
        progress(0)
        try:
            found += _read_file(file.path, warnings, progress)
        except RankwatchError as error:
            if isinstance(error, ForeignFileError) and not file.named:
                foreign.append(file.path.name)
            else:
                refusals.append(str(error))
        done += length
    inputs = Inputs(found, warnings, refusals)
    if not inputs.samples and not any(map(_is_enough_alone, found)):
        nothing = f"no profiler trace, memory snapshot or py-spy recording in {', '.join(map(str, paths))}"
        raise FormatError("; ".join(refusals[:_MAX_LISTED_FILES]) or nothing)
    if foreign:
        listed = ", ".join(foreign[:_MAX_LISTED_FILES]) + ", …" * (len(foreign) > _MAX_LISTED_FILES)
        warnings.append(f"Passed over {counted(len(foreign), 'file')} of no known kind: {listed}.")
    return inputs


def _is_enough_alone(item: object) -> bool:
    """Return whether the item can be analysed by itself, and does not only add to a profile."""
    if isinstance(item, MetricSeries):
        return bool(item.path and is_in_process_folder(item.path))
    # The caller checks `Inputs.samples` instead, because that list leaves out empty recordings.
    return not isinstance(item, Samples | StackSpans | Pause | Traffic)


def _without_copies(recordings: list[Samples]) -> list[Samples]:
    """A capture stores its samples twice. Keep the JSON form, with the GIL times of the collapsed form."""
    full = (each.path for each in recordings if each.path.name == capture_samples.FILE)
    copies = {path.with_name(capture_samples.COLLAPSED_COPY): path for path in full}
    held = {copies[each.path]: each.gil_seconds for each in recordings if each.path in copies}
    return [
        replace(each, gil_seconds=held[each.path]) if each.path in held else each
        for each in recordings
        if each.path not in copies
    ]


def _report(on_progress: ProgressCallback | None, path: Path, before: int, total: int, position: int) -> None:
    if on_progress:
        on_progress(path, before + position, total)


def _read_file(path: Path, warnings: list[str], progress: BytesCallback) -> list[object]:
    if not path.is_file():
        raise FormatError(f"{path} is not a regular file: save its content to one first")
    source = ProfileSource(path, read_start(path, _SNIFF_BYTES), warnings, progress)
    if reader := best_reader(READERS, source):
        return list(reader.read(source))
    if not source.head.strip() and len(source.start) < _SNIFF_BYTES:
        kind = FormatError if {".json", ".gz", ".pickle", ".pkl"} & set(path.suffixes) else ForeignFileError
        raise kind(f"{path} is empty: the job may have ended before it wrote the profile")
    raise ForeignFileError(f"{path} is not {list_formats(READERS)}")
