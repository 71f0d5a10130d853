"""One process that does what could clash with the probe. It prints what it finds as JSON."""

import copy
import functools
import gc
import io
import json
import os
import pickle
import signal
import sys
import threading
import time
import traceback
import weakref
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

reporter = sys.modules["_rankwatch_probe.reporter"]
wire = sys.modules["_rankwatch_probe.wire"]
CHECKS = []
check = CHECKS.append


def probe_threads():
    return [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")].count(
        wire.THREAD_NAME
    )


def is_timing():
    return type(vars(dist.Work)["wait"]).__name__ != "instancemethod"


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def train(model, steps=2):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        model(torch.ones(2, 4, requires_grad=True)).sum().backward()
        optimizer.step()
    return optimizer


def marks_of(action):
    queue = reporter._current._events
    seen = []
    queue.mark = lambda mark, _: seen.append(mark)
    try:
        action()
    finally:
        del queue.mark
    return [mark for mark in seen if mark != wire.BACKWARD]


def compiled(ballast):
    """Count graphs and breaks. With and without the probe they have to be the same."""
    if "--compile" not in sys.argv:
        return None
    torch._dynamo.reset()
    counters.clear()
    layer = nn.Linear(4, 4)
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @torch.compile(backend="eager", fullgraph=True)
    def whole(x):
        y = layer(x)
        dist.all_reduce(y)
        return y + ballast

    @torch.compile(backend="eager")
    def step(x):
        model(x).sum().backward()
        dist.all_reduce(x, async_op=True).wait()
        optimizer.step()

    for _ in range(3):
        with torch.no_grad():
            whole(torch.ones(4))
        step(torch.ones(4))
    return [counters["stats"]["unique_graphs"], counters["stats"]["calls_captured"]]


@check
def pickling():
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
    optimizer = train(model)
    buffer = io.BytesIO()
    torch.save((model, optimizer, DataLoader([1, 2])), buffer)
    copy.deepcopy(model)
    assert b"rankwatch" not in buffer.getvalue()
    for function in (torch.autograd.backward, DataLoader.__iter__):
        assert pickle.loads(pickle.dumps(function)) is function


@check
def own_hooks():
    seen = []
    handle = sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(
        lambda *_: seen.append("step")
    )
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))

    def reduce(_, bucket):
        seen.append("bucket")
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

    model.register_comm_hook(None, reduce)
    assert marks_of(lambda: train(model)) == [wire.GRADIENTS_QUEUED] * 2
    handle.remove()
    assert seen == ["bucket", "step"] * 2


@check
def one_mark_a_step():
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    optimizers = [torch.optim.SGD(layer.parameters(), lr=0.1) for layer in (first, second)]

    def steps(count):
        for _ in range(count):
            for _ in range(3):
                second(first(torch.ones(4))).sum().backward()
            for optimizer in optimizers:
                optimizer.step()

    steps(20)
    assert marks_of(lambda: steps(5)) == [wire.STEP] * 5


@check
def reentrant_checkpoints():
    class Model(nn.Linear):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=True)

    model = nn.parallel.DistributedDataParallel(Model(4, 4))
    assert marks_of(lambda: train(model)) == [wire.GRADIENTS_QUEUED] * 2


@check
def subclasses():
    class Done(dist.Work):
        def wait(self, timeout=None):
            return True

    class Group(dist.ProcessGroup):
        def allreduce(self, tensors, options=None):
            return Done()

    group = Group(0, 1)
    assert group.allreduce([torch.ones(1)]).wait()
    try:
        group.broadcast([torch.ones(1)])
    except RuntimeError as error:
        assert not isinstance(error, RecursionError)


@check
def errors_stay_the_jobs_own():
    for action, message in (
        (lambda: torch.ones(2, requires_grad=True).backward(), "scalar outputs"),
        (lambda: dist.new_group().send([torch.ones(1)], 0, -1), "Tag"),
    ):
        try:
            action()
        except (RuntimeError, ValueError) as error:
            assert message in str(error), error
        else:
            raise AssertionError(message)


@check
def signal_during_collection():
    class Alarm(Exception):
        pass

    def ring(*_):
        raise Alarm

    signal.signal(signal.SIGALRM, ring)
    others, gc.callbacks[:] = (
        gc.callbacks[:],
        [each for each in gc.callbacks if not hasattr(each, "__code__")],
    )
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.002)
        gc.collect()
        time.sleep(20)
        raise AssertionError("the handler's exception was lost")
    except Alarm:
        gc.callbacks[:] = others


class Threads(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, _):
        return probe_threads()


@check
def workers_and_forks():
    assert [int(count) for count in DataLoader(Threads(), num_workers=1)] == [0, 0]
    child = os.fork()
    if child == 0:
        try:
            layer = nn.Linear(4, 4)
            torch.optim.SGD(layer.parameters(), lr=0.1).step()
            wait_until(probe_threads)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert probe_threads() == 1
    assert wire.THREAD_NAME not in [thread.name for thread in threading.enumerate()]


@check
def destroyed_groups_are_let_go():
    group = dist.new_group()
    dist.all_reduce(torch.ones(1), group=group)
    backend = weakref.ref(group._get_backend(torch.device("cpu")))
    dist.destroy_process_group(group)
    del group
    wait_until(lambda: backend() is None)


@check
def no_faults_so_far():
    assert reporter._current._hooks.faults() == []


@CHECKS.append
def compiling():
    found["compiled_with_probe"] = compiled(1)
    assert reporter._current._hooks.faults() == []


@check
def a_broken_probe_does_not_raise():
    row, wire.ROW = wire.ROW, None
    total = torch.ones(1)
    dist.all_reduce(total)
    wire.ROW = row
    wait_until(lambda: not is_timing())
    assert "times of collectives are off" in reporter._current._hooks.faults()[0]


@check
def removal():
    ours = torch.autograd.backward
    torch.autograd.backward = theirs = functools.partial(ours)
    reporter.stop()
    assert torch.autograd.backward is theirs
    train(nn.Linear(4, 4))
    torch.autograd.backward = ours.__wrapped__
    for owner in (dist.ProcessGroup, dist.Work, DataLoader, torch.optim.Optimizer, dist):
        for value in vars(owner).values():
            assert "rankwatch" not in type(value).__module__
            assert "edge_agent" not in getattr(getattr(value, "__code__", None), "co_filename", "")
    assert not any(type(callback).__name__ == "partial" for callback in gc.callbacks)
    found["compiled_without_probe"] = compiled(2)


found = {}
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
wait_until(is_timing)
for each in CHECKS:
    try:
        each()
        found[each.__name__] = "passed"
    except Exception:
        found[each.__name__] = traceback.format_exc()
print(json.dumps(found))
