"""A gloo job that ends as it is told: write a fault and a rank, such as "raise 1", in the file FOLDER/fault.

Each rank notes its PID in FOLDER/pid-RANK once it has made some steps.
"""

import ctypes
import os
import resource
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

FOLDER = Path(sys.argv[1])
RANK = int(os.environ["RANK"])
stop_requests = []


def suffer(fault):
    if fault == "raise":
        raise ValueError("this batch is damaged")
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "segfault":
        ctypes.string_at(0)
    kept = []
    while fault == "allocate":
        kept.append(b"x" * 50_000_000)


def train():
    for step in range(10**9):
        time.sleep(0.05)
        words = (FOLDER / "fault").read_text().split()
        if words[1:] in ([str(RANK)], ["all"]) and step > 20:
            # The ranks of a later attempt must not meet it again. With "all", each rank must read it.
            if words[1] != "all":
                (FOLDER / "fault").write_text("")
            suffer(words[0])
        flags = torch.tensor([words == ["finish"], bool(stop_requests)], dtype=torch.int32)
        dist.all_reduce(flags)
        if step == 20:
            (FOLDER / f"pid-{RANK}").write_text(str(os.getpid()))
        if flags.any():
            # Rank 0 saves the model.
            time.sleep(3 if RANK == 0 else 0)
            return int(flags[1] > 0)
    return 0


resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
if "--handle-signals" in sys.argv:
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _: stop_requests.append(number))
# In torchrun's own store, a restarted rank can read its peer's old address.
store = f"file://{FOLDER}/store-{os.environ['TORCHELASTIC_RESTART_COUNT']}"
dist.init_process_group("gloo", store, rank=RANK, world_size=int(os.environ["WORLD_SIZE"]))
try:
    sys.exit(train())
finally:
    # The peers notice this long before the process has ended.
    dist.destroy_process_group()
