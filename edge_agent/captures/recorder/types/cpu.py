"""The type `cpu`: Python's stacks over time, in a rank and its workers, and which of them held the GIL."""

import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from edge_agent.captures.recorder.capture_run import CaptureRun
from edge_agent.captures.recorder.counters import Counters
from edge_agent.captures.recorder.outcomes import TypeOutcome
from edge_agent.captures.recorder.processes import ProcessInfo, ProcessRef
from edge_agent.captures.recorder.stacks import collapsed, py_spy, sampling
from edge_agent.captures.recorder.stacks.sampling import ProbeSampler, PySpySampler, StackSource
from edge_agent.captures.recorder.stacks.threads import ThreadClocks, tid_of_pthread, workers_of
from edge_agent.captures.recorder.stacks.timeline import Timeline, Track
from edge_agent.captures.recorder.types.base import TypeRecorder
from edge_agent.probe.capture_wire import FAILED, OK, PARTIAL, Thread
from edge_agent.support.clock import NS_PER_S
from rankwatch.errors import RankwatchError

FILE, GIL_FILE, SAMPLES_FILE = "cpu.txt", "cpu.gil.txt", "samples.json"

# Each of these samples pauses the process, or takes its GIL.
_NATIVE_RATE_HZ = 25
_PROBE_RATE_HZ = 50
# A worker spends long enough on a batch to be seen at this rate.
_WORKER_RATE_HZ = 25
_MAX_WORKERS = 16
# Threads' clocks are read this often, unless that would take more than this share of a core.
_POLL_S = 0.02
_POLLING_RATIO = 0.03
_POLLS_PER_SEARCH = 5
_TIMED = "--format", "chrometrace", "--idle"
_TID = re.compile(r"thread \((\d{1,10})\)")

# Parsing py-spy's output takes tens of megabytes, so only one rank does it at a time.
_parsing = threading.Lock()


