"""Works out from a Python stack's frames what the thread is waiting for.

A wait in C has no Python frame. For `time.sleep`, only the thread's state in the kernel shows the wait. For
`Tensor.item`, nothing does.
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


# A rank waits in these places when another rank or a GPU is slow or stuck.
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
# Each pattern is searched for in the `file:function` of the innermost Python frame.
_PATTERNS = {
    wait: re.compile(rf"(^|/)({pattern})")
    for wait, pattern in {
        # The rest of `torch.distributed` does real work. For example, DTensor's dispatch can be a bottleneck.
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
    """Format a frame as `file:function`, without the class name that only some profilers add."""
    return f"{frame.file}:{frame.function.rpartition('.')[2]}"


def wait_of(stack: Stack) -> Wait | None:
    """Return what the stack waits for, or None if it is working or its frames show no wait."""
    calls = [_call(frame) for frame in stack if frame.file and not is_native(frame)]
    if any(map(_LOADER_WAIT.search, calls)):
        return Wait.LOADER
    # Any operator that is called through torch.ops has this frame.
    inner = next((call for call in calls if "torch/_ops.py:" not in call), "")
    return next((wait for wait, pattern in _PATTERNS.items() if pattern.search(inner)), None)


def surely_waits(stack: Stack) -> bool:
    """Return whether the frames alone prove a wait. The thread may still use a core, as GPU waits do."""
    return wait_of(stack) not in (None, Wait.BACKWARD)


def in_worker(stack: Stack) -> Stack:
    """Return the frames inside a data-loader worker's loop, or an empty stack for any other thread.

    A forked worker still has its parent's frames outside that loop, though it will never return to them.
    """
    loop = next((row for row, frame in enumerate(stack) if _WORKER_LOOP.search(_call(frame))), -1)
    return stack[: loop + 1]


def worker_idles(stack: Stack) -> bool:
    """Return whether a stack from `in_worker` is waiting for the next request for a batch."""
    return len(stack) > 1 and bool(_WORKER_IDLES.search(_call(stack[-2])))
