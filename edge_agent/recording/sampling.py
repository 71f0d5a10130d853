"""Sampling Python's stacks: with py-spy, or where that may not read the process, by asking its probe."""

import threading
import time
from collections.abc import Callable, Sequence

from edge_agent.clock import NS_PER_S
from edge_agent.probe import wire
from edge_agent.probe.capture_wire import Stacks, Thread
from edge_agent.recording import collapsed
from edge_agent.recording.line import Line, LineError, open_line
from edge_agent.recording.plan import ANSWER_S
from edge_agent.recording.spy import Output, Spy
from edge_agent.recording.subjects import Examined, Subject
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
_ASKED_FRAME_S = 2e-6


def ask_for_stacks(line: Line) -> list[Thread]:
    """Return each thread's stack, as the probe sees it."""
    line.send(wire.Kind.STACKS, {})
    message = line.receive(ANSWER_S)
    if message is None or message.kind != wire.Kind.STACKS:
        raise LineError(f"The probe did not answer in {ANSWER_S:g} s: a thread holds the GIL and keeps it.")
    return message.body(Stacks)["threads"]


def label_of(thread: Thread) -> str:
    """Name a thread that the probe gave as py-spy would."""
    return f"thread ({thread.get('tid') or thread['id']}): {thread['name']}"


class Asker:
    """Asks a probe for stacks, on a thread of its own, until `stop`. It owns the line.

    `take` is given each answer, with the start and the end of the time that it stands for.
    """

    def __init__(self, line: Line, rate_hz: int, take: Callable[[list[Thread], int, int], None]) -> None:
        self.error: RankwatchError | None = None
        self._line = line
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
                threads = ask_for_stacks(self._line)
                answered_ns, before_ns = time.time_ns(), answered_ns
                earliest_ns = answered_ns - round(_MAX_PERIODS_A_SAMPLE * wait_s * NS_PER_S)
                self._take(threads, max(before_ns, earliest_ns), answered_ns)
                frames = sum(len(thread["frames"]) for thread in threads)
                wait_s = max(self._period_s, frames * _ASKED_FRAME_S / _MAX_CPU_RATIO)
        except RankwatchError as error:
            self.error = error
        finally:
            self._line.close()


class SpyRuns:
    """py-spy, run again whenever a run has used its memory, and at a lower rate if it takes too much CPU.

    `take` is given what each run wrote, and its rate. Why there is no more is in `problem`.
    """

    def __init__(
        self, process: Examined, rate_hz: int, flags: Sequence[str], take: Callable[[Output, int], None]
    ) -> None:
        self.rate_hz = rate_hz
        self.was_slowed = False
        self.problem = ""
        self.process = process
        self._flags = flags
        self._take = take
        self._spy: Spy | None = None
        self._begin()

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
            self._begin()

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

    def _begin(self) -> None:
        try:
            self._spy = Spy(self.process.pid, self.rate_hz, *self._flags)
        except RankwatchError as error:
            self.problem = str(error)


class StackSampler:
    """Samples at a low rate until closed. It never attaches, and never pauses the process."""

    def __init__(self, subject: Subject, rate_hz: int = 5) -> None:
        self._process = Examined(subject)
        self._rate_hz = rate_hz
        self._answered: collapsed.Seconds = {}
        self._characters = 0
        self._lock = threading.Lock()
        if not self._process.is_python:
            raise RankwatchError(f"PID {subject.pid} is not a Python process, so it has no stacks to sample.")
        self._source: Spy | Asker | None = self._spy() if self._process.may_trace else self._asker()

    def take(self) -> collapsed.Seconds:
        """Return the seconds of each collapsed stack since the last call."""
        source = self._source
        if source is None:
            raise RankwatchError(f"PID {self._process.pid} has ended.")
        if isinstance(source, Asker):
            with self._lock:
                seconds, self._answered, self._characters = self._answered, {}, 0
            if source.error and not seconds:
                raise source.error
            return seconds
        if source.has_failed and self._process.target.has_probe():
            self._source = self._asker()
            return {}
        # py-spy writes only as it ends, so the next run takes over.
        seconds = collapsed.parse(source.result().contents, self._rate_hz)
        self._source = self._spy() if self._process.is_alive else None
        return seconds

    def close(self) -> None:
        """Stop sampling."""
        if self._source:
            self._source.stop()

    def _spy(self) -> Spy:
        return Spy(self._process.pid, self._rate_hz, "--format", "raw", "--nonblocking", "--idle")

    def _asker(self) -> Asker:
        return Asker(open_line(self._process, may_attach=False, remedy=""), self._rate_hz, self._add)

    def _add(self, threads: list[Thread], start_ns: int, end_ns: int) -> None:
        for thread in threads:
            frames = list(map(collapsed.Frame._make, reversed(thread["frames"])))
            if kept := collapsed.jobs_frames([frame.file for frame in frames]):
                stack = collapsed.spell(label_of(thread), [frames[index] for index in reversed(kept)])
                with self._lock:
                    self._characters += 0 if stack in self._answered else len(stack)
                    if stack in self._answered or self._characters < _MAX_KEPT_CHARACTERS:
                        self._answered[stack] = self._answered.get(stack, 0) + (end_ns - start_ns) / NS_PER_S
