"""Samples Python stacks with py-spy, or through the probe if py-spy may not read the process."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from edge_agent.captures.recorder.in_process.connection import ProbeConnection, ProbeError, connect_to_probe
from edge_agent.captures.recorder.processes import ProcessInfo, ProcessRef
from edge_agent.captures.recorder.stacks import collapsed
from edge_agent.captures.recorder.stacks.py_spy import Output, PySpyRun
from edge_agent.probe import wire
from edge_agent.probe.capture_wire import Stacks, Thread
from edge_agent.support.clock import NS_PER_S
from rankwatch.errors import RankwatchError

# Limits the memory that a job can make the agent use. Real jobs need far less between two calls of `take`.
_MAX_KEPT_CHARACTERS = 32 << 20
# The probe answers late while the GIL is held, and then sees a later stack. So limit one sample's weight.
_MAX_PERIODS_A_SAMPLE = 10
# The share of a core that a sampler may use, possibly at the job's cost. With deep stacks and hundreds of
# threads, py-spy would use a whole core.
_MAX_CPU_RATIO = 0.1
# The kernel counts CPU time in ticks, so a shorter run is judged as if it had lasted this long.
_MIN_JUDGED_S = 0.5
# There are no samples while the next run starts, so runs should be longer than this.
_MIN_RUN_S = 1.0
# The time that the probe needs to report one frame. It holds the GIL meanwhile.
_PROBE_FRAME_S = 2e-6


def request_stacks(connection: ProbeConnection) -> list[Thread]:
    message = connection.request(wire.MessageKind.STACKS, {})
    if message.kind != wire.MessageKind.STACKS:
        raise ProbeError("The probe did not answer with stacks.")
    return message.body(Stacks)["threads"]


def frames_of(thread: Thread) -> tuple[collapsed.StackFrame, ...]:
    return tuple(map(collapsed.StackFrame._make, thread["frames"]))


def label_of(thread: Thread) -> str:
    """Return the label that py-spy would give a thread that the probe reported."""
    return f"thread ({thread.get('tid') or thread['id']}): {thread['name']}"


@dataclass
class ProbeSampler:
    """Asks a probe for stacks, on its own thread, until `stop`. It owns the connection.

    `on_answer` gets each answer, with the start and the end of the time that the answer stands for.
    """

    connection: ProbeConnection
    rate_hz: int
    on_answer: Callable[[list[Thread], int, int], None]
    problem: str = ""

    def __post_init__(self) -> None:
        self._stopping = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def stop(self) -> None:
        """Stop without waiting."""
        self._stopping.set()

    def _run(self) -> None:
        answered_ns, wait_s = time.time_ns(), 1 / self.rate_hz
        try:
            while not self._stopping.wait(wait_s):
                threads = request_stacks(self.connection)
                answered_ns, before_ns = time.time_ns(), answered_ns
                earliest_ns = answered_ns - round(_MAX_PERIODS_A_SAMPLE * wait_s * NS_PER_S)
                self.on_answer(threads, max(before_ns, earliest_ns), answered_ns)
                frames = sum(len(thread["frames"]) for thread in threads)
                wait_s = max(1 / self.rate_hz, frames * _PROBE_FRAME_S / _MAX_CPU_RATIO)
        except RankwatchError as error:
            self.problem = str(error)
        finally:
            self.connection.close()


@dataclass
class PySpySampler:
    """Runs py-spy, again whenever a run has used up its memory, and at a lower rate if it uses too much CPU.

    `on_output` gets each run's output and rate. `problem` says why sampling has failed.
    """

    process: ProcessInfo
    rate_hz: int
    flags: Sequence[str]
    on_output: Callable[[Output, int], None]

    def __post_init__(self) -> None:
        self.was_slowed = False
        self.problem = ""
        self._current: PySpyRun | None = None
        self.begin()

    @property
    def is_on(self) -> bool:
        return self._current is not None

    @property
    def has_ended(self) -> bool:
        """Whether the current run has ended by itself."""
        return self._current is not None and self._current.has_ended

    def keep_going(self) -> None:
        """If the run has ended, pass on its output and start the next run."""
        if (run := self._current) is None:
            return
        load = run.cpu_s / max(run.sampled_s, _MIN_JUDGED_S) / _MAX_CPU_RATIO
        if is_costly := load > 1 and self.rate_hz > 1:
            run.stop()
        if not run.has_ended:
            return
        self.finish()
        if is_costly or (run.is_full and run.sampled_s < _MIN_RUN_S):
            self.rate_hz, self.was_slowed = max(int(self.rate_hz / max(load, 1) / 2), 1), True
        if (is_costly or run.is_full) and not self.problem and self.process.is_alive:
            self.begin()

    def stop(self) -> None:
        """Ask the run to end, without waiting."""
        if self._current:
            self._current.stop()

    def finish(self) -> None:
        """End the run, and pass on its output."""
        run, self._current = self._current, None
        try:
            if run:
                self.on_output(run.result(), run.rate_hz)
        except RankwatchError as error:
            self.problem = str(error)

    def begin(self) -> None:
        """Start a run. No other run may be under way."""
        try:
            self._current = PySpyRun(self.process.pid, self.rate_hz, *self.flags)
        except RankwatchError as error:
            self.problem = str(error)


@dataclass
class StackSource:
    """One process's stacks: from py-spy, or from the probe if py-spy is not allowed or has failed.

    It never attaches a probe. `problem` says why both have failed.
    """

    process: ProcessInfo
    start_py_spy: Callable[[], PySpySampler]
    start_probe_sampler: Callable[[ProbeConnection], ProbeSampler]
    remedy: str = ""
    probe_sampler: ProbeSampler | None = None
    problem: str = ""

    def __post_init__(self) -> None:
        self.py_spy = self.start_py_spy() if self.process.may_trace else None

    def fall_back(self) -> None:
        """Switch to the probe if py-spy gives nothing. This is tried once, and may block for some seconds."""
        if self.probe_sampler or self.problem or (self.py_spy and not self.py_spy.problem):
            return
        try:
            connection = connect_to_probe(self.process, may_attach=False, remedy=self.remedy)
            self.probe_sampler = self.start_probe_sampler(connection)
        except RankwatchError as error:
            self.problem = self.py_spy.problem if self.py_spy else str(error)

    def stop(self) -> None:
        """Stop without waiting."""
        if self.py_spy:
            self.py_spy.stop()
        if self.probe_sampler:
            self.probe_sampler.stop()


class StackSampler:
    """Samples at a low rate until closed. It never attaches, and never pauses the process."""

    def __init__(self, ref: ProcessRef, rate_hz: int = 5) -> None:
        process = ProcessInfo(ref)
        self._seconds: collapsed.Seconds = {}
        self._characters = 0
        self._lock = threading.Lock()
        if not process.is_python:
            raise RankwatchError(f"PID {ref.pid} is not a Python process, so it has no stacks to sample.")
        flags = "--format", "raw", "--nonblocking", "--idle"
        self._source = StackSource(
            process,
            lambda: PySpySampler(process, rate_hz, flags, self._on_output),
            lambda connection: ProbeSampler(connection, rate_hz, self._on_probe_answer),
        )
        if self._source.py_spy and self._source.py_spy.problem:
            raise RankwatchError(self._source.py_spy.problem)
        self._source.fall_back()
        if self._source.problem:
            raise RankwatchError(self._source.problem)

    def take(self) -> collapsed.Seconds:
        """Return the seconds of each collapsed stack since the last call."""
        source = self._source
        if (sampler := source.py_spy) and not sampler.problem:
            if not sampler.is_on:
                raise RankwatchError(f"PID {sampler.process.pid} has ended.")
            # py-spy writes its samples only when it ends, so end this run and start another.
            had_ended = sampler.has_ended
            sampler.finish()
            gave_up = had_ended and sampler.problem
            if not sampler.problem and sampler.process.is_alive:
                sampler.begin()
            # Sampling by the probe holds the job's GIL, so it is only for a process that py-spy cannot read.
            if sampler.problem and not gave_up:
                raise RankwatchError(sampler.problem)
        source.fall_back()
        with self._lock:
            seconds, self._seconds, self._characters = self._seconds, {}, 0
        problem = source.probe_sampler.problem if source.probe_sampler else source.problem
        if problem and not seconds:
            raise RankwatchError(problem)
        return seconds

    def close(self) -> None:
        self._source.stop()

    def _on_output(self, output: Output, rate_hz: int) -> None:
        self._seconds = collapsed.parse(output.contents, rate_hz)

    def _on_probe_answer(self, threads: list[Thread], start_ns: int, end_ns: int) -> None:
        for thread in threads:
            frames = frames_of(thread)[::-1]
            if kept := collapsed.job_frames([frame.file for frame in frames]):
                stack = collapsed.format_stack(label_of(thread), [frames[index] for index in reversed(kept)])
                with self._lock:
                    self._characters += 0 if stack in self._seconds else len(stack)
                    if stack in self._seconds or self._characters < _MAX_KEPT_CHARACTERS:
                        self._seconds[stack] = self._seconds.get(stack, 0) + (end_ns - start_ns) / NS_PER_S
