"""Reads the process to attach to, through /proc."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from edge_agent.attach.symbols import addresses
from edge_agent.discovery import procfs
from edge_agent.discovery.job_files import open_job_file, open_regular
from edge_agent.probe.wire import THREAD_NAME
from rankwatch.errors import RankwatchError

_LIBPYTHON = re.compile(r"libpython3")
_LIBC = re.compile(r"libc[.-]|ld-musl")
# `PyInterpreterState_Get` came with 3.9, the oldest release that the probe runs on; `Py_Version` with 3.11.
_PYTHON_SYMBOLS = ("Py_AddPendingCall", "PyRun_SimpleString", "PyInterpreterState_Get", "Py_Version")
# A process can map any number of files, of any size, under these names. A real Python has three small files.
_MAX_FILES = 16
_MAX_CODE_BYTES = 16 << 20


class NotPermittedError(RankwatchError):
    """This user may not trace the process, and root could."""


class Mapping(NamedTuple):
    """A line of /proc/PID/maps."""

    start: int
    end: int
    is_code: bool
    offset: int
    path: str


class Interpreter(NamedTuple):
    """The version of a process's Python, and the addresses of the functions that `inject` calls."""

    version: tuple[int, int]
    add_pending_call: int
    run_string: int
    mmap: int


class Target:
    """A process. The methods raise `RankwatchError` if the process has ended or access is denied."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._folder = Path(f"/proc/{pid}")
        status = self._status()
        if int(status["Tgid"]) != pid:
            raise RankwatchError(f"{pid} is a thread: give its process, {status['Tgid']}.")
        self.uid = int(status["Uid"].split()[1])
        self.own_pid = int(status.get("NSpid", str(pid)).split()[-1])

    def check_alive(self) -> None:
        if self._status()["State"][0] in "ZX":
            raise RankwatchError(f"PID {self.pid} has ended.")

    def check_running(self) -> None:
        """Raise if the process has ended, is stopped, or has another tracer."""
        self.check_alive()
        status = self._status()
        if tracer := int(status["TracerPid"]):
            raise RankwatchError(f"PID {self.pid} is being traced by PID {tracer}: end that, and try again.")
        if status["State"][0] == "T":
            raise RankwatchError(f"PID {self.pid} is stopped: run `kill -CONT {self.pid}`, and try again.")

    def has_shadow_stack(self) -> bool:
        """Return whether an x86-64 shadow stack checks the main thread's return addresses."""
        return "shstk" in self._status().get("x86_Thread_features", "")

    def has_probe(self) -> bool:
        tasks = f"{self._folder}/task"
        return any(procfs.read_text(f"{tasks}/{t}/comm").strip() == THREAD_NAME for t in procfs.names(tasks))

    def namespace(self, kind: str) -> int:
        """Return the inode number of one of the process's namespaces."""
        with self.translate_errors():
            return (self._folder / "ns" / kind).stat().st_ino

    def shares_namespace(self, kind: str) -> bool:
        return self.namespace(kind) == Path("/proc/self/ns", kind).stat().st_ino

    def has_folder(self, folder: Path) -> bool:
        """Return whether a folder exists in the process's own view of the file system."""
        return os.path.isdir(f"{self._folder}/root{folder}")  # noqa: PTH112

    def program(self) -> Path:
        with self.translate_errors():
            return (self._folder / "exe").readlink()

    def mappings(self) -> list[Mapping]:
        """Return the memory mappings that have a name."""
        with self.translate_errors():
            lines = os.fsdecode((self._folder / "maps").read_bytes()).split("\n")
        found = []
        for line in lines:
            if len(fields := line.split(None, 5)) == 6:
                span, permissions, offset, _, _, path = fields
                start, end = (int(address, 16) for address in span.split("-"))
                found.append(Mapping(start, end, "x" in permissions, int(offset, 16), path))
        return found

    def find_code(self, patterns: Sequence[bytes]) -> int | None:
        """Return the address of any of these instruction sequences in the vDSO or the C library."""
        runnable = [each for each in self.mappings() if each.is_code]
        wanted = [each for each in runnable if each.path == "[vdso]" or _LIBC.match(Path(each.path).name)]
        for mapping in wanted[:_MAX_FILES]:
            code = self.read(mapping.start, min(mapping.end - mapping.start, _MAX_CODE_BYTES))
            for pattern in patterns:
                if (offset := code.find(pattern)) >= 0:
                    return mapping.start + offset
        return None

    def read(self, address: int, length: int) -> bytes:
        with self.translate_errors(), (self._folder / "mem").open("rb", buffering=0) as memory:
            return os.pread(memory.fileno(), length, address)

    def write(self, address: int, data: bytes) -> None:
        with self.translate_errors(), (self._folder / "mem").open("r+b", buffering=0) as memory:
            if os.pwrite(memory.fileno(), data, address) != len(data):
                raise RankwatchError(f"Cannot write to the memory of PID {self.pid}: try again.")

    def interpreter(self) -> Interpreter:
        """Find the process's Python, which is either in the executable or in a shared library."""
        program = str(self.program())
        symbols: dict[str, int] = {}
        wanted: list[tuple[Mapping, Sequence[str]]] = []
        for mapping in self.mappings():
            name = Path(mapping.path).name
            if mapping.offset == 0 and (mapping.path == program or _LIBPYTHON.match(name)):
                wanted.append((mapping, _PYTHON_SYMBOLS))
            elif mapping.offset == 0 and _LIBC.match(name):
                wanted.append((mapping, ["mmap"]))
        for mapping, names in wanted[:_MAX_FILES]:
            symbols = self._symbols(mapping, names, mapping.path == program) | symbols
        if {*_PYTHON_SYMBOLS, "mmap"} - symbols.keys() - {"Py_Version"}:
            raise RankwatchError(
                f"PID {self.pid} runs {program}, in which no CPython 3.9 or later was found. "
                "Give the PID of a rank, not of its shell or container."
            )
        version = (3, 9)
        if "Py_Version" in symbols:
            _, _, minor, major = self.read(symbols["Py_Version"], 4).ljust(4, b"\0")
            version = (major, minor)
        return Interpreter(
            version, symbols["Py_AddPendingCall"], symbols["PyRun_SimpleString"], symbols["mmap"]
        )

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Turn an `OSError` from reading or tracing the process into a `RankwatchError`."""
        try:
            yield
        except (FileNotFoundError, ProcessLookupError) as error:
            raise RankwatchError(f"There is no running process with PID {self.pid}.") from error
        except PermissionError as error:
            raise NotPermittedError(f"This user may not trace PID {self.pid}.") from error
        except OSError as error:
            raise RankwatchError(f"Cannot access PID {self.pid}: {error.strerror}.") from error

    def _status(self) -> dict[str, str]:
        with self.translate_errors():
            text = (self._folder / "status").read_text(errors="replace")
        return {key: value.strip() for key, _, value in (line.partition(":") for line in text.split("\n"))}

    def _symbols(self, mapping: Mapping, names: Sequence[str], is_program: bool) -> dict[str, int]:
        # These links lead to the file that is mapped, even after an upgrade has replaced it.
        link = "exe" if is_program else f"map_files/{mapping.start:x}-{mapping.end:x}"
        with suppress(OSError):
            return addresses(open_regular(f"{self._folder}/{link}"), mapping.start, names)
        # Only root may open `map_files`. The name of a replaced file ends in " (deleted)".
        with suppress(OSError):
            return addresses(open_job_file(f"{self._folder}/root", mapping.path), mapping.start, names)
        return {}
