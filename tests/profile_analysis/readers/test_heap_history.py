"""Which patterns of memory use are called leaks, and what a capture's folder may hold."""

import json

import numpy as np
import pytest

MIB = 1 << 20
STEADY = list(range(11))


def write(path, held_mib, *, older_mib=None, busy_s=None, by_steps=False, resident_mib=None, **fields):
    rows = range(len(held_mib))
    snapshots = [
        {
            "time_ns": row * 10**9,
            "busy_ns": int((busy_s or rows)[row] * 1e9),
            "step": row if by_steps else None,
            "reserved_bytes": (resident_mib or held_mib)[row] * MIB,
            "held": [
                [0, (older_mib[row] if older_mib else 50) * MIB, 9],
                [1, held_mib[row] * MIB, held_mib[row]],
            ],
        }
        for row in rows
    ]
    stacks = [[], [["app.py", 7, "handle"]]]
    document = {"format": "rankwatch.memory", "version": 1, "device": "host", "stacks": stacks}
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(document | {"censuses": snapshots} | fields))
    return path


def is_leak(document):
    return [finding["kind"] for finding in document["findings"]] == ["leak"]


@pytest.mark.parametrize(
    ("held_mib", "options", "expected"),
    [
        pytest.param(STEADY, {}, True, id="steady"),
        pytest.param(STEADY, {"by_steps": True}, True, id="steady by steps"),
        pytest.param([0, 6, 23], {}, True, id="three snapshots"),
        pytest.param([0] * 20 + [1, 2, 3, 4], {}, True, id="begun late"),
        pytest.param([0, 1, 2, 3, 4] + [4] * 6, {"busy_s": [0, 1, 2, 3, 4] + [4] * 6}, True, id="then idle"),
        pytest.param([0, 1, 2, 3, 4] + [4] * 6, {}, False, id="a cache that has filled"),
        pytest.param([0] + [900] * 10, {}, False, id="a pool reserved once"),
        pytest.param([0, 30, 0, 25, 0, 0, 0, 5, 10, 20, 30], {}, False, id="requests in flight"),
        pytest.param(STEADY, {"older_mib": [50 - n for n in STEADY]}, False, id="a queue of fixed length"),
    ],
)
def test_what_is_a_leak(tmp_path, analyze, held_mib, options, expected):
    assert is_leak(analyze(write(tmp_path / "memory.json", held_mib, **options))) == expected


def test_blocks_that_come_and_go_are_never_a_leak(tmp_path, analyze):
    random = np.random.default_rng(0)
    for number in range(100):
        write(tmp_path / f"pid{number}/memory.json", random.integers(0, 40, 11).tolist())
    assert analyze(tmp_path)["findings"] == []


def test_a_request_caught_in_flight_is_no_growth(tmp_path, analyze):
    assert analyze(write(tmp_path / "memory.json", [0] * 10 + [80]))["memory"][0]["growth"] == []


def test_a_leak_comes_before_a_pool_that_was_reserved_at_start(tmp_path, analyze):
    path = write(tmp_path / "memory.json", STEADY, older_mib=[0] + [900] * 10)
    assert [row["bytes"] for row in analyze(path)["memory"][0]["growth"]] == [10 * MIB]


def test_ranks_come_from_folders_and_the_one_that_grows_comes_first(tmp_path, analyze):
    write(tmp_path / "rank-0/memory.host.json", [0] * 11)
    write(tmp_path / "rank12-pid77.2/memory.host.json", STEADY)
    manifest = {"format": "rankwatch.capture", "version": 1, "warnings": ["No agent found rank 3."]}
    (tmp_path / "capture.json").write_text(json.dumps(manifest))
    document = analyze(tmp_path)
    assert [pool["rank"] for pool in document["memory"]] == [12, 0]
    assert document["findings"][0]["evidence"]["bytes_per_s"] == MIB
    assert document["warnings"] == manifest["warnings"]


def test_growth_that_has_no_stack_is_not_passed_over(tmp_path, analyze):
    path = write(tmp_path / "memory.json", [0] * 11, resident_mib=[100 * n for n in STEADY])
    assert "grew by 1.05 GB, and only 0 B" in analyze(path)["warnings"][0]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"version": 2}, "reads up to 1: upgrade"),
        ({"censuses": []}, "no heap snapshot"),
        ({"stacks": []}, "no stack 0"),
    ],
)
def test_a_damaged_history_is_refused(tmp_path, cli, fields, words):
    status, _, error = cli("analyze", write(tmp_path / "memory.json", STEADY, **fields))
    assert status == 2
    assert words in error
