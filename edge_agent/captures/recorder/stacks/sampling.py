"""Sampling Python's stacks: with py-spy, or where that may not read the process, by asking its probe."""

import threading
import time
from collections.abc import Callable, Sequence

from edge_agent.captures.recorder.in_process.connection import ProbeConnection, ProbeError, connect_to_probe
from edge_agent.captures.recorder.plan import ANSWER_S
from edge_agent.captures.recorder.processes import ProcessInfo, ProcessRef
from edge_agent.captures.recorder.stacks import collapsed
from edge_agent.captures.recorder.stacks.py_spy import Output, PySpyRun
from edge_agent.probe import wire
from edge_agent.probe.capture_wire import Stacks, Thread
from edge_agent.support.clock import NS_PER_S
from rankwatch.errors import RankwatchError

# Far more than a real program shows between two takes. It bounds what a job can make the agent keep.
_MAX_KEPT_CHARACTERS = 32 << 20
# The probe answers late only while the GIL is held, and the stack that it then sees is of the time after.
_MAX_PERIODS_A_SAMPLE = 10
# The share of a core that a sampler may take, which it may have to take from the job. Deep stacks and
# hundreds of threads would have py-spy use all of one.
_MAX_CPU_RATIO = 0.1
# The kernel counts CPU time in ticks, so a shorter run is judged as if it had lasted this long.
_MIN_JUDGED_S = 0.5
# There are no samples while the next run starts, so runs should be longer than this.
_MIN_RUN_S = 1.0
# What the probe takes to report one frame, while it holds the GIL.
_PROBE_FRAME_S = 2e-6


def request_stacks(connection: ProbeConnection) -> list[Thread]:
    """Return each thread's stack, as the probe sees it."""
    connection.send(wire.MessageKind.STACKS, {})
    message = connection.receive(ANSWER_S)
    if message is None or message.kind != wire.MessageKind.STACKS:
        raise ProbeError(f"The probe did not answer in {ANSWER_S:g} s: a thread holds the GIL and keeps it.")
    return message.body(Stacks)["threads"]


def label_of(thread: Thread) -> str:
    """Name a thread that the probe gave as py-spy would."""
    return f"thread ({thread.get('tid') or thread['id']}): {thread['name']}"


class ProbeSampler:
    """Asks a probe for stacks, on a thread of its own, until `stop`. It owns the line.

    `take` is given each answer, with the start and the end of the time that it stands for.
    """

    def __init__(
        self, connection: ProbeConnection, rate_hz: int, take: Callable[[list[Thread], int, int], None]
    ) -> None:
        self.problem = ""
        self._connection = connection
        self._period_s = 1 / rate_hz
        self._take = take
        self._stopping = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def stop(self) -> None:
        """Have it end, without waiting."""
        self._stopping.set()

    def _run(self) -> None:
        answered_ns, wait_s = time.time_ns(), self._period_s
        try:
            while not self._stopping.wait(wait_s):
                threads = request_stacks(self._connection)
                answered_ns, before_ns = time.time_ns(), answered_ns
                earliest_ns = answered_ns - round(_MAX_PERIODS_A_SAMPLE * wait_s * NS_PER_S)
                self._take(threads, max(before_ns, earliest_ns), answered_ns)
                frames = sum(len(thread["frames"]) for thread in threads)
                wait_s = max(self._period_s, frames * _PROBE_FRAME_S / _MAX_CPU_RATIO)
        except RankwatchError as error:
            self.problem = str(error)
        finally:
            self._connection.close()


