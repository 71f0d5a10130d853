import gzip
import json
import random
from collections import defaultdict

import pytest

from tests.profile_analysis.made import ALL_REDUCE, GEMM, MadeTrace, kinds


def dlrm_with(data, folder, change):
    """Copy the eight traces, with `change(rank, event)` applied to each event."""
    for path in (data / "kineto_dlrm_8rank_v100").glob("*.gz"):
        trace = json.loads(gzip.decompress(path.read_bytes()))
        for event in trace["traceEvents"]:
            change(trace["distributedInfo"]["rank"], event)
        (folder / path.stem).write_text(json.dumps(trace))
    return folder


@pytest.mark.parametrize("seed", [1, 2])
def test_clock_offsets_of_up_to_a_second_are_removed(data, analyze, tmp_path, seed):
    generator = random.Random(seed)
    offsets = [generator.randint(-(10**6), 10**6) for _ in range(8)]
    dlrm_with(data, tmp_path, lambda rank, event: event.update(ts=event["ts"] + offsets[rank]))
    document = analyze(tmp_path, "--perfetto", tmp_path / "merged.json.gz")
    found = {clock["node"]: clock["offset_s"] * 1e6 for clock in document["clocks"]}
    assert found == pytest.approx({f"rank-{rank}": offsets[rank] - offsets[0] for rank in range(8)}, abs=50)
    assert document["anomalies"] == []

    events = json.loads(gzip.decompress((tmp_path / "merged.json.gz").read_bytes()))["traceEvents"]
    processes = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    ends, flows = defaultdict(list), defaultdict(set)
    for event in events:
        assert type(event["pid"]) is type(event["tid"]) is int and event["ts"] >= 0
        if event["name"].startswith("ncclKernel"):
            ends[processes[event["pid"]]].append(event["ts"] + event["dur"])
            assert "grid" in event["args"]
        elif event["ph"] in "sf":
            flows[event["id"]].add(processes[event["pid"]].split()[1])
    assert sorted(ends) == [f"rank {rank} GPU {rank}" for rank in range(8)]
    spreads = [max(same) - min(same) for same in zip(*map(sorted, ends.values()), strict=True)]
    assert len(spreads) == 8 and max(spreads) < 50
    assert flows and all(len(ranks) == 1 for ranks in flows.values())
    assert len(analyze(tmp_path)["ranks"]) == 8, "the merged trace must not be read as a ninth"


def other_operations(rank, event):
    if rank == 3:
        event["name"] = event["name"].replace("nccl:all_to_all", "nccl:all_gather")


def other_times(rank, event):
    # The same operations, from a run whose clock cannot be made to fit.
    if rank % 2 and event["ph"] == "X" and event["cat"] != "Trace":
        event["ts"] += 3 * (event["ts"] - 1694128201400000)


@pytest.mark.parametrize("change", [other_operations, other_times])
def test_ranks_that_cannot_be_matched_get_a_warning_and_no_verdict(data, analyze, tmp_path, change):
    document = analyze(dlrm_with(data, tmp_path, change))
    assert any("cannot be matched" in warning for warning in document["warnings"])
    assert document["anomalies"] == document["clocks"] == []
    assert "straggler" not in kinds(document) and len(document["ranks"]) == 8


def made_job(folder, slow_rank, first_step=0, waits_for_data=False):
    for rank in range(4):
        trace = MadeTrace(distributedInfo={"rank": rank, "world_size": 4})
        work_us, longest_us = 15_000 if rank == slow_rank else 10_000, 10_000 if slow_rank is None else 15_000
        for number in range(first_step, first_step + 30):
            start = number * (longest_us + 500) + rank * 123_456
            trace.step(number, start, longest_us + 500)
            loading_us = (work_us - 10_000) * waits_for_data
            if loading_us:
                trace.host("enumerate(DataLoader)#__next__", start, loading_us, "user_annotation")
            trace.kernel(GEMM, start + 10 + loading_us, work_us - loading_us)
            note = {
                "Collective name": "allreduce",
                "Process Group Name": "0",
                "In msg nelems": 99,
                "dtype": "Float",
            }
            trace.kernel(
                ALL_REDUCE,
                start + 10 + work_us,
                longest_us - work_us + 480,
                "c10d::allreduce_",
                start + 20 + loading_us,
                stream=20,
                **note,
            )
        trace.save(folder / f"{rank}.{first_step}.json")


def test_a_rank_that_waits_for_its_data_gets_no_advice_about_gpu_clocks(analyze, tmp_path):
    made_job(tmp_path, slow_rank=2, waits_for_data=True)
    [advice] = next(each for each in analyze(tmp_path)["findings"] if each["kind"] == "straggler")["advice"]
    assert advice.startswith("The delay is on the host of rank 2. The GPU waits for the data loader")


def test_a_slow_gpu_is_blamed_and_its_cost_is_not_counted_twice(analyze, tmp_path):
    made_job(tmp_path, slow_rank=2)
    document = analyze(tmp_path)
    assert [(one["kind"], one["ranks"]) for one in document["anomalies"]] == [("straggler", [2])]
    assert kinds(document) == ["straggler"]
    assert document["findings"][0]["max_gain_us"] == pytest.approx(30 * 5000)


def test_two_profiling_cycles_of_a_healthy_job_are_aligned_apart(analyze, tmp_path):
    made_job(tmp_path, slow_rank=None)
    made_job(tmp_path, slow_rank=None, first_step=500)
    document = analyze(tmp_path)
    assert document["findings"] == document["anomalies"] == document["warnings"] == []
    assert [clock["offset_s"] for clock in document["clocks"]] == pytest.approx(
        [0, 0.123456, 0.246912, 0.370368] * 2, abs=2e-6
    )


@pytest.mark.live
@pytest.mark.quiet
def test_the_slow_rank_of_a_real_gloo_job_is_blamed(recorded, analyze):
    document = analyze(recorded / "ddp")
    assert [one["ranks"] for one in document["anomalies"] if one["kind"] == "straggler"] == [[1]]
    assert "straggler" in kinds(document)
    first, slow, _ = document["ranks"]
    assert first["comm_us"] > slow["comm_us"] and len(slow["steps"]) == 30
