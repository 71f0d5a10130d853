"""Reserved memory that grows while allocated memory does not is fragmentation, and never a leak."""

import functools
import gzip
import json
import pickle

import numpy as np
import pytest

from rankwatch._internal.io.pickles import load_pickle
from rankwatch._internal.model.thresholds import Thresholds
from stream_processors.engine.detectors.memory.floors import Floors, Notes
from stream_processors.engine.detectors.memory.growth import gpu_cause
from stream_processors.engine.detectors.memory.tracks import Tracks
from tests.profile_analysis.made import MIB, kinds

SNAPSHOTS = "magma27", "medium_512_inference", "medium_512_training"
SECONDS = np.arange(2400)
RESERVED_GROWTH = {
    "smooth": 4 * MIB * np.maximum(SECONDS - 200, 0),
    "in segments": 20 * MIB * (np.maximum(SECONDS - 200, 0) // 7),
    "in tall stairs": 512 * MIB * (np.maximum(SECONDS - 200, 0) // 120),
}


def snapshot_path(data, name):
    return data / "memory_snapshots" / f"{name}_memory_snapshot.pickle.gz"


@functools.cache
def read(data, name):
    return load_pickle(gzip.decompress(snapshot_path(data, name).read_bytes()), name)


def allocated_over_time(snapshot):
    """The snapshot's own history, from its first event to its last."""
    sign = {"alloc": 1, "free_completed": -1}
    changes = np.cumsum(
        [sign.get(event["action"], 0) * event["size"] for event in snapshot["device_traces"][0]]
    )
    return changes - changes[-1] + sum(segment["allocated_size"] for segment in snapshot["segments"])


@pytest.mark.parametrize("name", SNAPSHOTS)
def test_the_cache_of_a_healthy_job_is_neither(analyze, data, name):
    """magma27 has ten times as much reserved as allocated, and uses nearly all of it at its peak."""
    assert kinds(analyze(snapshot_path(data, name))) == []


@pytest.mark.parametrize("name", SNAPSHOTS)
def test_real_tensors_spread_over_more_segments_are_fragmentation(analyze, data, name, tmp_path):
    """Simulated: each segment that holds a tensor is three times as large, and the tensors are the same."""
    snapshot = read(data, name)
    segments = [dict(segment) for segment in snapshot["segments"]]
    for segment in (each for each in segments if each["allocated_size"]):
        spare = {"size": 2 * segment["total_size"], "state": "inactive", "frames": []}
        segment |= {"total_size": 3 * segment["total_size"], "blocks": [*segment["blocks"], spare]}
    (path := tmp_path / "spread.pickle").write_bytes(pickle.dumps(snapshot | {"segments": segments}))
    [finding] = analyze(path)["findings"]
    assert finding["kind"] == "fragmentation" and "PYTORCH_CUDA_ALLOC_CONF" in finding["advice"][0]


@pytest.mark.parametrize(("name", "shape"), list(zip(SNAPSHOTS, reversed(RESERVED_GROWTH), strict=True)))
def test_reserved_memory_that_grows_over_real_allocations(cli, data, name, tmp_path, shape):
    """The allocations are the snapshot's, sampled at random moments. The growth is simulated."""
    snapshot = read(data, name)
    reserved = sum(segment["total_size"] for segment in snapshot["segments"]) + RESERVED_GROWTH[shape]
    allocated = np.random.default_rng(0).choice(allocated_over_time(snapshot), len(SECONDS))
    rows = np.column_stack([1_780_000_000 + SECONDS, reserved, allocated, np.full(len(SECONDS), 80 << 30)])
    header = "time_s,used_bytes,allocated_bytes,total_bytes"
    np.savetxt(path := tmp_path / "memory.csv", rows, "%d", ",", header=header, comments="")
    [anomaly] = json.loads(cli("replay", "--json", path)[1])["anomalies"]
    assert (anomaly["kind"], anomaly["cause"]) == ("memory_growth", "fragmentation")
    assert any("PYTORCH_CUDA_ALLOC_CONF" in advice for advice in anomaly["advice"])


def test_the_swing_of_a_training_step_never_passes_for_a_leak(data):
    """Every verdict on 40 ranks, of which a replay shows only the last. Allocations swing by 7 GB."""
    ranks, chance, history = (
        np.arange(40),
        np.random.default_rng(0),
        allocated_over_time(read(data, SNAPSHOTS[2])),
    )
    used, allocated, all_notes, causes = Floors.empty(0), Floors.empty(0), (Notes(), Notes()), set()
    tracks, limits = Tracks({"gpu_allocated_bytes": allocated}), Thresholds()
    for second in range(0, 1200, 10):
        readings = history.max() + RESERVED_GROWTH["smooth"][second], chance.choice(history, (10, 40)).min(0)
        for floors, notes, values in zip((used, allocated), all_notes, readings, strict=True):
            floors.grow(len(ranks))
            notes.grow(len(ranks))
            floors.advance(
                notes, second, limits, limits.gpu_growth_bytes, settled=True, stepping_since=np.inf
            )
            floors.add(notes, values, values, 10)
        causes |= {gpu_cause(tracks, used, rank, "")[0] for rank in ranks[used.horizon >= 0]}
    assert "fragmentation" in causes and "leak" not in causes
