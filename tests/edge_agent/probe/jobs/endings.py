"""Ends as its argument says, in a process that prints its PID and then waits for a line of input.

The line marked `# fault` in the function `fail` is the one to report.
"""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback

import torch

ENDINGS = {}


def ending(function):
    ENDINGS[function.__name__] = function
    return function


def ready():
    os.write(1, b"%d\n" % os.getpid())
    os.read(0, 1)


def fail(*_):
    pickle.loads(b"")  # fault


def ready_and_fail(*_):
    ready()
    fail()


@ending
def uncaught():
    ready_and_fail()


@ending
def own_hook_that_never_returns():
    sys.excepthook = lambda *_: os._exit(3)
    ready_and_fail()


@ending
def exit_while_handling():
    try:
        ready_and_fail()
    except Exception:
        traceback.print_exc()
        sys.exit(4)


def child(method):
    process = multiprocessing.get_context(method).Process(target=ready_and_fail, name="child")
    process.start()
    process.join()
    sys.exit(process.exitcode)


@ending
def forked_child():
    child("fork")


@ending
def spawned_child():
    child("spawn")


@ending
def interrupted():
    ready()
    try:
        raise KeyboardInterrupt
    finally:
        fail()


@ending
def plain_exit():
    ready()
    sys.exit(5)


@ending
def survived():
    class Holder:
        leave = sys.exit

    ready()
    assert pickle.loads(pickle.dumps(os._exit)) is os._exit
    assert sys.excepthook is sys.__excepthook__
    try:
        fail()
    except EOFError as error:
        traceback.print_exc()
        # As a test runner does.
        sys.last_value = error
    Holder().leave(0)


@ending
def background_thread():
    def leave():
        try:
            fail()
        except EOFError:
            sys.exit(1)

    ready()
    for target in (fail, leave):
        thread = threading.Thread(target=target)
        thread.start()
        thread.join()


@ending
def terminated_while_handling():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        ready_and_fail()
    except EOFError:
        signal.raise_signal(signal.SIGTERM)


@ending
def after_removal():
    from os import _exit

    ready()
    if reporter := sys.modules.get("_rankwatch_probe.reporter"):
        reporter.stop()
    try:
        fail()
    except EOFError:
        _exit(1)


@ending
def caught_exit():
    try:
        exit_while_handling()
    except SystemExit:
        os.read(0, 1)
    optimizer = torch.optim.SGD([torch.ones(1)])
    while True:
        optimizer.step()
        time.sleep(0.05)


@ending
def torch_spawn():
    torch.multiprocessing.start_processes(ready_and_fail, start_method="fork")


@ending
def loader_worker_under_record():
    from torch.distributed.elastic.multiprocessing.errors import record

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    ready()
    record(list)(torch.utils.data.DataLoader([1], num_workers=1, collate_fn=fail))


@ending
def clean_up_before_the_end():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        ready_and_fail()
    finally:
        torch.distributed.destroy_process_group()
        os.write(1, b"%d\n" % time.monotonic_ns())


@ending
def elastic_signal():
    from torch.distributed.elastic.multiprocessing.api import _terminate_process_handler

    signal.signal(signal.SIGTERM, _terminate_process_handler)
    ready()
    signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    ENDINGS[sys.argv[1]]()
