import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_agent.collectors.overhead_budget import Governor, Load
from edge_agent.support.clock import NS_PER_S

BUDGET = 0.004
EPOCH_S = 1_800_000_123


def run(cost_ratio, seconds, start_s=EPOCH_S, step_s=0.1, governor=None):
    """Return the governor, and the seconds during which the uprobes were on."""
    governor = governor or Governor(BUDGET)
    attached = []
    for second in range(start_s, start_s + seconds):
        if governor.attached(second):
            # The first second goes to attaching.
            if attached and attached[-1] == second - 1:
                steps = int((second + 1) / step_s) - int(second / step_s)
                governor.observe(Load(NS_PER_S, cost_ratio * NS_PER_S, steps, steps))
            attached.append(second)
    return governor, attached


def test_inside_the_budget_the_probes_stay_on():
    governor, attached = run(0.0039, 600)
    assert len(attached) == 600
    assert not governor.shedding


@pytest.mark.parametrize("cost_ratio", [0.0041, 0.012, 0.05, 0.3])
def test_over_the_budget_the_average_cost_comes_back_inside_it(cost_ratio):
    governor, _ = run(cost_ratio, 300)
    _, attached = run(cost_ratio, 4096, EPOCH_S + 300, governor=governor)
    assert governor.shedding
    assert BUDGET / 3 < cost_ratio * len(attached) / 4096 <= BUDGET


@settings(max_examples=8)
@given(st.floats(0.005, 0.1), st.floats(1, 8), st.integers(0, 500))
def test_nodes_that_started_apart_and_cost_differently_still_share_their_windows(cost_ratio, times, later_s):
    settled_s = EPOCH_S + 1024
    lighter = {second for second in run(cost_ratio, 4096)[1] if second > settled_s}
    heavier = {
        second
        for second in run(cost_ratio * times, 4096 - later_s, EPOCH_S + later_s)[1]
        if second > settled_s
    }
    assert heavier and heavier <= lighter


@pytest.mark.parametrize("step_s", [0.05, 2, 15])
def test_a_window_holds_a_dozen_steps(step_s):
    governor, _ = run(0.02, 8192, step_s=step_s)
    assert governor.shedding
    assert governor.window_s >= 12 * step_s


def test_a_short_burst_sheds_nothing():
    governor = Governor(BUDGET)
    for cost_ratio in (0.02, 0, 0, 0):
        governor.observe(Load(NS_PER_S, cost_ratio * NS_PER_S, 10, 10))
        assert not governor.shedding


def test_a_job_that_calms_down_is_watched_throughout_again():
    governor, _ = run(0.05, 300)
    run(0.0001, 600, EPOCH_S + 300, governor=governor)
    assert not governor.shedding
