import time

from hypothesis import given
from hypothesis import strategies as st

from edge_agent.support.clock import NS_PER_S, GatewayClock, namespace_offset_ns

OFFSET_NS = 1_800_000_000 * NS_PER_S
legs = st.integers(1, 50_000_000)


def trip(clock, sent_ns, out_ns, back_ns, offset_ns=OFFSET_NS):
    clock.add(sent_ns, sent_ns + out_ns + offset_ns, sent_ns + out_ns + back_ns)


def test_without_a_round_trip_it_is_the_nodes_own_utc_with_no_bound():
    mapping = GatewayClock().read(0)
    assert not mapping.HasField("error_ns")
    assert abs(time.monotonic_ns() + mapping.utc_offset_ns - time.time_ns()) < 10 * NS_PER_S


@given(st.lists(st.tuples(legs, legs), min_size=1, max_size=30), st.integers(-45, 45))
def test_the_true_offset_lies_within_the_bound_whatever_the_delays_and_drift(trips, drift_ppm):
    clock = GatewayClock()
    for second, (out_ns, back_ns) in enumerate(trips):
        sent_ns = second * NS_PER_S
        trip(clock, sent_ns, out_ns, back_ns, OFFSET_NS + (sent_ns + out_ns) * drift_ppm // 10**6)
        now_ns = sent_ns + NS_PER_S
        mapping = clock.read(now_ns)
        assert abs(mapping.utc_offset_ns - OFFSET_NS - now_ns * drift_ppm // 10**6) <= mapping.error_ns


def test_the_fastest_round_trip_wins_until_it_is_too_old():
    clock = GatewayClock()
    trip(clock, 0, 50_000, 50_000)
    trip(clock, NS_PER_S, 4_000_000, 100_000)
    assert clock.read(NS_PER_S).utc_offset_ns == OFFSET_NS
    trip(clock, 600 * NS_PER_S, 4_000_000, 100_000)
    assert clock.read(600 * NS_PER_S).error_ns < 2_100_000


def test_a_gateway_whose_clock_was_set_is_followed_at_once():
    clock = GatewayClock()
    trip(clock, 0, 50_000, 50_000)
    trip(clock, NS_PER_S, 900_000, 900_000, OFFSET_NS + 5 * NS_PER_S)
    assert clock.read(NS_PER_S).utc_offset_ns == OFFSET_NS + 5 * NS_PER_S


def test_namespace_offsets(tmp_path):
    assert namespace_offset_ns(tmp_path) == 0
    (tmp_path / "timens_offsets").write_text("monotonic    -4000  250000000\nboottime   7   0\n")
    assert namespace_offset_ns(tmp_path) == -3_999_750_000_000
