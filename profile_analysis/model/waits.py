"""What a Python stack is waiting for, as far as its frames tell.

A wait in C, such as `time.sleep` or `Tensor.item`, has no frame of its own. Only the kernel's state of the
thread shows the first, and nothing shows the second.
"""

import re
from enum import StrEnum
from functools import lru_cache

from profile_analysis.model.frames import Stack, StackFrame, is_native


class Wait(StrEnum):
    LOADER = "data_loader"
    COLLECTIVE = "collective"
    GPU = "gpu"
    # The backward pass computes, and DDP also waits for its gradients there.
    BACKWARD = "backward"
    # On a queue, a lock, a socket or another process.
    BLOCKED = "blocked"


# Where the trouble of another rank, or of a GPU, shows.
FOR_OTHERS = (Wait.COLLECTIVE, Wait.GPU, Wait.BACKWARD)

_BLOCKING_CALLS = {
    r"threading\.py": "wait|join|_wait_for_tstate_lock|acquire",
    r"selectors\.py": "select",
    r"queues?\.py": "get|put",
    r"multiprocessing/(connection|synchronize|popen_\w+)\.py": "_recv|__enter__|poll|wait",
    r"socket\.py": "accept|readinto|create_connection|getaddrinfo",
    r"ssl\.py": "read|do_handshake",
    r"subprocess\.py": "_try_wait|_wait|communicate",
    r"concurrent/futures/thread\.py": "_worker",
    # uvloop's event loop has no Python frames.
    r"asyncio/runners\.py": "run",
    r"grpc/_(channel|server)\.py": "_blocking|channel_spin|_serve",
    r"zmq/sugar/(poll|socket)\.py": r"poll|recv\w*",
}
# Each is searched for in `file:function` of the innermost Python frame.
_PATTERNS = {
    wait: re.compile(rf"(^|/)({pattern})")
    for wait, pattern in {
        # The rest of `torch.distributed` computes: DTensor's dispatch, for one, can be the bottleneck.
        Wait.COLLECTIVE: r"torch/distributed/(distributed_c10d|c10d_logger|nn/functional)\.py"
        r"|torch/distributed/.*_collectives\w*\.py"
        r"|torch/distributed/(?!checkpoint/|elastic/).*:\w*wait\w*$|torch/nn/parallel/distributed\.py"
        r"|deepspeed/comm/|horovod/",
        Wait.GPU: r"torch/cuda/(__init__|streams)\.py",
        Wait.BACKWARD: r"torch/autograd/(__init__|graph)\.py",
        Wait.BLOCKED: "|".join(f"{file}:({names})$" for file, names in _BLOCKING_CALLS.items()),
    }.items()
}
# These match torchdata's copies too.
_LOADER_WAIT = re.compile(r"dataloader\.py:(_try)?_get_data$")
_WORKER_LOOP = re.compile(r"worker\.py:_worker_loop$")
_WORKER_IDLES = re.compile(r"multiprocessing/queues\.py:get$")


@lru_cache(maxsize=1 << 16)
def _call(frame: StackFrame) -> str:
    """Spell a frame as `file:function`. Only some profilers put the class before a method's name."""
    return f"{frame.file}:{frame.function.rpartition('.')[2]}"


def wait_of(stack: Stack) -> Wait | None:
    """Return what the stack waits for, or None if it works or its frames do not tell."""
    calls = [_call(frame) for frame in stack if frame.file and not is_native(frame)]
    if any(map(_LOADER_WAIT.search, calls)):
        return Wait.LOADER
    # Any operator that is called through torch.ops has this frame.
    inner = next((call for call in calls if "torch/_ops.py:" not in call), "")
    return next((wait for wait, pattern in _PATTERNS.items() if pattern.search(inner)), None)


def surely_waits(stack: Stack) -> bool:
    """Tell whether the frames alone show a wait. It may spin on a core, as waits for a GPU do."""
    return wait_of(stack) not in (None, Wait.BACKWARD)


def in_worker(stack: Stack) -> Stack:
    """Return a data-loader worker's frames, or none for another stack.

    A forked worker still has its parent's frames outside its loop, though it will never return to them.
    """
    loop = next((row for row, frame in enumerate(stack) if _WORKER_LOOP.search(_call(frame))), -1)
    return stack[: loop + 1]


def worker_idles(stack: Stack) -> bool:
    """Tell whether a stack from `in_worker` waits to be asked for a batch."""
    return len(stack) > 1 and bool(_WORKER_IDLES.search(_call(stack[-2])))
