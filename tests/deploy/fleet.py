"""Simulated input with something for every panel: a straggler, a NaN, GPUs, sick nodes and requests."""

import asyncio
import contextlib
import random
import threading
import time

import numpy as np
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from rankwatch._internal.model.batches import FORMAT_VERSION
from rankwatch._internal.model.columns import pack_rows
from rankwatch.v1 import events_pb2 as events
from rankwatch.v1.measures_pb2 import Measure
from stream_processors.simulator import Fault, Scenario, run
from stream_processors.simulator.sending import send

# Quotes, a slash and brackets would break a query that did not escape them.
JOB = 'lab/llama "70b" (it\'s v1.2)'
SERVICE = "chat"
SLOW_RANK = 3
SLOW_NODE = "sim-0000"
_PAST_S = 70
_NS = 10**9

_OF_RANK = {
    "host_memory_bytes": 4e9,
    "cpu_used_ratio": 1,
    "gpu_memory_bytes": 6e10,
    "gpu_utilization_ratio": 0.9,
    "loss": 2.5,
    "loss_not_finite_ratio": 0,
    "data_wait_ratio": 0.01,
}
_OF_GPU = {
    "gpu_memory_bytes": 6e10,
    "gpu_utilization_ratio": 0.9,
    "gpu_sm_clock_hz": 1.98e9,
    "gpu_temperature_celsius": 60,
    "gpu_power_watts": 600,
    "gpu_ecc_corrected_total": 2,
}
_OF_PORT = {"nic_transmit_bytes_per_s": 2e10, "nic_receive_bytes_per_s": 2e10, "nic_errors_per_s": 0}


def _samples(subjects):
    rows = [
        (index, Measure.Value(f"MEASURE_{name.upper()}"), value)
        for index, figures in enumerate(subjects)
        for name, value in figures.items()
    ]
    return pack_rows(events.Samples, rows)


def _own_batch(node, like):
    """The batch that an agent sends for its node, beside that of a job."""
    batch = events.Batch(format_version=FORMAT_VERSION, node=node, stream_id=1, sequence=like.sequence)
    batch.MergeFrom(events.Batch(clock=like.clock, start_ns=like.start_ns, end_ns=like.end_ns))
    batch.layout.devices.add(id=f"GPU-{node}", kind="gpu")
    batch.layout.devices.add(id="mlx5_0:1", kind="nic")
    batch.device_samples.CopyFrom(_samples([_OF_GPU, _OF_PORT]))
    batch.collectors.add(name="dcgm", state=events.COLLECTOR_STATE_FAILED, detail="simulated")
    batch.spool.CopyFrom(events.SpoolDepth(batches=1, size_bytes=1000, limit_bytes=10**6))
    if like.sequence == _PAST_S // 2:
        # An Xid that a job's own bug raises, and that pages nobody.
        batch.device_events.add(time_ns=like.end_ns, device_id=f"GPU-{node}", kind="xid", code=31)
    return batch


def _batches(stop):
    fault = Fault("slow_gpu", ranks=(SLOW_RANK,), size=1.5, onset=30)
    simulated = run(Scenario(name=JOB, ranks=8, steps=1000, step_s=0.5, faults=(fault,)))
    for batch in simulated.batches(start_utc_s=int(time.time()) - _PAST_S):
        if stop.is_set():
            return
        batch.job.labels["namespace"] = "lab"
        batch.process_samples.CopyFrom(_samples([_OF_RANK] * len(batch.layout.processes)))
        yield from (batch, _own_batch(batch.node, batch))
        if batch.sequence == 0:
            silent = _own_batch("silent", batch)
            silent.clock.utc_offset_ns -= 100 * _NS
            yield silent


def _diverged_batches(stop):
    """A second job, which has restarted and whose loss is NaN. That pages nobody."""
    simulated = run(Scenario(name="diverged", ranks=2, steps=1000, step_s=0.5, restarts=(10,)))
    for batch in simulated.batches(start_utc_s=int(time.time()) - _PAST_S):
        if stop.is_set():
            return
        batch.process_samples.CopyFrom(_samples([{"loss_not_finite_ratio": 1}] * 2))
        yield batch


def _requests(chance, end_ns):
    """A second of requests that spend most of their time before the model."""
    export = ExportTraceServiceRequest()
    resource = export.resource_spans.add()
    resource.resource.attributes.add(key="service.name").value.string_value = SERVICE
    spans = resource.scope_spans.add().spans
    for number in range(10):
        trace, root = chance.randbytes(16), chance.randbytes(8)
        start, middle, end = (np.array([-100, -10, 0]) * 10**6 + end_ns - number * 10**8).tolist()
        status = Status(code=Status.STATUS_CODE_OK if number else Status.STATUS_CODE_ERROR)
        for name, times, more in (
            ("POST /chat", (start, end), {"span_id": root, "kind": Span.SPAN_KIND_SERVER, "status": status}),
            ("preprocess", (start, middle), {"span_id": chance.randbytes(8), "parent_span_id": root}),
            ("model", (middle, end), {"span_id": chance.randbytes(8), "parent_span_id": root}),
        ):
            spans.add(
                trace_id=trace, name=name, start_time_unix_nano=times[0], end_time_unix_nano=times[1], **more
            )
    return export.SerializeToString()


@contextlib.contextmanager
def feeding(gateway, otlp):
    """Send the last minute at once, and then go on in real time. `otlp` is an HTTP client."""
    stop = threading.Event()

    def send_requests():
        chance = random.Random(0)
        second = int(time.time()) - _PAST_S // 2
        while not stop.wait(max(second - time.time(), 0)):
            headers = {"Content-Type": "application/x-protobuf"}
            otlp.post(
                "/v1/traces", content=_requests(chance, second * _NS), headers=headers
            ).raise_for_status()
            second += 1

    threads = [
        threading.Thread(target=lambda: asyncio.run(send(_batches(stop), gateway))),
        threading.Thread(target=lambda: asyncio.run(send(_diverged_batches(stop), gateway))),
        threading.Thread(target=send_requests),
    ]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()
