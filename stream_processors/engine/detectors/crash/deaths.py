"""How one rank died, and what that alone says about whose fault it was."""

import re
from enum import IntEnum, auto
from signal import Signals

from rankwatch.v1.events_pb2 import Process, ProcessState
from stream_processors.engine.support.state_codec import Saved

# Thousands of ranks may raise at once, and all go in the checkpoint.
_MAX_MESSAGE_LENGTH = 400
_STOP_SIGNALS = (
    Signals.SIGHUP,
    Signals.SIGINT,
    Signals.SIGQUIT,
    Signals.SIGTERM,
    Signals.SIGUSR1,
    Signals.SIGUSR2,
)
# By the shell's convention, a handler exits with 128 plus the signal.
_STOP_STATUSES = (128 + Signals.SIGINT, 128 + Signals.SIGTERM)
_STOP_TYPES = ("KeyboardInterrupt", "SignalException", "SIGTERMException")
_STOPPED_WORKER = re.compile(r"DataLoader worker .* killed by signal: (Terminated|Interrupt)")
# A job's own code also loses connections, such as to its storage. So a message must name the library too.
_COMMUNICATION = re.compile(
    r"gloo|nccl|c10d|tcpstore|coordination service|torch\.distributed\.Dist", re.IGNORECASE
)
_LOST_PEER = re.compile(
    r"connection (was likely )?(closed|reset|refused)|broken pipe|socket (unexpectedly )?closed"
    r"|(read|write) error|remote ?(process exited|error)|timed? ?out|aborted|failed to recv|another task",
    re.IGNORECASE,
)
_TIMED_OUT = re.compile(r"timed? ?out", re.IGNORECASE)
_GPU_OUT_OF_MEMORY = re.compile(
    r"torch\.(cuda\.)?OutOfMemoryError|(CUDA|HIP)( error:| failure.*)? '?out of memory"
    r"|RESOURCE_EXHAUSTED: Out of memory|CUBLAS_STATUS_ALLOC_FAILED"
)
_HOST_OUT_OF_MEMORY = re.compile(r"^\S*MemoryError:|can't allocate memory")


class Manner(IntEnum):
    """From `FAILED` on, the rank may be at fault. A later member is stronger evidence of that."""

    FINISHED = auto()
    UNKNOWN = auto()
    # By a signal that asks a job to stop, or with its container.
    STOPPED = auto()
    # It lost a peer, or timed out waiting for one.
    FOLLOWED = auto()
    # An exit status or SIGABRT. A rank that loses a peer ends in the same way.
    FAILED = auto()
    KILLED = auto()
    FATAL_SIGNAL = auto()
    RAISED = auto()
    OOM_KILLED = auto()


class Raised(Saved):
    """An uncaught exception."""

    type: str
    message: str
    file: str
    line: int
    function: str
    manner: int

    @property
    def is_timeout(self) -> bool:
        return bool(_TIMED_OUT.search(self.message))

    @property
    def is_gpu_out_of_memory(self) -> bool:
        return bool(_GPU_OUT_OF_MEMORY.search(f"{self.type}: {self.message}"))

    @property
    def is_out_of_memory(self) -> bool:
        return self.is_gpu_out_of_memory or bool(_HOST_OUT_OF_MEMORY.search(f"{self.type}: {self.message}"))


class Death(Saved):
    """A rank has died once it has raised an uncaught exception, begun to exit, or left its peers waiting."""

    rank: int
    node: str
    # In job time. It may have died up to `error_s` earlier.
    time: float
    error_s: float
    status: int | None = None
    signal: int = 0
    oom_kill: bool = False
    stop_signal_unknown: bool = False
    was_stopped: bool = False
    raised: Raised | None = None
    # It shut down while its peers waited for it. Its process lives on, so nothing else is known.
    left_early: bool = False

    @classmethod
    def of(cls, process: Process, node: str, time: float, error_s: float) -> "Death":
        ended = process.exit
        return cls(
            process.rank,
            node,
            time,
            error_s,
            ended.status if ended.HasField("status") else None,
            ended.signal,
            ended.oom_kill or process.state == ProcessState.PROCESS_STATE_OUT_OF_MEMORY,
            ended.stop_signal_unknown,
            ended.was_stopped,
            _raised(process) if process.HasField("exception") else None,
        )

    @property
    def has_no_status(self) -> bool:
        return self.status is None and not self.signal

    @property
    def manner(self) -> Manner:
        if self.raised:
            return Manner(self.raised.manner)
        if self.left_early:
            return Manner.FAILED
        if self.oom_kill and (self.signal == Signals.SIGKILL or self.has_no_status):
            return Manner.OOM_KILLED
        if self.was_stopped or self.signal in _STOP_SIGNALS or self.status in _STOP_STATUSES:
            return Manner.STOPPED
        if self.signal:
            weaker: dict[int, Manner] = {Signals.SIGKILL: Manner.KILLED, Signals.SIGABRT: Manner.FAILED}
            return weaker.get(self.signal, Manner.FATAL_SIGNAL)
        if self.status == 0:
            return Manner.FINISHED
        return Manner.UNKNOWN if self.status is None or self.stop_signal_unknown else Manner.FAILED


def _raised(process: Process) -> Raised:
    raised, manner = process.exception, Manner.RAISED
    text, at = f"{raised.type}: {raised.message}", raised.location
    if raised.type.rpartition(".")[2] in _STOP_TYPES or _STOPPED_WORKER.search(text):
        manner = Manner.STOPPED
    elif _COMMUNICATION.search(text) and _LOST_PEER.search(text) and not _GPU_OUT_OF_MEMORY.search(text):
        manner = Manner.FOLLOWED
    return Raised(raised.type, raised.message[:_MAX_MESSAGE_LENGTH], at.file, at.line, at.function, manner)
