"""Reading whatever users hand in. Each file is told by its content, and one bad file spoils no other."""

import codecs
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from profile_analysis.counters import Traffic
from profile_analysis.memory import Pool
from profile_analysis.owners import is_in_process_folder, rank_in_name
from profile_analysis.readers import capture, capture_samples, ledgers, py_spy, side_files, snapshot
from profile_analysis.readers.event_stream import Progress
from profile_analysis.readers.kineto import read_trace
from profile_analysis.readers.unpacking import read_whole
from profile_analysis.requests import Pause, RequestFile, Requests, read_requests
from profile_analysis.samples import Samples
from profile_analysis.series import Series
from profile_analysis.stack_spans import StackSpans
from profile_analysis.trace import Trace
from rankwatch._files import InputFile, list_files, read_start
from rankwatch._internal.formatting import counted, precise_size
from rankwatch._pickles import MAX_PICKLE_BYTES, is_pickle, load_pickle
from rankwatch.errors import FormatError, RankwatchError

# Called with the file being read, the bytes read of all files, and their total.
Watcher = Callable[[Path, int, int], None]

# Enough to get past the device properties of 16 GPUs, or one very deep stack.
_SNIFF_BYTES = 64 << 10
# Hours of py-spy's samples, or days of nvidia-smi's.
_MAX_TEXT_BYTES = 256 << 20
_MAX_LISTED_FILES = 5
_UNLISTED_PAUSE_NS = 60 * 10**9
# Tracing takes up to half of this itself.
_MIN_UNTRACED_BYTES = 64 << 20
_TRACE_SIGN = re.compile(
    r'\A\s*(\{.*"(traceEvents|schemaVersion|deviceProperties|distributedInfo)"|\[.*"ph")', re.DOTALL
)
# It comes before the other signs, which the job's own text within such a file could show.
_OWN_SIGN = re.compile(r'\s*\{\s*"format"\s*:\s*"rankwatch\.')
_JSON_SIGN = re.compile(r'"(rankwatch\.(series|memory|capture|samples|pauses)|segments)"')
_OTLP_SIGN = re.compile(r'\A\s*\{[^[]{0,200}"resource_?[sS]pans"')
# What `--perfetto` writes first. Read back, it would count every rank twice.
MERGED_KEY = "rankwatchMergedVersion"


class _ForeignError(FormatError):
    """The file is of no kind that is read here. In a folder that is no fault."""


@dataclass
class Inputs:
    traces: list[Trace] = field(default_factory=list)
    pools: list[Pool] = field(default_factory=list)
    samples: list[Samples] = field(default_factory=list)
    # By the folder of their process.
    spans: dict[Path, list[StackSpans]] = field(default_factory=dict)
    pauses: list[Pause] = field(default_factory=list)
    series: list[Series] = field(default_factory=list)
    requests: list[RequestFile] = field(default_factory=list)
    traffic: list[Traffic] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # Why each file that should have been read was not.
    refusals: list[str] = field(default_factory=list)

    def joined_requests(self) -> Requests:
        pauses = [
            pause._replace(pid=next((s.pid for s in self.spans_beside(pause.path) if not s.is_worker), 0))
            for pause in self.pauses
        ]
        # Captures that traced Python's calls into the trace listed no pauses, and made a long one at its end.
        for trace in self.traces:
            if len(trace.python) and is_in_process_folder(trace.path):
                end_ns = int(trace.unix_ns(trace.extent.end)[0])
                pauses.append(Pause(trace.path, end_ns, end_ns + _UNLISTED_PAUSE_NS))
        return Requests(self.requests, pauses)

    def spans_beside(self, path: Path) -> list[StackSpans]:
        """Return the stacks of the process whose folder the file is in."""
        return self.spans.get(path.absolute().parent, [])


def read_inputs(paths: Iterable[Path], watcher: Watcher | None = None) -> Inputs:
    """Read files and folders. It is an error only if nothing in them can be analysed."""
    inputs, paths = Inputs(), list(paths)
    files: dict[Path, tuple[InputFile, int]] = {}
    for path in paths:
        try:
            files |= {file.path.resolve(): (file, file.path.stat().st_size) for file in list_files([path])}
        except RankwatchError as error:
            inputs.refusals.append(str(error))
    total, done = sum(length for _, length in files.values()), 0
    foreign = []
    for file, length in files.values():
        progress = partial(_report, watcher, file.path, done, total)
        progress(0)
        try:
            _read_file(file.path, inputs, progress)
        except RankwatchError as error:
            if isinstance(error, _ForeignError) and not file.named:
                foreign.append(file.path.name)
            else:
                inputs.refusals.append(str(error))
        done += length
    inputs.samples = _without_copies(py_spy.pair_with_gil(inputs.samples))
    # Of a capture's ranks, the one that grows most comes first.
    inputs.pools.sort(key=lambda pool: -sum(one.size_bytes for one in pool.growth[:1]) if pool.ledger else 0)
    captured = [one for one in inputs.series if one.path and is_in_process_folder(one.path)]
    if not (inputs.traces or inputs.pools or inputs.samples or inputs.requests or captured):
        nothing = f"no profiler trace, memory snapshot or py-spy recording in {', '.join(map(str, paths))}"
        raise FormatError("; ".join(inputs.refusals[:_MAX_LISTED_FILES]) or nothing)
    if foreign:
        listed = ", ".join(foreign[:_MAX_LISTED_FILES]) + ", …" * (len(foreign) > _MAX_LISTED_FILES)
        inputs.warnings.append(f"Passed over {counted(len(foreign), 'file')} of no known kind: {listed}.")
    return inputs


