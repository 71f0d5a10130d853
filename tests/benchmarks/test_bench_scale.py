from benchmarks.scale import day
from benchmarks.scale.load import Fleet, operations_in
from rankwatch._internal.model.batches import validate
from tests.stream_processors.engine.feeding import feed, incidents


def test_the_input_is_valid_at_twenty_operations_a_second_and_its_straggler_is_found():
    fleet = Fleet(jobs=1, ranks=32, seconds=30, stragglers=1, first_onset=15)
    seconds = list(fleet.generate())
    batches = [batch for second in seconds for batch in second]
    for batch in batches:
        validate(batch)
    healthy = [batch for second in seconds[2:14] for batch in second]
    assert 19 < sum(map(operations_in, healthy)) / 12 / fleet.ranks < 21
    assert [(found.job, *found.ranks) for found in incidents(feed(batches))] == list(fleet.planted())


def test_memory_and_series_stay_flat_while_jobs_come_and_go():
    _, early, *_, late = day.weigh_rounds(5, lanes=2, batch_s=120)
    assert late.jobs_seen == late.stragglers_seen + 1 == early.jobs_seen + 6
    assert not late.others_seen
    assert (late.keys, late.series) == (early.keys, early.series)
    assert late.checkpoint_bytes < 1.05 * early.checkpoint_bytes
    assert late.held_bytes < 1.02 * early.held_bytes
