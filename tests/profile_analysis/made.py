"""Small made-up GPU traces and snapshots, in the layout of the real ones, for faults that those lack."""

import json
import pickle
from itertools import accumulate, count

from profile_analysis.model.frames import parse_frame

GEMM = "sm80_xmma_gemm_bf16bf16_bf16f32_f32_tn_n"
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
EPOCH_US = 1_780_000_000_000_000
MIB = 1 << 20


class MadeTrace:
    def __init__(self, **metadata):
        self.metadata = {"deviceProperties": [{"id": 0, "name": "NVIDIA A100-SXM4-80GB"}], **metadata}
        self.events = []
        self._correlations = count(1)

    def host(self, name, start, length, cat="cpu_op", **args):
        event = {
            "ph": "X",
            "cat": cat,
            "name": name,
            "pid": 9,
            "tid": 9,
            "ts": EPOCH_US + start,
            "dur": length,
        }
        self.events.append(event | {"args": args})

    def step(self, number, start, length):
        self.host(f"ProfilerStep#{number}", start, length, "user_annotation")

    def kernel(
        self,
        name,
        start,
        length,
        operator="aten::mm",
        launched=None,
        cat="kernel",
        stream=7,
        inputs=None,
        **args,
    ):
        launched, correlation = start - 5 if launched is None else launched, next(self._correlations)
        self.host(operator, launched, 4, **(inputs or {}))
        self.host("cudaLaunchKernel", launched + 1, 2, "cuda_runtime", correlation=correlation)
        self.host(name, start, length, cat, correlation=correlation, **args)
        self.events[-1] |= {"pid": 0, "tid": stream}

    def memory(self, time, size, address, **totals):
        args = {"Bytes": size, "Addr": address, "Device Type": 1, "Device Id": 0, **totals}
        self.events.append(
            {"ph": "i", "name": "[memory]", "pid": 9, "tid": 9, "ts": EPOCH_US + time, "args": args}
        )

    def save(self, path):
        path.write_text(json.dumps({**self.metadata, "traceEvents": self.events}, indent=1))
        return path


def steady(steps=8, kernel_us=980, name=GEMM, operator="aten::mm", **metadata):
    """A GPU that one kernel keeps busy for nearly all of each step."""
    trace = MadeTrace(**metadata)
    for number in range(steps):
        start = number * (kernel_us + 20)
        trace.step(number, start, kernel_us + 20)
        trace.kernel(name, start + 10, kernel_us, operator)
    return trace


def frames(function, line=10):
    return [
        {"name": "torch::unwind::unwind()", "filename": "??", "line": 0},
        {"name": "linear", "filename": "/env/site-packages/torch/nn/functional.py", "line": 99},
        {"name": function, "filename": "/job/train.py", "line": line},
    ]


def segment(address, *blocks, device=0):
    """Blocks are (MiB, the function that allocated it or None)."""
    listed = [
        {
            "size": size * MIB,
            "state": "active_allocated" if owner else "inactive",
            "frames": frames(owner) if owner else [],
        }
        for size, owner in blocks
    ]
    return {
        "device": device,
        "address": address,
        "total_size": sum(block["size"] for block in listed),
        "blocks": listed,
    }


def save_snapshot(path, segments, actions=()):
    history = [{"time_us": EPOCH_US + 100 * index} | action for index, action in enumerate(actions)]
    path.write_bytes(pickle.dumps({"segments": segments, "device_traces": [history]}))
    return path


def kinds(document):
    return [finding["kind"] for finding in document["findings"]]


def sampled_thread(*spans, pid=9, role="rank", name="MainThread", repeats=1, **fields):
    """A span is (milliseconds, a stack as py-spy collapses it, the share of it spent running)."""
    tid = pid if name == "MainThread" else pid + 1
    thread = {"pid": pid, "tid": tid, "role": role, "name": name, "label": f"thread ({tid}): {name}"}
    return thread | {"is_main": tid == pid, "period_ns": 10**7, "spans": spans * repeats} | fields


def samples_json(*threads):
    """Return a capture's samples.json, which begins when a `MadeTrace` does."""
    frames, stacks, listed = {}, {}, []
    for thread in threads:
        lengths_ms, texts, running = zip(*thread["spans"], strict=True)
        edges = [EPOCH_US * 1000 + round(ms * 1e6) for ms in accumulate(lengths_ms, initial=0)]
        numbered = [
            tuple(frames.setdefault(parse_frame(frame), len(frames)) for frame in reversed(text.split(";")))
            for text in texts
        ]
        columns = {"start_ns": edges[:-1], "end_ns": edges[1:], "running_ratio": running}
        columns["stack"] = [stacks.setdefault(stack, len(stacks)) for stack in numbered]
        listed.append({key: value for key, value in thread.items() if key != "spans"} | columns)
    document = {"frames": list(frames), "stacks": list(stacks), "threads": listed}
    return json.dumps({"format": "rankwatch.samples", "version": 1} | document)


def stacks_json(*stacks, pid=1):
    """Return a dump of a process and its children, each with one stack as py-spy collapses it."""
    return json.dumps(
        [
            {
                "pid": pid + number,
                "thread_id": 1,
                "owns_gil": False,
                "frames": [
                    {"name": frame.function, "filename": frame.file, "line": frame.line}
                    for frame in map(parse_frame, reversed(stack.split(";")))
                ],
            }
            for number, stack in enumerate(stacks)
        ]
    )


# Stacks of a Trainer. One line of the user's code leads to them all.
TRAIN = "main (/job/train.py:37);Trainer.train (/v/site-packages/transformers/trainer.py:2100)"
_LOADER = "/v/site-packages/torch/utils/data/dataloader.py"
POLLING = (
    "Queue.get (/lib/python3.11/multiprocessing/queues.py:113);select (/lib/python3.11/selectors.py:415)"
)
LOADING = f"{TRAIN};_get_data ({_LOADER}:1400);_try_get_data ({_LOADER}:1250);{POLLING}"
GATHERING = f"{TRAIN};all_gather (/v/site-packages/torch/distributed/distributed_c10d.py:4287)"
COMPUTING = f"{TRAIN};Linear.forward (/v/site-packages/torch/nn/modules/linear.py:134)"
WORKER = f"{TRAIN};_worker_loop (/v/site-packages/torch/utils/data/_utils/worker.py:350)"
IDLE_WORKER = f"{WORKER};{POLLING}"
COLLATING = f"{WORKER};collate (/job/data.py:12)"
