"""What the example jobs share: joining the job, a stand-in for accelerator time, and faults to plant."""

import argparse
import gc
import os
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn


def argument_parser(description: str) -> argparse.ArgumentParser:
    """Return a parser with the switches that every example job has."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--steps", type=int, default=0, help="steps to train for; 0 goes on until stopped")
    add("--step-ms", type=float, default=50, help="accelerator time per step, stood in for by sleeping")
    add("--busy", action="store_true", help="spend that time on the CPU instead of sleeping")
    add("--seed", type=int, default=0, help="the same seed gives the same losses")
    add("--log-every", type=int, default=20, help="steps between log lines")
    add("--timeout-s", type=float, default=300, help="how long to wait for peers")
    add = parser.add_argument_group("faults").add_argument
    add("--slow-rank", type=int, help="this rank computes more slowly")
    add("--slow-ratio", type=float, default=0.25, help="0.25 is 25%% longer")
    add("--leak-rank", type=int, help="this rank holds on to tensors")
    add("--leak-mb-per-s", type=float, default=5, help="how fast it does")
    add("--slow-loader-rank", type=int, help="this rank waits for its data")
    add("--loader-delay-ms", type=float, default=25, help="for this long per batch")
    add("--gc-rank", type=int, help="this rank runs a full garbage collection every step")
    add("--hang-rank", type=int, help="this rank waits for a shard that never comes")
    add("--faults-after-s", type=float, default=0, help="stay healthy for this long first")
    add("--faults-while", type=Path, metavar="FILE", help="faults are on only while this file exists")
    return parser


def join_job(args: argparse.Namespace) -> torch.device:
    """Join the process group that the environment describes, and return this rank's device."""
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timedelta(seconds=args.timeout_s))
    return device


def log_step(args: argparse.Namespace, step: int, loss: torch.Tensor, started: float) -> None:
    """Print a line now and then. The loss has all its digits, so that runs can be compared."""
    if step % args.log_every == 0:
        step_ms = (time.perf_counter() - started) * 1000
        print(f"rank={dist.get_rank()} step={step} loss={loss.item()!r} step_ms={step_ms:.3f}", flush=True)


class Faults:
    """The faults that the switches plant in this rank."""

    def __init__(self, args: argparse.Namespace, device: torch.device) -> None:
        self._args = args
        self._device = device
        self._rank = dist.get_rank()
        self._started = self._last_step = time.monotonic()
        self._leaked: list[torch.Tensor] = []

    def _hits(self, rank: int | None) -> bool:
        args = self._args
        return (
            rank == self._rank
            and time.monotonic() - self._started >= args.faults_after_s
            and (args.faults_while is None or args.faults_while.exists())
        )

    def compute(self, share: float) -> None:
        """Take as long as the accelerator would for this share of a step."""
        seconds = share * self._args.step_ms / 1000
        if self._hits(self._args.slow_rank):
            seconds *= 1 + self._args.slow_ratio
        if self._args.busy:
            until = time.thread_time() + seconds
            while time.thread_time() < until:
                pass
        else:
            time.sleep(seconds)

    def load_batch(self) -> None:
        """Wait as a loader on slow storage would."""
        if self._hits(self._args.slow_loader_rank):
            time.sleep(self._args.loader_delay_ms / 1000)

    def wait_for_shard(self) -> None:
        """Stand still, as on a lock or a dead mount, for as long as the fault is on."""
        while self._hits(self._args.hang_rank):
            time.sleep(0.2)

    def end_step(self) -> None:
        """Hang, leak or collect garbage, if the switches ask this rank to."""
        self.wait_for_shard()
        now = time.monotonic()
        if self._hits(self._args.leak_rank):
            size = int(self._args.leak_mb_per_s * 1e6 * (now - self._last_step))
            self._leaked.append(torch.ones(size, dtype=torch.uint8, device=self._device))
        self._last_step = now
        if self._hits(self._args.gc_rank):
            gc.collect()


class AcceleratorTime(nn.Module):
    """A layer that only takes time: a third of its share of the step forward, two thirds backward."""

    def __init__(self, faults: Faults, share: float) -> None:
        super().__init__()
        self._faults = faults
        self._share = share

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self._faults.compute(self._share / 3)
        x.register_hook(lambda _: self._faults.compute(self._share * 2 / 3))
        return x
