"""What an agent sends for a node with one idle GPU."""

from edge_agent.batching.batches import Batcher, Observation
from edge_agent.collector import DeviceReading, Tick
from rankwatch.v1.events_pb2 import Clock, Device, DeviceEvent
from rankwatch.v1.measures_pb2 import MEASURE_GPU_TEMPERATURE_CELSIUS

SECOND_NS = 10**9


def idle_node(start_utc_s, length_s, xid_at_s):
    batcher, batches = Batcher("idle"), []
    for second in range(length_s):
        start_ns, end_ns = second * SECOND_NS, (second + 1) * SECOND_NS
        gpu = DeviceReading(
            Device(id="GPU-1", kind="gpu"), {MEASURE_GPU_TEMPERATURE_CELSIUS: 30 + second / 8}
        )
        if second == xid_at_s:
            gpu.events.append(DeviceEvent(time_ns=start_ns, device_id="GPU-1", kind="xid", code=79))
        observation = Observation(Tick(start_ns, end_ns, {}, {"GPU-1": gpu}), {}, [])
        batches += batcher.batches(observation, Clock(utc_offset_ns=start_utc_s * SECOND_NS))
    return batches
