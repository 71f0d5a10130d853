import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from edge_agent.batching.thinning import MAX_OPERATIONS_PER_S, thin


def operations(first, count, length_ns=30):
    seq = np.arange(first, first + count)
    return {
        "op": np.ones(count, np.uint8),
        "seq": seq,
        "start_ns": 100 * seq,
        "end_ns": 100 * seq + length_ns,
    }


def inside_ns(kept):
    return int((kept["end_ns"] - kept["start_ns"]).sum() + np.sum(kept.get("folded_ns", 0)))


def test_a_quiet_group_is_left_whole():
    rows = operations(0, MAX_OPERATIONS_PER_S)
    assert thin("0", rows, 1, 0) == (rows, 0)


@given(st.integers(0, 1 << 39), st.integers(300, 5000), st.integers(0, 3000))
def test_a_busier_rank_keeps_a_subset_of_what_its_peer_keeps(first, count, more):
    peer = thin("tp", operations(first, count), 1, 0)[0]["seq"]
    busier = thin("tp", operations(first, count + more), 1, 0)[0]["seq"]
    assert set(busier[busier < first + count]) <= set(peer)
    assert MAX_OPERATIONS_PER_S / 4 < len(peer) < MAX_OPERATIONS_PER_S * 1.3


def test_what_is_kept_does_not_follow_the_period_of_a_step():
    kept = thin("tp", operations(0, 4096), 1, 0)[0]["seq"]
    assert set(kept % 16) == set(range(16))


@given(st.lists(st.integers(1, 2000), min_size=1, max_size=5))
def test_no_time_inside_operations_is_lost_across_ticks(counts):
    first = carried_ns = sent_ns = 0
    for count in counts:
        kept, carried_ns = thin("0", operations(first, count), 1, carried_ns)
        first += count
        sent_ns += inside_ns(kept)
    assert sent_ns + carried_ns == 30 * sum(counts)


def test_overlapping_operations_fold_into_no_more_than_the_time_that_passed():
    kept, carried_ns = thin("0", operations(0, 3000, length_ns=1000), 1, 0)
    assert 0.8 * 100 * 3000 < kept["folded_ns"].sum() + carried_ns <= 100 * 3000 + 1000


def test_sends_and_receives_all_stay():
    rows = operations(0, 4000)
    rows["seq"] = np.where(rows["seq"] % 4, rows["seq"], -1)
    assert np.count_nonzero(thin("0", rows, 1, 0)[0]["seq"] < 0) == 1000
