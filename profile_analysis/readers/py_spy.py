"""Reads every py-spy format: collapsed stacks, speedscope, Chrome trace, SVG, and text or JSON dumps.

No format records whether `--gil` was used, so the word `gil` in the file's name marks such a recording.
"""

import html
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import msgspec

from profile_analysis.model.calls import MAX_DEPTH
from profile_analysis.model.frames import StackFrame
from profile_analysis.model.samples import DEFAULT_PERIOD_S, SampledStack, Samples, is_helper_thread
from profile_analysis.readers.source import ProfileSource
from rankwatch._internal.formats.readers import Match, Reader
from rankwatch._internal.io.text import open_text
from rankwatch.errors import FormatError

_UNIT_S = {"seconds": 1.0, "milliseconds": 1e-3, "microseconds": 1e-6, "nanoseconds": 1e-9}
_GIL_WORD = re.compile(r"(?<![a-z0-9])(?<!no[-_])gil(?![a-z0-9])", re.IGNORECASE)
_COLLAPSED_LINE = re.compile(r"(.*) (\d{1,15})")
_SVG_BOX = re.compile(
    r'<title>([^<]*) \([\d,]+ samples?, [\d.]+%\)</title><rect [^>]*?\by="([\d.]+)"[^>]*?'
    r'fg:x="(\d+)" fg:w="(\d+)"'
)
_DUMP_THREAD = re.compile(r'Thread (\S+)(?: \(([^)]*)\))?(?:: "(.*)")?')

# A stack, outermost first, with its seconds and whether it held the GIL.
_Row = tuple[list[str], float, bool]
_Parser = Callable[[str], Iterable[_Row]]


def _collapsed(text: str) -> Iterator[_Row]:
    for number, line in enumerate(text.splitlines(), 1):
        if (line := line.strip()) and not line.startswith("#"):
            # For samples with no Python frame, the line has only a count.
            if not (found := _COLLAPSED_LINE.fullmatch(line if " " in line else f" {line}")):
                raise ValueError(f"line {number} is not a stack followed by a count")
            frames = [frame for part in found[1].split(";") if (frame := part.strip())]
            yield frames, int(found[2]) * DEFAULT_PERIOD_S, False


class _SpeedscopeFrame(msgspec.Struct):
    name: str
    file: str | None = None
    line: int | None = None


class _SpeedscopeThread(msgspec.Struct):
    samples: list[list[int]]
    weights: list[float]
    name: str = ""
    unit: str = "seconds"


class _Speedscope(msgspec.Struct):
    profiles: list[_SpeedscopeThread]
    shared: dict[str, list[_SpeedscopeFrame]]


def _speedscope(text: str) -> Iterator[_Row]:
    document = msgspec.json.decode(text, type=_Speedscope)
    frames = [str(StackFrame(f.file or "", f.line or 0, f.name)) for f in document.shared["frames"]]
    for thread in document.profiles:
        process = re.match(r"Process (\d+)", thread.name)
        prefix = [f"process {process[1]}"] if process else []
        label = thread.name.split("Thread ", 1)[-1].removesuffix(' ""')
        prefix.append(f"thread ({label})")
        for stack, weight in zip(thread.samples, thread.weights, strict=True):
            seconds = weight * _UNIT_S.get(thread.unit, DEFAULT_PERIOD_S)
            yield prefix + [frames[index] for index in stack], seconds, False


class _Location(msgspec.Struct):
    filename: str = ""
    line: int | None = None


class _Edge(msgspec.Struct):
    ph: str
    name: str
    ts: float
    pid: int
    tid: int
    args: _Location


def _chrome_trace(text: str) -> Iterator[_Row]:
    stacks: defaultdict[tuple[int, int], list[str]] = defaultdict(list)
    changed: dict[tuple[int, int], float] = {}
    for edge in msgspec.json.decode(text, type=list[_Edge]):
        key = edge.pid, edge.tid
        if (stack := stacks[key]) and edge.ts > changed[key]:
            seconds = (edge.ts - changed[key]) / 1e6
            yield [f"process {edge.pid}", f"thread ({edge.tid})", *stack], seconds, False
        changed[key] = edge.ts
        if edge.ph == "B":
            stack.append(str(StackFrame(edge.args.filename, edge.args.line or 0, edge.name)))
        elif stack:
            stack.pop()


def _svg(text: str) -> Iterator[_Row]:
    if not text.rstrip().endswith("</svg>"):
        raise ValueError("it does not end with </svg>")
    boxes = [(int(x), int(w), float(y), html.unescape(name)) for name, y, x, w in _SVG_BOX.findall(text)]
    root_y = next((y for _, _, y, name in boxes if name == "all"), 0.0)
    # For each box on the current path: its name, its end, and its samples outside its children.
    names: list[str] = []
    ends: list[int] = []
    own: list[int] = []
    boxes.sort(key=lambda box: (box[0], abs(box[2] - root_y)))
    for x, width, _, name in [*boxes, (2**63, 0, 0, "")]:
        while ends and ends[-1] <= x:
            yield names[1:], own.pop() * DEFAULT_PERIOD_S, False
            del names[-1], ends[-1]
        if own:
            own[-1] -= width
        names.append(name)
        ends.append(x + width)
        own.append(width)


class _DumpFrame(_Location):
    name: str = ""


class _DumpProcess(msgspec.Struct):
    pid: int
    parent: "_DumpProcess | None" = None


class _DumpThread(msgspec.Struct):
    pid: int
    thread_id: int
    owns_gil: bool
    frames: list[_DumpFrame]
    thread_name: str | None = None
    process_info: _DumpProcess | None = None


