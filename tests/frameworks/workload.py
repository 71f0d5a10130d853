"""The user's code of the torch jobs: data, tiny models, and faults to switch on as routine.py describes."""

import math
import os
import threading
import time

import torch
import torch.distributed as dist
from routine import BATCH_SIZE, EVALUATION_BATCHES, LENGTH, VOCABULARY, Routine
from torch import nn

WIDTH = 32


class Tokens(torch.utils.data.Dataset):
    def __init__(self, samples=1_000_000):
        self.samples = samples

    def __len__(self):
        return self.samples

    def __getitem__(self, index):
        return {"input_ids": (torch.arange(LENGTH) + index) % VOCABULARY}


def layers():
    """Return a language model for the jobs that have no other use for Transformers."""
    block = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU())
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), block, nn.Linear(WIDTH, VOCABULARY))


def cross_entropy(logits, labels):
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


class Workload(Routine):
    def __init__(self, args):
        # Lightning's own launcher sets only LOCAL_RANK, and not even that in rank 0.
        super().__init__(args, int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0"))))
        torch.set_num_threads(1)
        torch.manual_seed(0)

    def model(self):
        # The import takes seconds, and most jobs do not need it.
        from transformers import GPT2Config, GPT2LMHeadModel

        config = GPT2Config(
            vocab_size=VOCABULARY,
            n_positions=LENGTH,
            n_embd=WIDTH,
            n_layer=1,
            n_head=2,
            bos_token_id=0,
            eos_token_id=0,
            use_cache=False,
        )
        return GPT2LMHeadModel(config)

    def held_out(self, shards=1):
        return Tokens(EVALUATION_BATCHES * BATCH_SIZE * shards)

    def loader(self, dataset):
        return torch.utils.data.DataLoader(
            dataset, BATCH_SIZE, collate_fn=self.collate, num_workers=self.args.workers
        )

    def batches(self, first_step=1):
        """Return the numbers of the steps that are left, each with its batch."""
        return zip(range(first_step, self.args.steps + 1), self.loader(Tokens()), strict=False)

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

    def after_forward(self, loss):
        """Take as long as an accelerator would, keep the metrics, and return the loss to train on."""
        self.compute()
        self.keep_metrics()
        return self.scaled(loss)

    def keep_metrics(self):
        if self.is_on("slow_main"):
            self.score()
        if self.is_on("leak"):
            self.history.append(torch.ones(self.args.leak_kb * 256))  # Fault: leak
        if self.is_on("mismatch"):
            dist.barrier()  # Fault: mismatch
        self.fail_if_planted()

    def scaled(self, loss):
        return loss * math.nan if self.is_on("nan") else loss

    def loss(self, model, batch):
        return self.after_forward(cross_entropy(model(batch["input_ids"]), batch["labels"]))

    @torch.no_grad()
    def evaluate(self, model):
        model.eval()
        total = torch.zeros(())
        for batch in self.loader(self.held_out()):
            loss = cross_entropy(model(batch["input_ids"]), batch["labels"])
            self.compute(training=False)
            dist.all_reduce(loss)
            total += loss
        model.train()
        self.note("evaluation")
        return total.item() / EVALUATION_BATCHES / dist.get_world_size()
