"""The simulator's pipeline schedules do the same work, with the idle time that each is known for."""

import numpy as np
import pytest

from rankwatch.v1.events_pb2 import Op
from stream_processors.simulator import Scenario, run
from stream_processors.simulator.scenario import Schedule

EVEN = {"layout": "pipeline", "group_size": 1, "steps": 2, "noise": 0, "spread": 0, "last_stage": 0}


@pytest.mark.parametrize("stages", [1, 2, 3, 8])
@pytest.mark.parametrize("schedule", Schedule)
def test_every_stage_does_a_whole_step_and_receives_in_the_order_of_sending(schedule, stages):
    job = run(Scenario(schedule=schedule, ranks=2 * stages, stages=stages, ranks_per_node=16, **EVEN))
    assert job.work == pytest.approx(1)
    table = job.recording.operations
    sent, received = (
        {(one[row], other[row], table.seq[row]): table.end_ns[row] for row in np.flatnonzero(table.op == op)}
        for op, one, other in ((Op.OP_SEND, table.rank, table.peer), (Op.OP_RECV, table.peer, table.rank))
    )
    assert sent.keys() == received.keys()
    assert all(sent[message] < received[message] for message in sent)


@pytest.mark.parametrize(("schedule", "idle"), [("1f1b", 3 / 8), ("gpipe", 3 / 8), ("interleaved", 3 / 16)])
def test_the_bubble_is_as_in_the_megatron_paper(schedule, idle):
    job = run(Scenario(schedule=schedule, ranks=4, stages=4, **EVEN))
    assert job.step_starts[1] == pytest.approx(1 + 0.96 * idle, rel=0.04)
