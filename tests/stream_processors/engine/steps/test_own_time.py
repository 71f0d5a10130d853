"""A rank's own time exceeds its peers' by as much as its work does, in every layout."""

import numpy as np
import pytest

from stream_processors.simulator import Fault, Scenario, run
from stream_processors.simulator.scenario import Schedule
from tests.stream_processors.engine.feeding import judged
from tests.stream_processors.engine.steps.test_roles import followed

LAYOUTS = {
    **{layout: {"layout": layout} for layout in ("ddp", "fsdp", "tensor", "expert")},
    **{f"deep {layout}": {"layout": layout, "layers": 16} for layout in ("ddp", "fsdp")},
    **{f"{layout} and tensor": {"layout": layout, "tensor_groups": True} for layout in ("ddp", "fsdp")},
    **{schedule: {"layout": "pipeline", "stages": 2, "schedule": schedule} for schedule in Schedule},
}


def excess(times, peers):
    return np.median(times[-16:, 3] / np.median(times[-16:, peers], axis=1)) - 1


@pytest.mark.parametrize("size", [0.05, 0.12])
@pytest.mark.parametrize("marks", [True, False])
@pytest.mark.parametrize("timing", ["blocking", "device"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_excess_is_that_of_the_work(layout, timing, marks, size):
    faults = (Fault("slow_gpu", (3,), size),)
    job = run(
        Scenario(
            steps=32, step_s=0.25, batch_s=2, timing=timing, marks=marks, faults=faults, **LAYOUTS[layout]
        )
    )
    steps = followed(job).steps
    peers = steps.roles.peers(np.array([3]))
    assert excess(steps.window["own"], peers) == pytest.approx(excess(job.work[:-1], peers), abs=0.01)
    assert steps.knows_waits
    assert steps.overlapped.any() == (LAYOUTS[layout]["layout"] in ("ddp", "fsdp"))


@pytest.mark.parametrize(("layout", "kind", "size"), [("ddp", "slow_host", 0.2), ("fsdp", "slow_gpu", 0.08)])
def test_the_stated_excess_is_right_where_peers_are_held_back(layout, kind, size):
    faults = (Fault(kind, (3,), size, 25),)
    (found,) = judged(layout=layout, layers=24, timing="device", steps=70, step_s=0.3, faults=faults)
    assert found.evidence["excess_ratio"] == pytest.approx(size, rel=0.2)
