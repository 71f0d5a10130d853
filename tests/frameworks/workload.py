"""The user's code of the Trainer and Lightning jobs: data, a tiny GPT-2, and faults to switch on.

While the file of `--faults-while` exists, each of its lines switches a fault on, in one rank or in all:
`slow_collate 1`, `stuck_worker 0`, `slow_main 1`, `leak all`.
"""

import argparse
import os
import threading
import time
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

RANK = int(os.environ.get("RANK", "0"))
VOCABULARY, LENGTH, BATCH_SIZE = 128, 16, 4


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
    return parser.parse_args()


class Tokens(torch.utils.data.Dataset):
    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        return {"input_ids": (torch.arange(LENGTH) + index) % VOCABULARY}


class Workload:
    def __init__(self, args):
        self.args = args
        self.history = []
        self.last_step_s = time.perf_counter()
        torch.set_num_threads(1)
        torch.manual_seed(0)

    def is_on(self, fault):
        try:
            lines = self.args.faults_while.read_text().splitlines() if self.args.faults_while else ()
        except FileNotFoundError:
            return False
        return f"{fault} {RANK}" in lines or f"{fault} all" in lines

    def model(self):
        config = GPT2Config(
            vocab_size=VOCABULARY,
            n_positions=LENGTH,
            n_embd=32,
            n_layer=1,
            n_head=2,
            bos_token_id=0,
            eos_token_id=0,
            use_cache=False,
        )
        return GPT2LMHeadModel(config)

    def collate(self, samples):
        if self.is_on("slow_collate"):
            self.augment()
        while self.is_on("stuck_worker"):
            threading.Event().wait(1)  # Fault: stuck_worker
        tokens = torch.stack([sample["input_ids"] for sample in samples])
        return {"input_ids": tokens, "labels": tokens}

    def augment(self):
        until_s = time.thread_time() + self.args.delay_ms / 1000
        while time.thread_time() < until_s:
            sorted(range(20_000), key=abs)  # Fault: slow_collate

    def score(self):
        until_s = time.thread_time() + self.args.delay_ms / 1000
        while time.thread_time() < until_s:
            sum(range(100_000))  # Fault: slow_main

    def after_forward(self):
        """Take as long as an accelerator would, and keep the metrics."""
        time.sleep(self.args.step_ms / 1000)
        if self.is_on("slow_main"):
            self.score()
        if self.is_on("leak"):
            self.history.append(torch.ones(self.args.leak_kb * 256))  # Fault: leak

    def log_step(self, step, loss):
        now_s = time.perf_counter()
        step_ms, self.last_step_s = (now_s - self.last_step_s) * 1000, now_s
        if step % self.args.log_every == 0:
            print(f"rank={RANK} step={step} loss={loss.item()!r} step_ms={step_ms:.3f}", flush=True)
