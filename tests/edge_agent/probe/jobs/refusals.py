"""Prints what the probe does with builds of torch that the timed GPU is not, and who asks the allocator."""

import json
import pickle
import threading
import time
from unittest import mock

import torch
import torch.distributed as dist

from edge_agent.probe.always_on.flight_recorder import FlightRecorder
from edge_agent.probe.support.cuda_readings import Allocator

dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
tensor, native, seen = torch.zeros(8, device="cuda"), torch._C._distributed_c10d, {}
real_dump = native._dump_nccl_trace


def with_communicators(*arguments):
    return pickle.dumps(pickle.loads(real_dump(*arguments)) | {"nccl_comm_state": {"0": {}}})


for build, hip, dump in (
    ("cuda", None, real_dump),
    ("rocm", "6.4", real_dump),
    ("ncclx", None, with_communicators),
):
    with (
        mock.patch.object(torch.version, "hip", hip),
        mock.patch.object(native, "_dump_nccl_trace", side_effect=dump) as asked,
    ):
        recorder = FlightRecorder(torch)
        for _ in range(3):
            dist.all_reduce(tensor)
            recorder.read(is_last=True)
        seen[build] = {"calls": asked.call_count, "dumps": recorder.dumps, "refusal": recorder.refusal()}
        recorder.close()

allocator, askers, real_stats = Allocator(torch), [], torch.cuda.memory_stats_as_nested_dict


def stats(device):
    askers.append(threading.current_thread().name)
    return real_stats(device)


with mock.patch.object(torch.cuda, "memory_stats_as_nested_dict", stats):
    allocator.observe(0)
    # The next reading is due by then.
    time.sleep(1)
    probe = threading.Thread(target=lambda: seen.update(gauges=allocator.take()))
    probe.start()
    probe.join()
print("seen", json.dumps(seen | {"askers": askers}))
dist.destroy_process_group()