def _without_copies(recordings: list[Samples]) -> list[Samples]:
    """Keep one of the two forms of a capture's samples, with the GIL's share that was joined to the other."""
    full = (each.path for each in recordings if each.path.name == capture_samples.FILE)
    copies = {path.with_name(capture_samples.COLLAPSED_COPY): path for path in full}
    held = {copies[each.path]: each.gil_seconds for each in recordings if each.path in copies}
    return [
        replace(each, gil_seconds=held[each.path]) if each.path in held else each
        for each in recordings
        if each.path not in copies
    ]


def _report(watcher: Watcher | None, path: Path, before: int, total: int, position: int) -> None:
    if watcher:
        watcher(path, before + position, total)


def _read_file(path: Path, inputs: Inputs, progress: Progress) -> None:
    if not path.is_file():
        raise FormatError(f"{path} is not a regular file: save its content to one first")
    start = read_start(path, _SNIFF_BYTES)
    text = _text(start)
    parser = py_spy.find_parser(text, path)
    if not text.strip() and len(start) < _SNIFF_BYTES and not parser:
        kind = FormatError if {".json", ".gz", ".pickle", ".pkl"} & set(path.suffixes) else _ForeignError
        raise kind(f"{path} is empty: the job may have ended before it wrote the profile")
    if is_pickle(start):
        document = load_pickle(read_whole(path, MAX_PICKLE_BYTES), str(path))
        if not snapshot.is_snapshot(document):
            raise _ForeignError(
                f"{path} is a pickle but no memory snapshot; `rankwatch replay` reads Flight Recorder dumps"
            )
        inputs.pools += ledgers.with_ledgers(snapshot.read_snapshot(document, path), document, path)
    elif f'"{MERGED_KEY}"' in text:
        raise _ForeignError(
            f"{path} is a merged trace, made for Perfetto: analyse the traces that it was made from"
        )
    elif _OWN_SIGN.match(text):
        _read_json(path, _text(read_whole(path, _MAX_TEXT_BYTES)), inputs)
    elif _OTLP_SIGN.search(text):
        inputs.requests.append(read_requests(_text(read_whole(path, _MAX_TEXT_BYTES)), path, inputs.warnings))
    elif parser:
        inputs.samples.append(py_spy.read_samples(_text(read_whole(path, _MAX_TEXT_BYTES)), parser, path))
    elif _TRACE_SIGN.search(text):
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise FormatError(f"{path} is saved as UTF-16: save it as UTF-8")
        inputs.traces.append(read_trace(path, inputs.warnings, progress))
    elif text.lstrip().startswith("{") and _JSON_SIGN.search(text):
        _read_json(path, _text(read_whole(path, _MAX_TEXT_BYTES)), inputs)
    elif capture.is_operations_table(text) and is_in_process_folder(path):
        inputs.traffic += capture.read_traffic(_text(read_whole(path, _MAX_TEXT_BYTES)), path)
    elif header := side_files.find_header(text):
        whole = _text(read_whole(path, _MAX_TEXT_BYTES))
        table = side_files.read_table(whole, header, path, rank_in_name(path))
        inputs.series += [replace(one, path=path) for one in table]
    else:
        raise _ForeignError(
            f"{path} is not a PyTorch profiler trace, memory snapshot, py-spy recording or series"
        )


def _read_json(path: Path, text: str, inputs: Inputs) -> None:
    try:
        # Unlike msgspec, this takes the bare NaN that Python's `json.dump` writes for a loss.
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is cut off or is not valid JSON ({error}): write it again") from error
    if snapshot.is_snapshot(document):
        inputs.pools += snapshot.read_snapshot(document, path)
    elif document.get("format") == side_files.FORMAT:
        rank = rank_in_name(path) if is_in_process_folder(path) else None
        inputs.series += [
            replace(one, path=path, rank=rank if one.rank is None else one.rank)
            for one in side_files.series_from_document(document, path)
        ]
    elif document.get("format") == ledgers.FORMAT:
        inputs.pools.append(pool := ledgers.read_host_pool(document, path))
        inputs.warnings += _untraced_growth(pool)
    elif document.get("format") == capture_samples.FORMAT:
        spans, samples = capture_samples.read_spans(document, path)
        inputs.spans.setdefault(path.absolute().parent, []).extend(spans)
        inputs.samples += [samples] if samples else []
    elif document.get("format") == capture_samples.PAUSES_FORMAT:
        inputs.pauses += capture_samples.read_pauses(document, path)
    elif document.get("format") == capture.MANIFEST_FORMAT:
        inputs.warnings += capture.manifest_warnings(document)
    else:
        raise _ForeignError(f"{path} is JSON, but no trace, memory snapshot or series")


def _untraced_growth(pool: Pool) -> list[str]:
    """Silence on memory that no stack accounts for must not pass for health."""
    grown = int(pool.ledger.reserved_bytes[-1] - pool.ledger.reserved_bytes[0]) if pool.ledger else 0
    traced = sum(holding.size_bytes for holding in pool.growth)
    if grown - traced < max(_MIN_UNTRACED_BYTES, grown / 2):
        return []
    return [
        f"The resident memory of {pool.label} grew by {precise_size(grown)}, and only "
        f"{precise_size(traced)} of that has a stack. The rest is held by native code, such as a kept "
        "autograd graph, or by malloc's cache."
    ]


def _text(data: bytes) -> str:
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return (
        data.decode("utf-16" if utf16 else "utf-8-sig", errors="replace")
        .replace("\r\n", "\n")
        .replace("\r", "\n")
    )
