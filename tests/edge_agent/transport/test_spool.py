import resource
import shutil
import sqlite3
from contextlib import closing, contextmanager, nullcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_agent.transport.spool import Spool
from rankwatch.errors import FormatError, RankwatchError
from rankwatch.v1.events_pb2 import COLLECTOR_STATE_DEGRADED, COLLECTOR_STATE_OK

BATCHES = [bytes([number]) * 3000 for number in range(20)]


def opened(folder, max_bytes=1 << 20):
    return closing(Spool(folder, max_bytes))


def waiting(spool):
    found = {}
    while item := spool.next_after(max(found, default=0)):
        found[item[0]] = item[1]
    return found


def fill(spool, batches=BATCHES):
    for batch in batches:
        spool.append(batch)


def test_unanswered_batches_survive_a_restart_in_order(tmp_path):
    with opened(tmp_path) as spool:
        fill(spool, BATCHES[:5])
        ids = list(waiting(spool))
        spool.remove(ids[3])
        spool.remove(ids[0])
    with opened(tmp_path) as spool:
        spool.append(BATCHES[5])
        assert list(waiting(spool).values()) == [BATCHES[index] for index in (1, 2, 4, 5)]
    assert (tmp_path / "spool.sqlite").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("torn_bytes", [0, 1, 3000, 9000])
def test_a_torn_write_loses_only_its_own_batch(tmp_path, torn_bytes):
    with opened(tmp_path / "live") as spool:
        fill(spool)
        crashed = shutil.copytree(tmp_path / "live", tmp_path / "crashed")
    log = crashed / "spool.sqlite-wal"
    log.write_bytes(log.read_bytes()[: log.stat().st_size - torn_bytes])
    with opened(crashed) as spool:
        spool.append(b"later")
        assert list(waiting(spool).values()) == [*(BATCHES[:-1] if torn_bytes else BATCHES), b"later"]


def test_when_full_the_oldest_go_and_are_counted_until_the_backlog_is_delivered(tmp_path):
    with opened(tmp_path, 10_000) as spool:
        fill(spool)
        assert list(waiting(spool).values()) == BATCHES[-3:]
        assert spool.health().state == COLLECTOR_STATE_DEGRADED
        for batch_id in waiting(spool):
            spool.remove(batch_id)
        assert spool.health() == (COLLECTOR_STATE_OK, "17 batches dropped since the agent started")


def test_the_files_stay_near_the_limit(tmp_path):
    with opened(tmp_path, 1_000_000) as spool:
        fill(spool, [bytes(100_000)] * 300)
        assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 6_000_000


@contextmanager
def no_room_on_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_with_no_room_on_disk_batches_wait_in_memory(tmp_path):
    with opened(tmp_path) as spool:
        spool.append(BATCHES[0])
        with no_room_on_disk():
            spool.append(BATCHES[1])
        assert "cannot write" in spool.health().detail
        spool.append(BATCHES[2])
        assert spool.health().state == COLLECTOR_STATE_OK
        assert list(waiting(spool).values()) == BATCHES[:3]


@pytest.mark.parametrize("earlier", [[], BATCHES[:1]])
def test_it_starts_on_a_full_disk_and_stores_what_waits_once_there_is_room(tmp_path, earlier):
    if earlier:
        with opened(tmp_path) as spool:
            fill(spool, earlier)
    with no_room_on_disk():
        spool = Spool(tmp_path, 1 << 20)
        spool.append(BATCHES[1])
        assert list(waiting(spool).values()) == [*earlier, BATCHES[1]]
    with closing(spool):
        spool.append(BATCHES[2])
        crashed = shutil.copytree(tmp_path, tmp_path / "crashed")
    with opened(crashed) as spool:
        assert list(waiting(spool).values()) == [*earlier, *BATCHES[1:3]]


def test_a_damaged_file_is_set_aside(tmp_path):
    (tmp_path / "spool.sqlite").write_bytes(b"not a database" * 1000)
    with opened(tmp_path) as spool:
        spool.append(b"fresh")
        assert list(waiting(spool).values()) == [b"fresh"]
    assert (tmp_path / "spool.damaged").read_bytes().startswith(b"not a database")


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "spool.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    before = (tmp_path / "spool.sqlite").read_bytes()
    with pytest.raises(FormatError, match="upgrade"):
        Spool(tmp_path, 1000)
    assert (tmp_path / "spool.sqlite").read_bytes() == before


def test_two_agents_cannot_share_a_folder(tmp_path):
    with opened(tmp_path), pytest.raises(RankwatchError, match="Another agent"):
        Spool(tmp_path, 1000)


ACTIONS = st.lists(
    st.tuples(
        st.sampled_from(["append", "append", "append on a full disk", "answer", "crash"]),
        st.integers(1, 6000),
    ),
    max_size=30,
)


@given(ACTIONS)
def test_every_batch_is_waiting_answered_or_counted_whatever_happens(tmp_path_factory, actions):
    """Only a batch that a full disk kept in memory can be lost, and only to a crash."""
    limit, folder = 12_000, tmp_path_factory.mktemp("spool")
    spool, expected, in_memory, dropped = Spool(folder, limit), [], set(), 0
    for number, (action, size) in enumerate(actions):
        batch = bytes([number]) * size
        if action == "answer" and expected:
            spool.remove(list(waiting(spool))[size % len(expected)])
            del expected[size % len(expected)]
        elif action == "crash":
            folder = shutil.copytree(folder, tmp_path_factory.mktemp("spool"), dirs_exist_ok=True)
            spool.close()
            spool, dropped = Spool(folder, limit), 0
            expected = [each for each in expected if each not in in_memory]
        elif action.startswith("append"):
            with no_room_on_disk() if action != "append" else nullcontext():
                spool.append(batch)
            in_memory = in_memory | {batch} if action != "append" else set()
            expected.append(batch)
            while sum(map(len, expected)) > limit:
                dropped += bool(expected.pop(0))
        found = list(waiting(spool).values())
        if action == "crash":
            # What a full disk could not delete comes again, and the engine drops it as a repeat.
            assert [each for each in found if each in expected] == expected
            expected = found
        assert found == expected
        depth = spool.depth()
        assert (depth.batches, depth.size_bytes, depth.dropped_batches) == (
            len(found),
            sum(map(len, found)),
            dropped,
        )
    spool.close()


@given(
    st.sampled_from(["spool.sqlite", "spool.sqlite-wal"]),
    st.floats(0, 1),
    st.binary(max_size=50),
    st.booleans(),
)
def test_a_spool_that_is_cut_or_spoilt_anywhere_still_takes_batches(
    tmp_path_factory, name, share, noise, cut
):
    live = tmp_path_factory.mktemp("spool")
    with opened(live) as spool:
        fill(spool, BATCHES[:3])
    with opened(live) as spool:
        fill(spool, BATCHES[3:6])
        crashed = shutil.copytree(live, tmp_path_factory.mktemp("spool"), dirs_exist_ok=True)
    content = (crashed / name).read_bytes()
    at = int(share * len(content))
    (crashed / name).write_bytes(content[:at] + noise + (b"" if cut else content[at + len(noise) :]))
    with opened(crashed) as spool:
        spool.append(b"later")
        found = list(waiting(spool).values())
    assert found[-1] == b"later"
    if name.endswith("-wal"):
        assert found[:-1] in [BATCHES[:count] for count in range(3, 7)]
