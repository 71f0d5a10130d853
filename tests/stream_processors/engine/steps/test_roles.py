"""Roles, the order of stages and the length of a step come from communication alone."""

from dataclasses import replace

import numpy as np
import pytest

from rankwatch._internal.model.thresholds import Thresholds
from stream_processors.engine.ingest.topology import RankTable
from stream_processors.engine.state.job_state import JobState
from stream_processors.simulator import Scenario, run
from stream_processors.simulator.scenario import Schedule
from tests.stream_processors.engine.feeding import utc_ns


def followed(job):
    """Return the state after all of a simulated job's batches."""
    epoch_ns = job.scenario.start_utc_s * 10**9
    state, by_second = JobState(RankTable(), epoch_ns, Thresholds()), {}
    for batch in job.batches():
        by_second.setdefault(round((utc_ns(batch) - epoch_ns) / 1e9), []).append(batch)
    for now, batches in by_second.items():
        state.update(batches, now, final=False)
    return state


@pytest.mark.parametrize("stages", [2, 3, 4])
@pytest.mark.parametrize("schedule", Schedule)
@pytest.mark.parametrize(("timing", "marks"), [("blocking", False), ("device", True), ("enqueue", False)])
def test_stages_are_in_the_order_of_the_model_whatever_their_numbers(schedule, stages, timing, marks):
    shape = {"ranks": 2 * stages, "stages": stages, "group_size": 1, "schedule": schedule, "last_stage": 0.6}
    job = run(
        Scenario(stages, layout="pipeline", timing=timing, marks=marks, shuffled=True, steps=12, **shape)
    )
    state = followed(job)
    found = [list(state.topology.numbers(stage)) for stage in state.steps.roles.stages]
    assert found == np.sort(job.scenario.numbers().reshape(stages, -1)).tolist()
    assert state.steps.window.step_time() == pytest.approx(np.diff(job.step_starts).mean(), rel=0.05)


@pytest.mark.parametrize("seed", range(6))
def test_a_rank_that_saves_every_few_steps_does_not_set_their_length(seed):
    job = run(Scenario(seed, layout="data", ranks=2, steps=60, step_s=0.1, checkpoint_every=5, marks=False))
    assert followed(job).steps.window.step_time() == pytest.approx(0.11, rel=0.1)


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe", "v_shaped"])
def test_the_ends_of_a_pipeline_are_no_peers_when_the_stages_between_have_no_agent(schedule):
    shape = {"ranks_per_node": 2, "group_size": 1, "schedule": schedule, "uncovered_nodes": (1, 2)}
    job = run(Scenario(layout="pipeline", steps=12, shuffled=True, **shape))
    # As torch does for sends that are not batched, give each pair a group of its own.
    table, groups = job.recording.operations, job.recording.operations.groups
    pair = len(groups) + 8 * np.minimum(table.rank, table.peer) + np.maximum(table.rank, table.peer)
    names = (*groups, *(f"pair {number}" for number in range(64)))
    table = replace(table, group=np.where(table.peer >= 0, pair, table.group), groups=names)
    state = followed(replace(job, recording=replace(job.recording, operations=table)))
    found = [list(state.topology.numbers(stage)) for stage in state.steps.roles.stages]
    assert found == np.sort(job.scenario.numbers().reshape(4, 2))[[0, 3]].tolist()
