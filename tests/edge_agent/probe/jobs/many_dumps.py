"""Reads a full Flight Recorder 30 times, and says how many collections of each generation that caused."""

import gc

import torch
import torch.distributed as dist

from edge_agent.probe.always_on.flight_recorder import FlightRecorder

dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
dist.group.WORLD._enable_collectives_timing()
recorder, tensor = FlightRecorder(torch), torch.zeros(8, device="cuda")
recorder.read()
for _ in range(2000):
    dist.all_reduce(tensor)
gc.collect()
thresholds, before = gc.get_threshold(), gc.get_stats()
for _ in range(30):
    dist.all_reduce(tensor)
    record = recorder.read(is_last=True)
middle, full = (gc.get_stats()[age]["collections"] - before[age]["collections"] for age in (1, 2))
print(f"dumps={recorder.dumps} timed={len(record.timed)} middle={middle} full={full}")
assert gc.get_threshold() == thresholds
# Some jobs switch the collector off this way.
gc.set_threshold(2**31 - 1)
dist.all_reduce(tensor)
assert recorder.read(is_last=True) is not record
dist.destroy_process_group()
