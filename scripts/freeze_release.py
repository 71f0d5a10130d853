"""Store what a release writes, as the fixtures of `tests/released/`.

    python scripts/freeze_release.py CHECKOUT tests/released/v2 [PART...]

CHECKOUT is the path of a checkout of the release, and all code that writes is imported from there. That
includes private modules, so use the version of this script that the release itself has.
Never run it again for a release that is already stored: those files stand for what users have on disk.
"""

# ruff: noqa: E402
import asyncio
import getpass
import gzip
import hashlib
import json
import lzma
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

if len(sys.argv) < 3:
    sys.exit(__doc__)
CHECKOUT, OUT = Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve()
HELPERS = Path(__file__).resolve().parents[1] / "tests" / "released"
sys.path.insert(0, str(CHECKOUT))
os.environ["PYTHONPATH"] = str(CHECKOUT)
os.chdir(CHECKOUT)

import httpx
import numpy as np
from prometheus_client import CollectorRegistry

from edge_agent.captures.orders.continuous import StackStore
from edge_agent.collector import JobIdentity, Rank
from edge_agent.kubernetes import watch
from edge_agent.kubernetes.pods import Metadata, Reference
from edge_agent.kubernetes.settings import KubernetesSettings
from edge_agent.transport.spool import Spool
from ingest_gateway.batches.stores import KafkaStore
from ingest_gateway.otlp.exports import KafkaSpanStore
from ingest_gateway.relay.topic import OrderTopic
from rankwatch._internal.model.batches import key_of
from rankwatch._internal.model.thresholds import ThresholdPolicy
from rankwatch._internal.net.grpc_channel import Endpoint
from rankwatch._internal.security.credentials import Credentials
from rankwatch.anomalies import Anomaly, to_dict
from rankwatch.client import Client
from rankwatch.v1.anomaly_pb2 import Diagnosis, Silence
from rankwatch.v1.capture_pb2 import Order
from rankwatch.v1.events_pb2 import DiagnosisNote, Envelope, Note
from rankwatch.v1.measures_pb2 import MEASURE_GPU_ALLOCATED_BYTES, MEASURE_GPU_MEMORY_BYTES
from sinks.delivery.encoding import decode, encode
from sinks.influx.line_protocol import lines_of
from sinks.kafka.results import TopicSink
from sinks.kafka.services import encode_window
from stream_processors.engine import Engine
from stream_processors.live import kafka_log
from stream_processors.live.meters import Meters
from stream_processors.live.partition import Partition
from stream_processors.simulator import Fault, Scenario, runs, simulate
from stream_processors.simulator.sending import send
from stream_processors.spans.counting import SpanCounter
from tests.receiver import Receiver
from tests.spans import served
from tests.stream_processors.engine.feeding import feed, records, utc_ns
from tests.stream_processors.engine.idle_node import idle_node

SMALL = Scenario(layout="data", ranks=4, ranks_per_node=2, step_s=2, batch_s=2, steps=110)
START_S = SMALL.start_utc_s
SLOW = Fault("slow_gpu", (1,), 0.4, 25)
STAGES = {"tokenize": 2, "worker/forward": 30}
RANKWATCH = [sys.executable, "-m", "rankwatch_cli"]
# The same program, but it writes the name ann for whoever calls it.
AS_ANN = """import pwd, runpy
pwd.getpwuid = lambda uid: pwd.struct_passwd(("ann", "", uid, uid, "", "/home/ann", ""))
runpy.run_module("rankwatch_cli", run_name="__main__")
"""
TRAINING = """import time, torch
model, kept = torch.nn.Linear(8, 8), []
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(600):
    model(torch.ones(4, 8)).sum().backward()
    optimizer.step()
    kept.append(torch.ones(1 << 18))
    time.sleep(0.1)
    print(flush=True)
"""


def save(name, content):
    path = OUT / name
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, bytes):
        content = json.dumps(content, indent=1).encode() + b"\n"
    path.write_bytes(lzma.compress(content) if path.suffix == ".xz" else content)


def job(name, *faults, **changes):
    return list(simulate(replace(SMALL, name=name, faults=faults, **changes)))


def notes_on(record):
    """Return a diagnosis of the record, a silence that ends 20 s after it, and one that was ended by hand."""
    frame = {"file": "train.py", "line": 42, "function": "augment"}
    told = Diagnosis(state="done", attempt=1, summary="It is augment.", ranks=record.ranks, location=frame)
    silence = Silence(id="s1", job=record.job, author="ann", reason="known")
    silence.expires_at.FromSeconds(record.updated_at.seconds + 20)
    ended = Silence(
        id="s2", kind=record.kind, expires_at={"seconds": START_S + 9999}, ended_at={"seconds": 1}
    )
    return [
        Note(link_prefix="http://console/anomalies/"),
        Note(diagnosis=DiagnosisNote(key=f"job/{record.job_id}", anomaly_id=record.id, diagnosis=told)),
        Note(silence=silence),
        Note(silence=ended),
    ]


