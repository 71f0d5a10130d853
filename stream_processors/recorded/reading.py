"""Telling what each file is, and joining all of them into one recording."""

from collections.abc import Iterable
from dataclasses import fields, replace
from pathlib import Path

import numpy as np

from rankwatch._files import InputFile, list_files, read_bytes, read_start
from rankwatch._internal.formatting import listing
from rankwatch._internal.io.tables import (
    MAX_ROWS,
    MAX_TABLE_BYTES,
    START_BYTES,
    Header,
    Table,
    header_candidates,
)
from rankwatch._pickles import is_pickle, load_pickle
from rankwatch.errors import FormatError, RankwatchError
from stream_processors.engine.recording import OperationTable, Recording
from stream_processors.recorded import memory, nvidia_smi, operations
from stream_processors.recorded.dumps import MAX_DUMP_BYTES, Dump, may_be_dump, read_dump
from stream_processors.recorded.flight_recorder import join_dumps

_OPERATIONS, _MEMORY, _NVIDIA_SMI = "an operations table", "a memory table", "an nvidia-smi log"
_REQUIRED = {_OPERATIONS: operations.REQUIRED, _MEMORY: memory.REQUIRED, _NVIDIA_SMI: nvidia_smi.REQUIRED}
_OURS = "a Flight Recorder dump, or a CSV table whose header has " + ", or ".join(
    " + ".join(required) for required in _REQUIRED.values()
)


class _ForeignFileError(FormatError):
    """The file looks like nothing that can be replayed."""


def read_recording(paths: Iterable[Path]) -> tuple[Recording, list[str]]:
    """Read files and folders as the recording of one job, and return it with warnings for the user.

    A file that was named must be readable. In a folder, so must a file that begins as one of our tables;
    any other that cannot be used gives a warning.
    """
    paths = [Path(path) for path in paths]
    reader = _Reader()
    for file in list_files(paths):
        reader.add(file)
    recording = reader.finish(_job_name(paths))
    if recording.operations is None and recording.memory is None and not recording.members:
        cause = next(iter(reader.warnings), f"expected {_OURS}")
        raise RankwatchError(f"nothing to replay in {', '.join(map(str, paths[:3]))}: {cause}")
    if reader.foreign:
        shown = listing(reader.foreign)
        reader.warnings.append(f"Skipped files that are neither dumps nor known tables: {shown}.")
    return recording, reader.warnings


def _job_name(paths: list[Path]) -> str:
    first = paths[0].absolute() if paths else Path()
    return memory.stem(first if len(paths) == 1 or first.is_dir() else first.parent) or "recording"


class _Reader:
    def __init__(self) -> None:
        self.warnings: list[str] = []
        self.foreign: list[str] = []
        self._nodes: dict[int, str] = {}
        self._operations = operations.OperationsReader(self._nodes, self.warnings)
        self._memory = memory.MemoryReader(self._nodes, self.warnings)
        self._dumps: list[Dump] = []
        self._rows = 0

    def add(self, file: InputFile) -> None:
        path = file.path
        try:
            # A pipe can be read only once.
            piped = b"" if path.is_file() else read_bytes(path, MAX_TABLE_BYTES)
            start = piped[:START_BYTES] or read_start(path, START_BYTES)
            if may_be_dump(start):
                self._dumps.append(read_dump(path, piped or read_bytes(path, MAX_DUMP_BYTES)))
                self._count(path, len(self._dumps[-1].entries))
                return
            if file.named and is_pickle(start):
                # For its error, should it be damaged or hold code.
                load_pickle(piped or read_bytes(path, MAX_DUMP_BYTES), str(path))
            kind, header = _find_header(path, start)
        except RankwatchError as error:
            if file.named or self._rows > MAX_ROWS:
                raise
            if isinstance(error, _ForeignFileError):
                self.foreign.append(path.name)
            else:
                self.warnings.append(f"Skipped {error}.")
            return
        table = Table(path, piped or read_bytes(path, MAX_TABLE_BYTES), header, self.warnings)
        if kind == _NVIDIA_SMI:
            rows = self._memory.add_series(nvidia_smi.read_log(table))
        else:
            rows = (self._operations if kind == _OPERATIONS else self._memory).add(table)
        if not rows:
            table.warn("the table has no rows.")
        self._count(path, rows)

    def _count(self, path: Path, rows: int) -> None:
        self._rows += rows
        if self._rows > MAX_ROWS:
            raise FormatError(f"with {path} the files pass the limit of {MAX_ROWS:,} rows: replay fewer")

    def finish(self, name: str) -> Recording:
        recording = join_dumps(name, self._dumps, self.warnings) if self._dumps else Recording(name)
        joined = _join(self._operations.finish(), recording.operations)
        readings = self._memory.finish(with_operations=joined is not None)
        return replace(recording, operations=joined, memory=readings, nodes=self._nodes)


def _find_header(path: Path, start: bytes) -> tuple[str, Header]:
    nearest = ""
    for header in header_candidates(start):
        names = set(map(nvidia_smi.field_of, header.names))
        for kind, required in _REQUIRED.items():
            absent = [name for name in required if name not in names]
            if not absent:
                return kind, header
            if len(absent) == 1 and not nearest:
                nearest = f"{path}, line {header.line}: as {kind} it lacks the column `{absent[0]}`"
    if not start.strip():
        raise FormatError(f"{path}: the file is empty")
    raise (
        FormatError(nearest)
        if nearest
        else _ForeignFileError(f"{path} is in no known format: expected {_OURS}")
    )


def _join(first: OperationTable | None, second: OperationTable | None) -> OperationTable | None:
    if first is None or second is None:
        return first or second
    groups = {name: code for code, name in enumerate(dict.fromkeys(first.groups + second.groups))}
    second = replace(second, group=np.array([groups[name] for name in second.groups])[second.group])
    columns = {
        column.name: np.concatenate([getattr(first, column.name), getattr(second, column.name)])
        for column in fields(OperationTable)
        if column.name != "groups"
    }
    return OperationTable(groups=tuple(groups), **columns)
