"""Store what a release writes, as the fixtures of `tests/released/`.

    python scripts/freeze_release.py CHECKOUT tests/released/v2 [PART...]

CHECKOUT is the path of a checkout of the release, and all code that writes is imported from there. That
includes private modules, so the imports below may need to follow them for a later release.
Never run it again for a release that is already stored: those files stand for what users have on disk.
"""

# ruff: noqa: E402
import json
import lzma
import os
import sys
from dataclasses import replace
from pathlib import Path

if len(sys.argv) < 3:
    sys.exit(__doc__)
CHECKOUT, OUT = Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve()
sys.path.insert(0, str(CHECKOUT))
os.environ["PYTHONPATH"] = str(CHECKOUT)
os.chdir(CHECKOUT)

import numpy as np

from rankwatch._batches import key_of
from rankwatch.anomalies import Anomaly, to_dict
from rankwatch.v1.anomaly_pb2 import Diagnosis, Silence
from rankwatch.v1.events_pb2 import DiagnosisNote, Envelope, Note
from rankwatch.v1.measures_pb2 import MEASURE_GPU_ALLOCATED_BYTES, MEASURE_GPU_MEMORY_BYTES
from stream_processors.engine import Engine
from stream_processors.simulator import Fault, Scenario, runs, simulate
from tests.stream_processors.engine.feeding import feed, records, utc_ns
from tests.stream_processors.engine.idle_node import idle_node

SMALL = Scenario(layout="data", ranks=4, ranks_per_node=2, step_s=2, batch_s=2, steps=110)
START_S = SMALL.start_utc_s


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


def freeze_engine():
    """For each case: the checkpoints, the batches around them, and the records before and after."""
    slow, leak = Fault("slow_gpu", (1,), 0.4, 25, 75), Fault("leak", (2,), 8e6, 5)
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
            before += [record for note in notes_on(latest) for record in engine.note(note, now_ns)]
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


PARTS = {"engine": freeze_engine}

if __name__ == "__main__":
    for part in sys.argv[3:] or PARTS:
        PARTS[part]()
    ours = {path.parent.name for path in CHECKOUT.glob("*/__init__.py")}
    for name, module in sys.modules.items():
        assert name not in ours or CHECKOUT in Path(module.__file__).parents, module