def freeze_engine(_):
    """For each case: the checkpoints, the batches around them, and the records before and after."""
    slow, leak = replace(SLOW, until=75), Fault("leak", (2,), 8e6, 5)
    # Only buckets of a minute show this leak, and a replay is too short to fill six of them.
    leaking = job("leak", leak, steps=130, step_s=5, batch_s=5, memory_every_s=5)
    # From 512 ranks on, arrays are stored in pieces. Without noise, its batches compress well.
    wide = {"ranks": 512, "ranks_per_node": 256, "noise": 0, "spread": 0, "end_spread_s": 0}
    wide = job("wide", replace(leak, size=2e8, onset=1), steps=15, step_s=10, memory_every_s=10, **wide)
    for samples in (batch.process_samples for batch in wide):
        measure, value = np.frombuffer(samples.measure, np.uint16), np.frombuffer(samples.value).copy()
        value[measure == MEASURE_GPU_ALLOCATED_BYTES] = value[measure == MEASURE_GPU_MEMORY_BYTES] - 16e9
        samples.value = value.tobytes()
    runs._HUNG_S = 330
    cases = {
        "straggler": (job("straggler", slow, steps=95), 130),
        "silenced": (job("silenced", slow, steps=95), 130),
        "hang": (job("hang", Fault("hang", (3,), onset=20), step_s=1), 225),
        "slowdown": (job("slowdown", Fault("slowdown", (), 0.4, 40, 85)), 190),
        "network_fault": (job("network", Fault("slow_link", (2,), 6, 40, 85)), 190),
        "imbalance": (
            job("imbalance", layout="pipeline", stages=2, group_size=1, last_stage=0.6, steps=35),
            90,
        ),
        "gpu_fault": (idle_node(START_S, 1000, 5), 60),
        "memory_growth": (leaking, 540),
        "memory_floors": ([batch for batch in leaking if utc_ns(batch) < (START_S + 440) * 10**9], 410),
        "memory_wide": (wide, 115),
    }
    for name, (batches, at_s) in cases.items():
        cut = sum(utc_ns(batch) < (START_S + at_s) * 10**9 for batch in batches)
        engine, now_ns = Engine(), utc_ns(batches[cut - 1])
        before = records(feed(batches[:cut], engine, finish=False))
        if name == "silenced":
            latest = Anomaly.FromString(before[-1].SerializeToString())
            latest.updated_at.FromNanoseconds(now_ns)
            before += [
                record for note in notes_on(latest) for record in engine.apply_control_event(note, now_ns)
            ]
        keys = engine.keys()
        for index, key in enumerate(keys):
            save(f"engine/{name}/{index}.checkpoint", engine.checkpoint(key))
        from_ns = engine.replay_from_ns(key_of(batches[0]))
        replayed = [batch for batch in batches[:cut] if utc_ns(batch) >= from_ns]
        save(f"engine/{name}/batches.xz", Envelope(batches=replayed + batches[cut:]).SerializeToString())
        after = records(feed(batches[cut:], engine, finish=False))
        expected = {"keys": keys, "now_ns": now_ns, "replayed": len(replayed)}
        expected |= {"before": [to_dict(each) for each in before[-1:]], "after": list(map(to_dict, after))}
        save(f"engine/{name}/expected.json", expected)


def output_of(*command):
    return subprocess.check_output(list(map(str, command)))


def freeze_surface(_):
    save("surface.txt", output_of(sys.executable, HELPERS / "surface.py"))


