"""Stack dumps: where each thread is at one moment. They work on a hung or stopped process."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from edge_agent.captures.recorder.files import CaptureFiles
from edge_agent.captures.recorder.in_process.connection import connect_to_probe, printable
from edge_agent.captures.recorder.processes import ProcessInfo, ProcessRef, refusal
from edge_agent.captures.recorder.stacks import py_spy
from edge_agent.captures.recorder.stacks.collapsed import StackFrame
from edge_agent.captures.recorder.stacks.sampling import frames_of, request_stacks
from edge_agent.captures.recorder.stacks.threads import running_threads, tid_of_pthread, workers_of
from edge_agent.probe.capture_wire import is_probe_file
from rankwatch.errors import RankwatchError

FILE = "stacks.json"

# Without a pause, py-spy may read a stack that is changing.
_TRIES = 3
_MAX_BYTES = 16 << 20
_MAX_WORKERS = 64
_WORKERS_AT_ONCE = 4


@dataclass(frozen=True)
class Thread:
    """Frames are innermost first. Only py-spy can tell whether a thread holds the GIL."""

    name: str
    is_main: bool
    holds_gil: bool
    frames: tuple[StackFrame, ...]
    id: int = 0
    # Whether it is on a CPU or ready for one, where that is known.
    is_running: bool | None = None


@dataclass(frozen=True)
class Dump:
    """`state` is `running`, `sleeping`, `stopped` or `disk_wait`. The main thread comes first."""

    process: ProcessRef
    state: str
    threads: tuple[Thread, ...]
    workers: tuple["Dump", ...] = ()

    def contents(self) -> bytes:
        """Return the dump in the format of `py-spy dump --json`."""
        threads = [
            {
                "pid": dump.process.pid,
                "role": "rank" if dump is self else "worker",
                "active": thread.is_running,
                "thread_id": thread.id,
                "thread_name": thread.name,
                "owns_gil": thread.holds_gil,
                "is_main": thread.is_main,
                "process_state": dump.state,
                "frames": [{"name": f.function, "filename": f.file, "line": f.line} for f in thread.frames],
            }
            for dump in (self, *self.workers)
            for thread in dump.threads
        ]
        return json.dumps(threads, indent=1).encode()


class _PySpyFrame(msgspec.Struct):
    name: str
    filename: str
    line: int


class _PySpyThread(msgspec.Struct):
    thread_id: int
    owns_gil: bool
    frames: list[_PySpyFrame]
    thread_name: str | None = None
    os_thread_id: int | None = None


def dump_stacks(ref: ProcessRef, folder: Path | None = None, *, remedy: str = "") -> Dump:
    """Return the stacks. If `folder` is given, also write them to the process's subfolder."""
    process = ProcessInfo(ref)
    if not process.is_python:
        raise RankwatchError(f"PID {ref.pid} is not a Python process, so it has no stacks to show.")
    state = process.state
    can_ask = state != "stopped" and process.target.has_probe()
    try:
        if not process.may_trace:
            raise refusal(ref.pid, remedy)
        threads = _from_outside(process)
    except RankwatchError:
        if not can_ask:
            raise
        threads = _from_inside(process, remedy)
    workers = workers_of(ref.pid)[:_MAX_WORKERS] if process.has_torch and process.may_trace else []
    with ThreadPoolExecutor(_WORKERS_AT_ONCE) as pool:
        dump = Dump(ref, state, _job_threads(threads), tuple(filter(None, pool.map(_of_worker, workers))))
    if folder is not None:
        CaptureFiles(folder / ref.folder, _MAX_BYTES).write(FILE, dump.contents())
    return dump


def _of_worker(pid: int) -> Dump | None:
    # Workers end with each epoch.
    with suppress(RankwatchError):
        process = ProcessInfo(ProcessRef(pid))
        return Dump(ProcessRef(pid), process.state, _job_threads(_from_outside(process)))
    return None


def _job_threads(threads: list[Thread]) -> tuple[Thread, ...]:
    return tuple(sorted(filter(None, map(_without_probe, threads)), key=lambda thread: not thread.is_main))


def _from_outside(process: ProcessInfo, tries: int = _TRIES) -> list[Thread]:
    try:
        dumped = msgspec.json.decode(py_spy.dump(process.pid), type=list[_PySpyThread])
    except (RankwatchError, msgspec.DecodeError) as error:
        if tries > 1 and process.is_alive:
            return _from_outside(process, tries - 1)
        raise RankwatchError(str(error)) from error
    # Python 3.11 and later record a thread's id as the process itself sees it.
    own_pid, running = process.target.own_pid, running_threads(process.pid)
    threads = []
    for thread in dumped:
        tid = thread.os_thread_id or tid_of_pthread(process, thread.thread_id)
        is_main = tid in (process.pid, own_pid) or thread.thread_name == "MainThread" or len(dumped) == 1
        frames = tuple(StackFrame(frame.filename, frame.line, frame.name) for frame in thread.frames)
        is_running = running.get(own_pid if is_main else tid)
        name = thread.thread_name or ""
        threads.append(Thread(name, is_main, thread.owns_gil, frames, thread.thread_id, is_running))
    return threads


def _from_inside(process: ProcessInfo, remedy: str) -> list[Thread]:
    with closing(connect_to_probe(process, may_attach=False, remedy=remedy)) as connection:
        threads = request_stacks(connection)
    return [Thread(t["name"], t["is_main"], False, frames_of(t), t["id"]) for t in threads]


def _without_probe(thread: Thread) -> Thread | None:
    if not thread.is_main and (not thread.frames or is_probe_file(thread.frames[-1].file)):
        return None
    frames = tuple(
        StackFrame(printable(frame.file), frame.line, printable(frame.function))
        for frame in thread.frames
        if not is_probe_file(frame.file)
    )
    return replace(thread, name=printable(thread.name), frames=frames)
