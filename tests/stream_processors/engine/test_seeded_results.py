"""Seeded jobs give the results that are on record, so that no refactoring changes a verdict unnoticed.

After a change that is meant to alter results, run this module with `python -m`, and review the JSON's diff.
"""

import json
from pathlib import Path

import pytest

from rankwatch.anomalies import to_dict
from stream_processors.simulator import Fault, Scenario
from stream_processors.simulator.runs import run, watch
from tests.stream_processors.engine.feeding import incidents, job_summaries

RECORDED = Path(__file__).with_name("seeded_results.json")


def job(fault, ranks=(5,), size=0.25, **scenario):
    faults = (Fault(fault, ranks, size, onset=40),) if fault else ()
    return Scenario(
        **{"seed": 16, "ranks": 16, "ranks_per_node": 4, "steps": 110, "faults": faults} | scenario
    )


JOBS = {
    "healthy": job(None, layout="fsdp", gc_chance=0.01, checkpoint_every=40),
    "slow GPU": job("slow_gpu", layout="tensor", timing="device", marks=False),
    "slow GPU, host times": job("slow_gpu", timing="enqueue"),
    "slow GPU, device times on demand": job("slow_gpu", timing="enqueue", device_times="looks", steps=150),
    "slow host": job("slow_host", timing="enqueue", host_sync="loss"),
    "slow host in a pipeline": job("slow_host", (1,), ranks_per_node=1, layout="pipeline", timing="enqueue"),
    "slow host with graphs": job("slow_host", timing="enqueue", graph_from=5),
    "slow link": job("slow_link", size=4.0, layout="data"),
    "slowdown": job("slowdown", (), 0.4, layout="expert"),
    "heavy stage": job(None, layout="pipeline", group_size=1, last_stage=0.5),
    "uneven work": job(None, layout="data", uneven=0.3),
    "hang": job("hang", layout="pipeline", stages=2),
    "stuck GPU": job("stuck_gpu", timing="enqueue", device_times="always"),
    "leak": job("leak", size=5e7, memory_every_s=1.0, steps=150),
    "fragmentation": job("fragmentation", size=1.5e8, memory_every_s=1.0, steps=150),
}


def results_of(scenario):
    results = watch(run(scenario))
    last = job_summaries(results)[-1]
    return {
        "anomalies": [to_dict(record) for record in incidents(results)],
        "job": {
            "state": last.state,
            "steps": last.steps,
            "timing": last.timing,
            "warnings": list(last.warnings),
        },
    }


@pytest.mark.parametrize("name", JOBS)
def test_a_seeded_job_gives_its_recorded_results(name):
    # Another processor may round the last digit of a figure differently.
    recorded = json.loads(RECORDED.read_text(), parse_float=lambda text: pytest.approx(float(text), rel=1e-3))
    assert results_of(JOBS[name]) == recorded[name]


if __name__ == "__main__":
    RECORDED.write_text(json.dumps({name: results_of(each) for name, each in JOBS.items()}, indent=1) + "\n")
