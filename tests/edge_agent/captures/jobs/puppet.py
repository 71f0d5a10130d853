"""A job whose main thread repeats `work`, while another thread runs the lines on its input."""

# ruff: noqa: PLW0603
import ctypes
import os
import sys
import threading
import time
import traceback

import torch
from torch import nn

torch.set_num_threads(1)
DEVICE = os.environ.get("PUPPET_DEVICE", "cpu")
model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1)).to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
inputs = torch.randn(16, 256, device=DEVICE)
kept, norms, turns = [], [], 0
release = threading.Event()


def serve():
    with torch.inference_mode():
        model(inputs)


def leak_tensors():
    serve()
    kept.append(inputs.repeat(8, 1))  # leaks tensors


def leak_bytes():
    serve()
    kept.append(bytes(100_000))  # leaks bytes


def train():
    optimizer.zero_grad()
    for _ in range(2):
        model(inputs).square().mean().backward()
    norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
    optimizer.step()


def train_and_leak():
    train()
    kept.append(inputs.repeat(8, 1))  # leaks in training


def train_in_a_hot_loop():
    sum(i * i % 7 for i in range(4_000_000))  # hot loop
    train()


def train_with_tiny_operators(count):
    for _ in range(count):
        inputs.t()
    train()


def train_by_hand():
    model.zero_grad()
    model(inputs).square().mean().backward()


def profile_itself():
    """Trains under its own profiler until released, and notes what that saw."""
    global work, own_operators
    with torch.profiler.profile(with_stack=True) as profiler:
        train()
        release.wait()
        train()
    own_operators = [event.name for event in profiler.events()].count("Optimizer.step#SGD.step")
    release.clear()
    work = train


def hang():
    global work
    release.wait()
    release.clear()
    work = serve


def is_tracing_memory():
    return sys.modules["_rankwatch_probe.memory.allocations"]._sampler is not None


def traces_of_a_capture():
    spans = torch.autograd.profiler.record_function
    wrappers = spans.__exit__, nn.Module.__call__, torch.autograd.profiler._enable_profiler
    found = {
        "profiler": torch.autograd.profiler._is_profiler_enabled or profiler_on_main,
        "allocations": is_tracing_memory(),
        "wrappers": any(hasattr(each, "__wrapped__") for each in wrappers),
    }
    return [name for name, is_there in found.items() if is_there]


def forbid_tracing():
    """As `kernel.yama.ptrace_scope` does, for a caller without CAP_SYS_PTRACE."""
    ctypes.CDLL(None).prctl(4, 0)


def obey():
    for line in sys.stdin:
        try:
            exec(line, globals())
        except Exception:
            traceback.print_exc()
        print(repr(globals().pop("answer", None)), flush=True)
    os._exit(0)


work, profiler_on_main = serve, False
threading.Thread(target=obey, daemon=True).start()
while True:
    work()
    turns += 1
    profiler_on_main = torch.autograd._profiler_enabled() or sys.getprofile() is not None
    time.sleep(0.02)