class CpuRecorder(TypeRecorder):
    """Samples on its own thread from `start` until `stop`. A sampling failure is put in the outcome."""

    name = "cpu"
    needs_python = True
    disturbs = False

    def __init__(self, run: CaptureRun, counters: Counters) -> None:
        super().__init__(run, counters)
        # If false, the samples only add Python stacks to a `gpu_kernel` trace.
        self._is_requested = self.name in run.plan.types
        self._process = process = run.process
        self._timeline = Timeline(process.pid)
        self._gil_seconds: defaultdict[str, float] = defaultdict(float)
        self._clocks = {process.pid: ThreadClocks(process.pid)}
        self._gil: PySpySampler | None = None
        self._workers: dict[int, PySpySampler] = {}
        # These two are known once the sampling has ended.
        self._problem = ""
        self._losses: list[str] = []
        self._notes: dict[str, None] = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._sample, name="capture-stacks", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()

    def save(self) -> TypeOutcome:
        """Write the files. If `cpu` was not requested, write only the samples that go with a trace."""
        files = self.run.files
        if self._thread.ident is not None:
            self._thread.join()
        with _parsing:
            if not (contents := collapsed.as_bytes(self._timeline.seconds())):
                return TypeOutcome(self.name, FAILED, self._problem or "It ended before the first sample.")
            if self._is_requested:
                files.write(FILE, contents)
            files.write(SAMPLES_FILE, self._timeline.contents(self._clocks))
        if self._gil and not self._gil.problem:
            with suppress(RankwatchError):
                files.write(GIL_FILE, collapsed.as_bytes(self._gil_seconds))
        losses = self._losses
        if self._timeline.is_full:
            losses.insert(0, "It has more different stacks than are kept, so the samples end early.")
        # A worker exits at the end of its epoch, and its sampler then fails. That is no loss.
        if failed := [each for each in self._workers.values() if each.problem and each.process.is_alive]:
            losses.append(f"{len(failed)} of its workers could not be sampled: {failed[0].problem}")
        names = tuple(name for name in (FILE, GIL_FILE, SAMPLES_FILE) if name in files.names)
        return TypeOutcome(self.name, PARTIAL if losses else OK, " ".join([*self._notes, *losses]), names)

    def _sample(self) -> None:
        process, polls, wait_s = self._process, 0, 0.0
        # `--native` pauses and resumes the process, which would leave a stopped process running.
        is_native = self.run.plan.native and process.state != "stopped"
        source = StackSource(
            process,
            lambda: self._start_py_spy(process, is_native),
            lambda connection: ProbeSampler(connection, _PROBE_RATE_HZ, self._on_probe_answer),
            self.run.plan.remedy,
        )
        try:
            if source.py_spy and self._is_requested:
                flags = "--format", "raw", "--gil", "--nonblocking"
                self._gil = PySpySampler(process, collapsed.SAMPLES_PER_S, flags, self._on_gil_output)
            while not self._stopping.wait(wait_s) and not self._timeline.is_full:
                began_s = time.thread_time()
                # If py-spy fails, fall back: first to no native frames, and then to the probe.
                if is_native and source.py_spy and source.py_spy.problem:
                    self._notes[f"There are no native frames: {source.py_spy.problem}"] = None
                    source.py_spy, is_native = self._start_py_spy(process), False
                source.fall_back()
                if polls % _POLLS_PER_SEARCH == 0 and not source.probe_sampler:
                    self._follow_workers()
                for pid in (process.pid, *(pid for pid, sampler in self._workers.items() if sampler.is_on)):
                    self._clocks[pid].read()
                polls, wait_s = polls + 1, max(_POLL_S, (time.thread_time() - began_s) / _POLLING_RATIO)
                for sampler in self._all_samplers(source):
                    sampler.keep_going()
        finally:
            source.stop()
            for sampler in self._all_samplers(source):
                sampler.stop()
            self._clocks[process.pid].read()
            for sampler in self._all_samplers(source):
                sampler.finish()
            self._note_ending(source)

    def _all_samplers(self, source: StackSource) -> list[PySpySampler]:
        return [sampler for sampler in (source.py_spy, self._gil, *self._workers.values()) if sampler]

    def _note_ending(self, source: StackSource) -> None:
        self._problem = source.problem or (source.py_spy.problem if source.py_spy else "")
        if source.probe_sampler:
            note = "Sampled from inside the process, as py-spy may not read it: no GIL share or workers."
            self._notes[note] = None
        if source.py_spy and source.py_spy.was_slowed:
            note = f"Its stacks are costly to read: they were sampled at {source.py_spy.rate_hz} Hz."
            self._notes[note] = None
        if self._problem and not source.probe_sampler:
            self._losses.append(f"The samples end early: {self._problem}")

    def _start_py_spy(self, process: ProcessInfo, is_native: bool = False) -> PySpySampler:
        python_rate_hz = collapsed.SAMPLES_PER_S if process is self._process else _WORKER_RATE_HZ
        rate_hz = _NATIVE_RATE_HZ if is_native else python_rate_hz
        flags = *_TIMED, "--native" if is_native else "--nonblocking"
        return PySpySampler(process, rate_hz, flags, partial(self._on_output, process))

    def _follow_workers(self) -> None:
        for pid in workers_of(self._process.pid) if self._process.has_torch else ():
            if pid in self._workers:
                continue
            if (
                sum(sampler.is_on for sampler in self._workers.values()) >= _MAX_WORKERS
                or not py_spy.has_room()
            ):
                self._notes["It has more workers than can be sampled at once: `--dump` shows them."] = None
                return
            with suppress(RankwatchError):
                worker = ProcessInfo(ProcessRef(pid))
                self._clocks[pid] = ThreadClocks(pid)
                self._workers[pid] = self._start_py_spy(worker)

    def _on_output(self, process: ProcessInfo, output: py_spy.Output, rate_hz: int) -> None:
        self._clocks[process.pid].read()
        with _parsing:
            self._timeline.add_chrome_trace(output, self._track_finder(process, NS_PER_S // rate_hz))

    def _track_finder(self, process: ProcessInfo, period_ns: int) -> Callable[[str, int], tuple[Track, int]]:
        clocks, own_pid = self._clocks[process.pid], process.target.own_pid

        def find(label: str, pthread: int) -> tuple[Track, int]:
            named = _TID.match(label)
            tid = int(named[1]) if named else tid_of_pthread(process, pthread)
            # A forked worker keeps the id and the name that its thread had in the parent.
            is_main = tid == own_pid or label.endswith(": MainThread")
            track = self._timeline.track(process.pid, label, own_pid if is_main else tid, is_main, period_ns)
            # A thread that started and ended between two clock readings counts for one period.
            is_unseen = clocks.by_tid and track.tid not in clocks.by_tid and (named or not track.tid)
            return track, 0 if is_unseen else clocks.ended_ns.get(track.tid, time.time_ns())

        return find

    def _on_gil_output(self, output: py_spy.Output, rate_hz: int) -> None:
        for stack, seconds in collapsed.parse(output.contents, rate_hz).items():
            self._gil_seconds[stack] += seconds

    def _on_probe_answer(self, threads: list[Thread], start_ns: int, end_ns: int) -> None:
        with _parsing:
            for thread in () if self._stopping.is_set() else threads:
                about = (
                    sampling.label_of(thread),
                    thread.get("tid", 0),
                    thread["is_main"],
                    NS_PER_S // _PROBE_RATE_HZ,
                )
                track = self._timeline.track(self._process.pid, *about)
                self._timeline.add(track, start_ns, end_ns, sampling.frames_of(thread))
