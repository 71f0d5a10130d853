"""What the jobs of every framework share: their flags, the switch for faults, and their notes.

It does not import torch, so that a JAX job has none of torch in it.

While the file of `--faults-while` exists, each of its lines switches a fault on, in one rank or in all:
`slow_device 1`, `stuck_worker 0`, `leak all`.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

VOCABULARY, LENGTH, BATCH_SIZE = 128, 16, 4
EVALUATION_BATCHES = 20
SLOW_DEVICE_RATIO = 1.3
# A pass without gradients takes about a third of the time.
_EVALUATION_RATIO = 1 / 3
_UPLOAD = Path(__file__).with_name("upload.py")


def parse_arguments(description):
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--steps", type=int, default=10**7)
    add("--step-ms", type=float, default=80, help="accelerator time per step, stood in for by sleeping")
    add("--log-every", type=int, default=20, help="steps between log lines")
    add("--workers", type=int, default=1, help="data-loader processes per rank")
    add("--delay-ms", type=float, default=200, help="CPU time that slow code takes, per batch")
    add("--leak-kb", type=int, default=400, help="what a leak keeps, per step")
    add("--faults-while", type=Path, metavar="FILE")
    add("--folder", type=Path, help="for checkpoints and notes")
    add("--save-every", type=int, default=0, help="steps between evaluations, each with a checkpoint")
    add("--upload-s", type=float, default=25, help="how long rank 0 waits for an upload")
    add("--ranks", type=int, default=os.environ.get("WORLD_SIZE", "1"), help="for jobs that start their own")
    add("--restarts", type=int, default=0, help="how often Ray Train replaces its workers after a failure")
    add("--process-id", type=int, help="for JAX, which has no launcher")
    add("--coordinator", metavar="HOST:PORT", help="for JAX")
    add("--local_rank", type=int, help="DeepSpeed's launcher adds it")
    return parser.parse_args()


class Routine:
    def __init__(self, args, rank):
        self.args, self.rank = args, rank
        self.history = []
        self._last_step_s = time.perf_counter()
        self._checkpoints = 0
        self._noted_faults = set()

    def note(self, event, value=""):
        """Write down what happened and when. The notes are the truth that verdicts are compared with."""
        if self.args.folder:
            with (self.args.folder / "notes").open("a") as notes:
                notes.write(f"{time.time():.3f},{self.rank},{os.getpid()},{event},{value}\n")

    def is_on(self, fault):
        try:
            lines = self.args.faults_while.read_text().splitlines() if self.args.faults_while else ()
        except FileNotFoundError:
            return False
        if f"{fault} {self.rank}" not in lines and f"{fault} all" not in lines:
            self._noted_faults.discard(fault)
            return False
        if fault not in self._noted_faults:
            self._noted_faults.add(fault)
            self.note("fault", fault)
        return True

    def compute(self, share=1, *, training=True):
        """Take as long as an accelerator would for that share of a step."""
        share *= 1 if training else _EVALUATION_RATIO
        share *= SLOW_DEVICE_RATIO if self.is_on("slow_device") else 1
        time.sleep(share * self.args.step_ms / 1000)

    def fail_if_planted(self):
        if self.is_on("exception"):
            raise ValueError("The batch has no labels")  # Fault: exception
        while self.is_on("exhaust_memory"):
            self.history.append(b"x" * 2**24)

    def is_due(self, step):
        """Whether an evaluation and a checkpoint follow this step. Steps count from 1."""
        return bool(self.args.save_every) and step % self.args.save_every == 0

    def after_checkpoint(self):
        """On rank 0, upload the second checkpoint and every third one after it, and wait for that."""
        if self.rank != 0:
            return
        self.note("checkpoint")
        self._checkpoints += 1
        if self._checkpoints % 3 == 2:
            bucket = self.args.folder / "bucket"
            subprocess.run([sys.executable, _UPLOAD, bucket, str(self.args.upload_s)], check=True)
            self.note("upload")

    def log_step(self, step, loss):
        now_s = time.perf_counter()
        step_ms, self._last_step_s = (now_s - self._last_step_s) * 1000, now_s
        self.note("step", step)
        if step % self.args.log_every == 0:
            print(f"rank={self.rank} step={step} loss={loss.item()!r} step_ms={step_ms:.3f}", flush=True)