def freeze_capture(work):
    """Capture a real process. Only the names of this machine are changed, and the checksums to match."""
    (work / "train.py").write_text(TRAINING)
    with subprocess.Popen([sys.executable, work / "train.py"], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            flags = "--types=cpu,gpu_kernel,memory", "--steps=3", f"--out={work / 'capture'}"
            output_of(*RANKWATCH, "capture", process.pid, *flags)
        finally:
            process.kill()
    names = {str(work): "/job", sys.prefix: "/venv", sys.base_prefix: "/usr", str(CHECKOUT): "/src"}
    names |= {f'"{socket.gethostname()}"': '"node-a"', f'"{getpass.getuser()}"': '"ann"'}

    def neutral(content):
        for name, other in names.items():
            content = content.replace(name.encode(), other.encode())
        return content

    shutil.rmtree(OUT / "capture", ignore_errors=True)
    manifest = json.loads(neutral((work / "capture" / "capture.json").read_bytes()))
    [rank] = manifest["ranks"]
    for file in rank["files"]:
        name = f"capture/{rank['folder']}/{file['name']}"
        content = (work / name).read_bytes()
        content = gzip.compress(neutral(gzip.decompress(content))) if name[-3:] == ".gz" else neutral(content)
        file.update(size_bytes=len(content), sha256=hashlib.sha256(content).hexdigest())
        save(name, content)
    manifest["size_bytes"] = sum(file["size_bytes"] for file in rank["files"])
    save("capture/capture.json", manifest)
    analysis = output_of(*RANKWATCH, "analyze", OUT / "capture", "--json")
    save("capture_analysis.json.xz", analysis.replace(f"{OUT}/".encode(), b""))


def freeze_agent(work):
    """The agent's own code writes its files. The sampler and the Kubernetes API are stand-ins."""
    spool, batches = Spool(work, 1 << 20), job("spooled", steps=3) + idle_node(START_S, 6, 5)
    for batch in batches:
        spool.append(batch.SerializeToString())
    spool.remove(2)
    spool.close()
    waiting = [each.SerializeToString() for each in batches[:1] + batches[2:]]
    save("agent/spool.json", [hashlib.sha256(data).hexdigest() for data in waiting])

    stacks = StackStore(work / "stacks.sqlite", 3600)
    rank = Rank(4242, 2**63 + 7, 3, JobIdentity("j1", "team/llama", 8, {"user": "ann"}), 1000, {"pod": "p"})
    with mock.patch("edge_agent.captures.orders.continuous.StackSampler") as sampler:
        sampler().take.return_value = {"main (train.py:9);load (data.py:4)": 7.5, "main (train.py:10)": 2.5}
        for second in (0, 10):
            stacks.follow([rank], (START_S + second) * 10**9)
        stacks.close((START_S + 20) * 10**9)

    asks = {"enabled": "true", "mode": "continuous", "types": "cpu,memory,disk"}
    asks = {f"rankwatch.io/profiling-{key}": value for key, value in asks.items()}
    pods = [Metadata("u1", "team", "llama-0", "1", {}, asks, [Reference("PyTorchJob", "llama", True)])]
    with mock.patch.object(watch, "Api") as api:
        api().list_pods.return_value = [*pods, Metadata("u2", "team", "bare")], "1"
        watching = watch.PodWatch(KubernetesSettings("", 0, work, work / "pods.json"), "node-a")
        time.sleep(0.5)
        watching.close()
    save("agent/pods.json", (work / "pods.json").read_bytes())
    for name in ("spool.sqlite", "stacks.sqlite"):
        save(f"agent/{name}.xz", (work / name).read_bytes())


async def topic_messages():
    """Return what the release's writers hand to a Kafka producer."""
    messages, producer, unused = [], mock.AsyncMock(), mock.Mock()

    async def record(topic, value, key=None, partition=None, headers=()):
        message = {"topic": topic, "key": key and key.decode(), "value": value and value.hex()}
        messages.append(message | {"headers": {name: text.decode() for name, text in headers}})
        return asyncio.ensure_future(asyncio.sleep(0))

    producer.send = producer.send_and_wait = record
    store, log = KafkaStore(producer), kafka_log.KafkaLog(0, None, producer, mock.AsyncMock(), unused)
    partition = Partition(
        log, TopicSink(producer, encode, unused), ThresholdPolicy(), Meters(CollectorRegistry())
    )
    batches = sorted(job("team/llama", SLOW, steps=50) + idle_node(START_S, 110, 5), key=utc_ns)
    for offset, batch in enumerate(batches):
        with mock.patch("time.time_ns", return_value=utc_ns(batch)):
            await store.store(key_of(batch), batch.SerializeToString())
        await partition.take(offset, bytes.fromhex(messages[-1]["value"]))
        # A second checkpoint deletes the chunks of the first. Small chunks make several of each.
        if offset in (len(batches) - 20, len(batches) - 10):
            with mock.patch.object(kafka_log, "CHUNK_BYTES", 1000):
                await partition.flush(final=True)
    await store.reject(b"not a batch", "the message is not a protobuf Batch")
    order = Order(format_version=1, id="o1", capture_id="c1", locate={"kind": "job", "name": "team/llama"})
    await OrderTopic(producer, "http://console").send(order)
    groups, counter = served(STAGES, count=12).groups(), SpanCounter("partition-0")
    await KafkaSpanStore(producer).store(groups)
    for offset, group in enumerate(groups):
        counter.take(offset, group.SerializeToString(), group.received_utc_ns)
    counter.settle_all()
    await TopicSink(producer, encode_window, unused).write(counter.results())
    return messages


def freeze_topics(_):
    messages = asyncio.run(topic_messages())
    save("topics/messages.json.xz", messages)
    ours = [each for each in messages if each["topic"] in ("rankwatch.anomalies", "rankwatch.summaries")]
    results = [decode(each["topic"], bytes.fromhex(each["value"])) for each in ours]
    save("topics/influx.json.xz", [line for result in results for line in lines_of(result) if line])


def use_up(grpc, http, hook):
    """Leave something in each file, and return the routes that show it."""
    start_s, client = int(time.time()) - 140, Client(http)

    def report(batches):
        asyncio.run(send(sorted(batches, key=utc_ns), Endpoint.parse(grpc, Credentials())))
        time.sleep(3)

    report(job("llama", SLOW, steps=52, start_utc_s=start_s))
    # The webhook has been notified of the straggler. Later notifications stay in its outbox.
    hook.status = 503
    report(idle_node(start_s, 140, 5))
    spans = served(STAGES, count=40, epoch_ns=(start_s + 100) * 10**9).message.SerializeToString()
    kind = {"Content-Type": "application/x-protobuf"}
    httpx.post(f"http://{http}/v1/traces", content=spans, headers=kind).raise_for_status()
    client.end_silence(client.silence("a mistake", 600, node="gpu-*", author="bob").id)
    client.silence("known", 7200, job="llama", author="ann")
    capture = client.upload_capture((OUT / "capture").glob("*/cpu.txt"), job="llama", note="before")
    # A baseline never expires.
    client.mark_baseline(capture.id)
    time.sleep(3)
    routes = [
        "jobs",
        "anomalies",
        "silences",
        "nodes",
        "fleet",
        "fleet/nodes",
        "fleet/nodes/idle/series?device=GPU-1",
    ]
    routes += [f"jobs/llama/{part}" for part in ("ranks", "ranks/1/series", "series", "heatmap")]
    routes += ["services", "services/api", "captures", "captures/log"]
    return routes + [f"anomalies/{each.id}/revisions" for each in client.anomalies()]


def freeze_up(work):
    """Run `rankwatch up` while InfluxDB is down. Then note what the release says after a restart."""
    data, grpc, http, down = work / "data", socket.socket(), socket.socket(), socket.socket()
    for each in (grpc, http, down):
        each.bind(("127.0.0.1", 0))
    addresses = [f"127.0.0.1:{each.getsockname()[1]}" for each in (grpc, http, down)]
    grpc.close()
    http.close()
    flags = [f"--grpc={addresses[0]}", f"--http={addresses[1]}", f"--influx=http://{addresses[2]}"]
    flags += ["--no-agent", f"--data-dir={data}", "--public-url=http://console"]
    command = [sys.executable, "-c", AS_ANN, "up", *flags]
    with down, Receiver() as hook:
        environment = os.environ | {"RANKWATCH_WEBHOOK_URL": hook.url, "HOME": str(work)}
        with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
            try:
                next(line for line in process.stderr if "serving" in line)
                routes = [f"/api/v1/{route}" for route in use_up(addresses[0], addresses[1], hook)]
            finally:
                process.terminate()
                process.communicate()
    shutil.rmtree(OUT / "up", ignore_errors=True)
    for path in data.rglob("*"):
        if path.is_file() and path.suffix != ".lock" and ".cache" not in path.parts:
            save(f"up/{path.relative_to(data)}.xz", path.read_bytes())
    now_ns = time.time_ns()
    said = json.loads(output_of(sys.executable, HELPERS / "restart.py", data, now_ns, *routes))
    save("routes.txt", "".join(f"{line}\n" for line in said.pop("routes")).encode())
    said["metrics"] = [line for line in said["metrics"] if re.match("rankwatch_(anomaly|node)_", line)]
    said["influx"] = said.pop("influx_at_start")
    save("up_answers.json.xz", said | {"now_ns": now_ns})


if __name__ == "__main__":
    for part in sys.argv[3:] or ("engine", "surface", "capture", "agent", "topics", "up"):
        with tempfile.TemporaryDirectory() as folder:
            globals()[f"freeze_{part}"](Path(folder))
    ours = {path.parent.name for path in CHECKOUT.glob("*/__init__.py")}
    for name, module in sys.modules.items():
        assert name not in ours or CHECKOUT in Path(module.__file__).parents, module
