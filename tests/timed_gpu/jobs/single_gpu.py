"""What torch sees of one GPU. Each case prints a line of JSON: its name and its result."""

import ctypes
import json
import resource
import tempfile
import threading
import time
from pathlib import Path

import torch

GIB = 1 << 30
RELAXED = 2


def case(function):
    print(json.dumps({function.__name__: function()}), flush=True)


def timed(work):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # The GPU is kept busy, so that the time does not depend on how soon the host queues the work.
    torch.cuda._sleep(2_000_000_000)
    start.record()
    work()
    end.record()
    done_at_once = end.query()
    end.synchronize()
    return {"ms": start.elapsed_time(end), "done_at_once": done_at_once}


square = torch.empty(8192, 8192, device="cuda")


@case
def product():
    square @ square
    return timed(lambda: square @ square)


@case
def replay():
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        square @ square
        with torch.cuda.stream(side):
            square @ square @ square
        torch.cuda.current_stream().wait_stream(side)
    return timed(graph.replay)


@case
def copied():
    return torch.tensor([1.5, 2.5]).cuda().clone().tolist()


@case
def full_queue_s():
    started = time.monotonic()
    torch.cuda._sleep(1_000_000_000)
    for _ in range(1100):
        torch.cuda._sleep(1)
    return time.monotonic() - started


@case
def memory():
    held = []
    try:
        while True:
            held.append(torch.zeros(GIB, dtype=torch.uint8, device="cuda"))
    except torch.OutOfMemoryError:
        return {"held_gib": len(held), "resident_gib": resource.getrusage(0).ru_maxrss * 1024 / GIB}


@case
def kernels():
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profile:
        (square @ square).relu_()
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        profile.export_chrome_trace(file.name)
        events = json.loads(Path(file.name).read_text())["traceEvents"]
    operators = {
        event["args"]["External id"]: event["name"] for event in events if event.get("cat") == "cpu_op"
    }
    return {
        operators[event["args"]["External id"]]: event["dur"]
        for event in events
        if event.get("cat") == "kernel"
    }


@case
def captures_survive():
    event = torch.cuda.Event()
    event.record()

    def query(relaxed):
        if relaxed:
            ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(RELAXED)))
        ctypes.CDLL("libcudart.so.13").cudaEventQuery(ctypes.c_void_p(event.cuda_event))

    def survives(mode, relaxed):
        try:
            with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode=mode):
                square.relu_()
                thread = threading.Thread(target=query, args=(relaxed,))
                thread.start()
                thread.join()
        except torch.AcceleratorError:
            return False
        return True

    return {
        "relaxed thread": survives("global", True),
        "thread-local capture": survives("thread_local", False),
        "global capture": survives("global", False),
    }
