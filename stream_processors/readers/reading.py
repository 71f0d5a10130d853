"""Finds the format of each file, and joins all files into one recording."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from rankwatch._internal.formats.readers import ForeignFileError, best_reader, list_formats, missing_columns
from rankwatch._internal.formats.tables import MAX_ROWS, MAX_TABLE_BYTES, START_BYTES
from rankwatch._internal.formatting import listing
from rankwatch._internal.io.files import InputFile, list_files, read_bytes, read_start
from rankwatch._internal.io.pickles import is_pickle, load_pickle
from rankwatch.errors import FormatError, RankwatchError
from stream_processors.engine.offline.recording import Recording
from stream_processors.readers import flight_recorder, memory, nvidia_smi, operations
from stream_processors.readers.dumps import MAX_DUMP_BYTES
from stream_processors.readers.source import Part, Parts, ReplaySource

READERS = (flight_recorder.READER, operations.READER, memory.READER, nvidia_smi.READER)
# Each of these builds on the one before it. Any other part is added after them.
_FIRST_PARTS: list[type[Part]] = [flight_recorder.DumpsPart, operations.OperationsPart, memory.MemoryPart]


def read_recording(paths: Iterable[Path]) -> tuple[Recording, list[str]]:
    """Read files and folders as the recording of one job, and return it with warnings for the user.

    A file that was named must be readable. In a folder, so must a file that begins as one of our tables;
    any other that cannot be used gives a warning.
    """
    paths = [Path(path) for path in paths]
    parts, rows = Parts(), 0
    foreign: list[str] = []
    for file in list_files(paths):
        rows += _read_file(file, parts, foreign)
        if rows > MAX_ROWS:
            raise FormatError(f"with {file.path} the files pass the limit of {MAX_ROWS:,} rows: replay fewer")
    recording = empty = Recording(_job_name(paths))
    for kind in dict.fromkeys([*_FIRST_PARTS, *parts.by_type]):
        recording = parts.of(kind).add_to(recording)
    if recording == empty:
        cause = next(iter(parts.warnings), f"expected {list_formats(READERS)}")
        raise RankwatchError(f"nothing to replay in {', '.join(map(str, paths[:3]))}: {cause}")
    if foreign:
        parts.warnings.append(f"Skipped files that are neither dumps nor known tables: {listing(foreign)}.")
    return replace(recording, nodes=parts.nodes), parts.warnings


def _job_name(paths: list[Path]) -> str:
    first = paths[0].absolute() if paths else Path()
    return memory.stem(first if len(paths) == 1 or first.is_dir() else first.parent) or "recording"


def _read_file(file: InputFile, parts: Parts, foreign: list[str]) -> int:
    """Return the number of rows read, which is 0 for a file that is skipped."""
    path, reader = file.path, None
    try:
        piped = b"" if path.is_file() else read_bytes(path, MAX_TABLE_BYTES)
        start = piped[:START_BYTES] or read_start(path, START_BYTES)
        source = ReplaySource(path, start, parts.warnings, parts, piped)
        if reader := best_reader(READERS, source):
            rows = reader.read(source)
            if reader.columns and not rows:
                parts.warnings.append(f"{path}: the table has no rows.")
            return rows
        if file.named and is_pickle(start):
            # Load it only to get a precise error if it is damaged or holds code.
            load_pickle(source.read(MAX_DUMP_BYTES), str(path))
        raise _why_unknown(source)
    except RankwatchError as error:
        if file.named or (reader and reader.columns):
            raise
        if isinstance(error, ForeignFileError):
            foreign.append(path.name)
        else:
            parts.warnings.append(f"Skipped {error}.")
        return 0


def _why_unknown(source: ReplaySource) -> FormatError:
    for header in source.headers:
        for reader in READERS:
            if len(absent := missing_columns(header, reader.columns)) == 1:
                where = f"{source.path}, line {header.line}"
                return FormatError(f"{where}: as {reader.name} it lacks the column `{absent.pop()}`")
    if not source.start.strip():
        return FormatError(f"{source.path}: the file is empty")
    return ForeignFileError(f"{source.path} is in no known format: expected {list_formats(READERS)}")