class PySpySampler:
    """py-spy, run again whenever a run has used its memory, and at a lower rate if it takes too much CPU.

    `take` is given what each run wrote, and its rate. Why there is no more is in `problem`.
    """

    def __init__(
        self, process: ProcessInfo, rate_hz: int, flags: Sequence[str], take: Callable[[Output, int], None]
    ) -> None:
        self.rate_hz = rate_hz
        self.was_slowed = False
        self.problem = ""
        self.process = process
        self._flags = flags
        self._take = take
        self._spy: PySpyRun | None = None
        self.begin()

    @property
    def is_on(self) -> bool:
        """Whether a run is under way."""
        return self._spy is not None

    def keep_going(self) -> None:
        """Take a run that has ended, and begin the next."""
        if (spy := self._spy) is None:
            return
        load = spy.cpu_s / max(spy.sampled_s, _MIN_JUDGED_S) / _MAX_CPU_RATIO
        if is_costly := load > 1 and self.rate_hz > 1:
            spy.stop()
        if not spy.has_ended:
            return
        self.finish()
        if is_costly or (spy.is_full and spy.sampled_s < _MIN_RUN_S):
            self.rate_hz, self.was_slowed = max(int(self.rate_hz / max(load, 1) / 2), 1), True
        if (is_costly or spy.is_full) and not self.problem and self.process.is_alive:
            self.begin()

    def stop(self) -> None:
        """Have the run end, without waiting."""
        if self._spy:
            self._spy.stop()

    def finish(self) -> None:
        """End the run, and take what it wrote."""
        spy, self._spy = self._spy, None
        try:
            if spy:
                self._take(spy.result(), spy.rate_hz)
        except RankwatchError as error:
            self.problem = str(error)

    def begin(self) -> None:
        """Start a run. None may be under way."""
        try:
            self._spy = PySpyRun(self.process.pid, self.rate_hz, *self._flags)
        except RankwatchError as error:
            self.problem = str(error)


class StackSource:
    """One process's stacks: from py-spy or, where that may not read it or has failed, from its probe.

    It never attaches a probe. `problem` says why neither gives any more.
    """

    def __init__(
        self,
        process: ProcessInfo,
        spy: Callable[[], PySpySampler],
        ask: Callable[[ProbeConnection], ProbeSampler],
        remedy: str = "",
    ) -> None:
        self.runs = spy() if process.may_trace else None
        self.probe_sampler: ProbeSampler | None = None
        self.problem = ""
        self._process = process
        self._ask = ask
        self._remedy = remedy

    def fall_back(self) -> None:
        """Turn to the probe if py-spy gives nothing. That is tried once, and may block for some seconds."""
        if self.probe_sampler or self.problem or (self.runs and not self.runs.problem):
            return
        try:
            self.probe_sampler = self._ask(
                connect_to_probe(self._process, may_attach=False, remedy=self._remedy)
            )
        except RankwatchError as error:
            self.problem = self.runs.problem if self.runs else str(error)

    def stop(self) -> None:
        """Have the sampling end, without waiting."""
        for each in (self.runs, self.probe_sampler):
            if each:
                each.stop()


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
            lambda: PySpySampler(process, rate_hz, flags, self._take_run),
            lambda connection: ProbeSampler(connection, rate_hz, self._add),
        )
        self._source.fall_back()
        if self._source.problem:
            raise RankwatchError(self._source.problem)

    def take(self) -> collapsed.Seconds:
        """Return the seconds of each collapsed stack since the last call."""
        source = self._source
        if (runs := source.runs) and not runs.problem:
            if not runs.is_on:
                raise RankwatchError(f"PID {runs.process.pid} has ended.")
            # py-spy writes only as it ends, so the next run takes over.
            runs.finish()
            if not runs.problem and runs.process.is_alive:
                runs.begin()
        source.fall_back()
        with self._lock:
            seconds, self._seconds, self._characters = self._seconds, {}, 0
        if (
            problem := source.probe_sampler.problem if source.probe_sampler else source.problem
        ) and not seconds:
            raise RankwatchError(problem)
        return seconds

    def close(self) -> None:
        """Stop sampling."""
        self._source.stop()

    def _take_run(self, output: Output, rate_hz: int) -> None:
        self._seconds = collapsed.parse(output.contents, rate_hz)

    def _add(self, threads: list[Thread], start_ns: int, end_ns: int) -> None:
        for thread in threads:
            frames = list(map(collapsed.StackFrame._make, reversed(thread["frames"])))
            if kept := collapsed.job_frames([frame.file for frame in frames]):
                stack = collapsed.format_stack(label_of(thread), [frames[index] for index in reversed(kept)])
                with self._lock:
                    self._characters += 0 if stack in self._seconds else len(stack)
                    if stack in self._seconds or self._characters < _MAX_KEPT_CHARACTERS:
                        self._seconds[stack] = self._seconds.get(stack, 0) + (end_ns - start_ns) / NS_PER_S
