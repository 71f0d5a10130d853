import pytest

from stream_processors.engine.steps import segmenter
from stream_processors.simulator import Fault, Scenario, simulate
from tests.stream_processors.engine.feeding import feed, incidents, verdicts


@pytest.mark.parametrize("layout", ["ddp", "pipeline"])
def test_leaving_out_the_operations_of_later_steps_changes_no_result(layout, monkeypatch):
    job = Scenario(layout=layout, ranks=16, steps=45, faults=(Fault("slow_gpu", (11,), 0.3, 25),))
    batches, results = list(simulate(job)), []
    for ratio in (0, 1):
        monkeypatch.setattr(segmenter, "_AHEAD_RATIO", ratio)
        results.append(feed(batches))
    assert verdicts(incidents(results[0])) == [("straggler", [11])]
    assert results[0] == results[1]