def _json_dump(text: str) -> Iterator[_Row]:
    for thread in msgspec.json.decode(text, type=list[_DumpThread]):
        frames = [str(StackFrame(f.filename, f.line or 0, f.name)) for f in reversed(thread.frames)]
        names = [f"process {thread.pid}", f"thread ({thread.thread_name or thread.thread_id})"]
        if thread.process_info and (parent := thread.process_info.parent):
            names.insert(0, f"process {parent.pid}")
        yield names + frames, DEFAULT_PERIOD_S, thread.owns_gil


def _text_dump(text: str) -> Iterator[_Row]:
    rows: list[_Row] = []
    processes: list[str] = []
    for line in text.splitlines():
        if found := re.match(r"(Parent )?Process (\d+)", line):
            processes = [f"process {found[2]}", *(processes[-1:] if found[1] else ())]
        elif found := _DUMP_THREAD.match(line):
            names = [*processes, f"thread ({found[3] or found[1]})"]
            rows.append((names, DEFAULT_PERIOD_S, "gil" in (found[2] or "")))
        elif rows and re.match(r"(    |\t)\S", line):
            # Deeper indentation holds the values of `--locals`.
            rows[-1][0].insert(len(processes) + 1, line.strip())
    yield from rows


_FORMATS: tuple[tuple[re.Pattern[str], _Parser], ...] = (
    (re.compile(r'\A\s*\{.*(speedscope\.app|"type"\s*:\s*"sampled")', re.DOTALL), _speedscope),
    (re.compile(r'\A\s*\[.*"cat"\s*:\s*"py-spy"', re.DOTALL), _chrome_trace),
    (re.compile(r'\A\s*\[.*"owns_gil"', re.DOTALL), _json_dump),
    (re.compile(r"\A\s*<.*jonhoo/inferno", re.DOTALL), _svg),
    (re.compile(r"\A\s*Process \d+: .*^Python v", re.DOTALL | re.MULTILINE), _text_dump),
    (re.compile(r"\Athread \([^\n]*;[^\n]* \d+$", re.MULTILINE), _collapsed),
    # Within the first lines, a frame with its file, then another frame or the count.
    (
        re.compile(r"\A(?!\s*[{\[])(.*+\n){0,9}?.*? \([^()\n.]*+\.[^()\n]*+\)(;\S| \d+\s*$)", re.MULTILINE),
        _collapsed,
    ),
)


def _find_parser(source: ProfileSource) -> _Parser | None:
    """Return the parser for a file, if py-spy wrote it."""
    # A program that never held the GIL leaves its recording empty.
    if not source.head and _GIL_WORD.search(source.path.name):
        return _collapsed
    return next((parser for pattern, parser in _FORMATS if pattern.search(source.head)), None)


def _read(source: ProfileSource) -> list[Samples]:
    parser = _find_parser(source)
    return [_parse_samples(source.text(), parser, source.path)] if parser else []


READER = Reader("a py-spy recording", lambda source: Match.PROGRAM.when(_find_parser(source)), _read)


def _parse_samples(text: str, parser: _Parser, path: Path) -> Samples:
    seconds: defaultdict[SampledStack, float] = defaultdict(float)
    held: defaultdict[SampledStack, float] = defaultdict(float)
    parents: dict[str, str] = {}
    try:
        for frames, weight, has_gil in parser(text):
            if 0 < weight < math.inf:
                stack, parent = _sampled(frames)
                if parent:
                    parents[stack.process] = parent
                seconds[stack] += weight
                if has_gil:
                    held[stack] += weight
    except (ValueError, LookupError, RecursionError, msgspec.DecodeError) as error:
        message = f"{path} is a damaged or cut-off py-spy recording ({error}): record it again"
        raise FormatError(message) from error
    gil_only = bool(_GIL_WORD.search(path.name))
    if not seconds and not gil_only:
        raise FormatError(f"{path} holds no samples: record for longer, or with py-spy's --idle")
    if parser in (_json_dump, _text_dump):
        return Samples(path, seconds, held, instant=True, parents=parents)
    return Samples(path, seconds, seconds if gil_only else None, gil_only)


def read_json_dump(path: Path) -> Samples:
    return _parse_samples(open_text(path.read_bytes()).read(), _json_dump, path)


def _sampled(frames: list[str]) -> tuple[SampledStack, str]:
    """Return the stack, and the parent of its process if that is named."""
    parent = process = thread = ""
    first = 0
    for frame in frames:
        if found := re.match(r"process \d+", frame):
            parent, process = process, found[0]
        elif frame.startswith("thread ("):
            thread = thread or frame
        else:
            break
        first += 1
    stack = tuple(frames[first : first + MAX_DEPTH]) or ("(no Python frame)",)
    # Without `--threads`, only the stack shows whether this is the main thread.
    thread = thread or ("other threads" if is_helper_thread(stack) else "")
    return SampledStack(process, thread, stack), parent


def pair_with_gil(recordings: list[Samples]) -> list[Samples]:
    """Merge each GIL-only recording into the full one with the same name: `cpu.gil.txt` into `cpu.txt`."""

    def key(samples: Samples) -> tuple[Path, str]:
        return samples.path.parent, re.sub(r"[\W_]", "", _GIL_WORD.sub("", samples.path.name))

    held = {key(samples): samples for samples in recordings if samples.gil_only}
    full = {key(samples) for samples in recordings if samples.gil_seconds is None}
    return [
        replace(samples, gil_seconds=held[key(samples)].seconds)
        if samples.gil_seconds is None and key(samples) in held
        else samples
        for samples in recordings
        if samples.seconds and not (samples.gil_only and key(samples) in full)
    ]
