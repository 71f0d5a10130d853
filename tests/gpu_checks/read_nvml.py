"""Print as JSON what the agent's NVML reader gives, and the longest time that each of its calls took."""

import json
import sys
import time
from contextlib import closing

from edge_agent.collectors.gpu.nvml_driver import NvmlDriver
from edge_agent.collectors.sampling import ReadSchedule
from rankwatch._internal.model.columns import MEASURE_NAMES

started, call_ms = {}, {}


def time_calls(frame, event, _):
    name = frame.f_code.co_name
    if name.startswith("nvml") and event == "call":
        started[name] = time.perf_counter()
    elif name.startswith("nvml") and event == "return":
        call_ms[name] = max(call_ms.get(name, 0), (time.perf_counter() - started[name]) * 1000)


with closing(NvmlDriver(ReadSchedule(0, 1))) as driver:
    sys.setprofile(time_calls)
    driver.read(time.monotonic_ns())
    # Rates need a second reading.
    time.sleep(1)
    snapshot = driver.read(time.monotonic_ns())
    sys.setprofile(None)
devices = {
    uuid: {
        "model": reading.device.model,
        "processes": snapshot.processes[uuid],
        "samples": {MEASURE_NAMES[measure]: value for measure, value in reading.samples.items()},
    }
    for uuid, reading in snapshot.devices.items()
}
print(json.dumps({"devices": devices, "call_ms": call_ms}))
