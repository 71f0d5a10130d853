"""One worker of serve_model.py: a small language model, its pool of cache blocks, and dynamic batching."""

import contextlib
import multiprocessing
import queue
import signal
import time

import serve_telemetry
import setproctitle
from opentelemetry import propagate, trace

VOCABULARY = 1000
MAX_TOKENS = 64
MAX_BATCH = 16
WIDTH = 256
tracer = trace.get_tracer("worker")


def faults_are_on(options):
    return not options.faults_while or options.faults_while.exists()


class Worker:
    def __init__(self, rank, options):
        # Import torch only in the worker. The front end does not load it, just as vLLM's front end uses no
        # GPU.
        import torch

        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        self.torch, self.options = torch, options
        self.embedding = torch.nn.EmbeddingBag(VOCABULARY, WIDTH)
        self.head = torch.nn.Sequential(
            torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU(), torch.nn.Linear(WIDTH, VOCABULARY)
        )
        # All of the cache is reserved now, and requests only borrow its blocks of 1 KiB.
        self.pool = torch.ones(options.pool_mib * 1024, WIDTH)
        self.leaks = options.leak_kib and rank == options.leak_worker
        self.prefixes = {}

    def forward(self, prompts):
        tensor = self.torch.tensor
        offsets = tensor([0, *map(len, prompts[:-1])]).cumsum(0)
        hidden = self.embedding(tensor([token for prompt in prompts for token in prompt]), offsets)
        self.pool[: len(prompts)] = hidden
        time.sleep(self.options.model_ms / 1000)
        return self.head(hidden).argmax(1).tolist()

    def remember_prefix(self, number):
        if self.leaks and faults_are_on(self.options):
            self.prefixes[number] = self.pool[: self.options.leak_kib].clone()  # never evicted


def take_batch(requests, options):
    """Wait for one request, and add those that are waiting already."""
    batch, limit = [], options.max_batch if faults_are_on(options) else MAX_BATCH
    while not batch and multiprocessing.parent_process().is_alive():
        with contextlib.suppress(queue.Empty):
            batch.append(requests.get(timeout=1))
            while len(batch) < limit:
                batch.append(requests.get_nowait())
    return batch


def serve(rank, options, requests, answers):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    setproctitle.setproctitle(f"DEMO::Worker_DP{rank}")
    answers.cancel_join_thread()
    worker = Worker(rank, options)
    worker.forward([[0]])
    with serve_telemetry.exporting(f"{options.name}-worker", options):
        answers.put((f"ready {rank}",))
        while (batch := take_batch(requests, options)) and None not in batch:
            numbers, prompts, carriers = zip(*batch, strict=True)
            taken_ns = time.time_ns()
            spans = [
                tracer.start_span(
                    "forward", propagate.extract(carrier), attributes={"batch_size": len(batch)}
                )
                for carrier in carriers
            ]
            tokens = worker.forward(prompts)
            for number, span, token in zip(numbers, spans, tokens, strict=True):
                worker.remember_prefix(number)
                span.end()
                answers.put((number, taken_ns, token))
