"""How often the Flight Recorder is read, when the probe asks once a second."""

import pytest

from edge_agent.probe.always_on.flight_recorder import next_dump_s


def seconds_with_a_dump(cost_at):
    due_s, taken = 0.0, []
    for now_s in range(1000, 2000):
        if now_s >= due_s:
            due_s = next_dump_s(due_s, now_s, *cost_at(now_s))
            taken.append(now_s)
    return taken


@pytest.mark.parametrize(
    ("cpu_s", "held_s", "dumps"), [(0.045, 0.03, 444), (0.01, 0.4, 125), (0.01, 0, 1000)]
)
def test_dumps_take_two_percent_of_a_core_and_five_of_the_gil_at_most(cpu_s, held_s, dumps):
    assert len(seconds_with_a_dump(lambda _: (cpu_s, held_s))) == pytest.approx(dumps, abs=6)


def test_one_dump_that_waits_for_a_core_leaves_no_gap():
    assert len(seconds_with_a_dump(lambda now_s: (0.01, 0.4 if now_s == 1500 else 0.01))) == 1000
