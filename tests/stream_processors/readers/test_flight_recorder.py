import json
import os
import pickle
import shutil
from pathlib import Path

import pytest

from rankwatch.errors import FormatError
from rankwatch.v1 import events_pb2 as events
from stream_processors.engine.offline.run import evaluate_recording
from stream_processors.readers import read_recording
from tests.jobs import Job
from tests.stream_processors.readers.files import EPOCH_S, assert_same, read_text

START_NS = EPOCH_S * 10**9


def progress(recording, group):
    return {s.rank: (s.entered, s.completed, s.awaited_peer) for s in recording.progress if s.group == group}


def verdicts(recording):
    return [(anomaly.kind, list(anomaly.ranks)) for anomaly in evaluate_recording(recording, None).anomalies]


@pytest.fixture(scope="module")
def gloo_dumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gloo")
    with Job(folder / "logs", folder, script=Path(__file__).with_name("dumping_job.py"), ranks=1) as job:
        assert job.wait(0) == 0, job.log(0)
    return folder


@pytest.mark.live
@pytest.mark.parametrize("form", ["pickle", "json"])
class TestRealGlooJob:
    def test_a_job_that_is_well_has_no_hang(self, gloo_dumps, form):
        recording, warnings = read_recording([gloo_dumps / "well" / form])
        assert recording.members == {"0": (0, 1, 2), "1": (0, 1)}
        assert progress(recording, "0") == dict.fromkeys(range(3), (4, 4, -1))
        table = recording.operations
        assert list(table.op[table.rank == 2]) == [events.OP_ALL_REDUCE] * 3 + [events.OP_BARRIER]
        assert list(table.size_bytes[table.rank == 2]) == [16, 16, 16, 0]
        assert (warnings, verdicts(recording)) == ([], [])

    @pytest.mark.parametrize("moment", ["waiting", "timed_out"])
    def test_the_rank_that_stayed_away_is_named(self, gloo_dumps, form, moment):
        recording, _ = read_recording([gloo_dumps / moment / form])
        assert progress(recording, "0") == {0: (5, 4, -1), 1: (4, 4, -1), 2: (5, 4, -1)}
        assert verdicts(recording) == [("hang", [1])]

    def test_a_rank_with_no_dump_is_named(self, gloo_dumps, form):
        recording, (warning,) = read_recording((gloo_dumps / "waiting" / form).glob("*[02]"))
        assert "no dump of rank 1." in warning
        assert verdicts(recording) == [("hang", [1])]

    def test_a_dump_left_out_of_a_job_that_is_well_blames_nobody(self, gloo_dumps, form):
        recording, (warning,) = read_recording((gloo_dumps / "well" / form).glob("*[02]"))
        assert "no dump of rank 1." in warning
        assert verdicts(recording) == []


@pytest.mark.parametrize(("written_after_s", "completed"), [(1, 5), (600.5, 4), (86400, 5)])
def test_a_gloo_dump_written_at_the_deadline_shows_a_timeout(tmp_path, written_after_s, completed):
    last = entry(0, "", 5, profiling_name="gloo:all_reduce", timeout_ms=600_000)
    (tmp_path / "dump_0").write_bytes(pickle.dumps(dump([last])))
    os.utime(tmp_path / "dump_0", (0, EPOCH_S + written_after_s))
    assert progress(read_recording([tmp_path])[0], "0") == {0: (5, completed, -1)}


def test_real_nccl_dumps_give_members_and_standings(data):
    recording, _ = read_recording([data / "flightrec_gpu_error_2nd"])
    assert recording.members["72"] == tuple(range(8, 16))
    assert progress(recording, "72")[8] == (44796, 44790, -1)
    assert progress(recording, "72")[9] == (44790, 44787, -1)
    # `recv 1<-0` counts within the group, and `pg_status` there counts sends and recvs.
    assert progress(recording, "42") == {1: (29, 29, 9), 9: (29, 29, 1)}
    assert set(recording.operations.timing) == {events.TIMING_ENQUEUE}
    assert recording.progress_ns == recording.operations.start_ns.max()


def test_a_real_dump_with_no_entries_gets_its_standings_from_pg_status(data):
    recording, warnings = read_recording([data / "flightrec_lock_gil_1st"])
    assert progress(recording, "72")[9] == (45264, 45264, -1)
    assert progress(recording, "0")[9] == (194, 194, -1)
    assert "no entries in the dump of ranks 9 and 14" in warnings[0]


@pytest.mark.parametrize("name", ["flightrec_gpu_error_2nd", "flightrec_lock_gil_1st"])
def test_culprits_with_a_missing_or_cut_dump_are_still_named(data, tmp_path, name):
    for rank in set(range(16)) - {9, 14}:
        shutil.copy(data / name / f"_dump_{rank}", tmp_path)
    (tmp_path / "_dump_14").write_bytes((data / name / "_dump_14").read_bytes()[:1000])
    recording, warnings = read_recording([tmp_path])
    assert "_dump_14: the pickle is damaged or cut off" in warnings[0]
    assert "no dump of ranks 9 and 14" in warnings[1]
    assert verdicts(recording) == [("hang", [9, 14])]


# No recording of NCCL with timing, batches or hashed group names is at hand. These follow PyTorch's source.


def entry(record_id, title, seq, p2p_seq=0, *, done=True, group="0", pg_id=0, **more):
    return {
        "record_id": record_id,
        "pg_id": pg_id,
        "process_group": (group, "undefined"),
        "collective_seq_id": seq,
        "p2p_seq_id": p2p_seq,
        "profiling_name": f"nccl:{title}",
        "time_created_ns": START_NS + record_id,
        "input_sizes": [[2, 3]],
        "input_dtypes": ["BFloat16"],
        "state": "completed" if done else "scheduled",
        "retired": done,
        "is_p2p": p2p_seq > 0,
    } | more


def dump(entries, groups=None, statuses=None):
    return {
        "version": "2.10",
        "pg_config": {name: {"ranks": str(ranks)} for name, ranks in (groups or {"0": [0, 1]}).items()},
        "pg_status": {
            str(pg_id): {"last_enqueued_collective": enqueued, "last_completed_collective": completed}
            for pg_id, (enqueued, completed) in (statuses or {}).items()
        },
        "entries": entries,
    }


def read_dumps(folder, *dumps):
    for rank, document in enumerate(dumps):
        (folder / f"dump_{rank}").write_bytes(pickle.dumps(document))
    return read_recording([folder])[0]


def test_durations_become_device_timing(tmp_path):
    entries = [
        entry(0, "_reduce_scatter_base", 1, duration_ms=1.5),
        entry(1, "all_reduce_barrier", 2, duration_ms=2.0),
        entry(2, "all_reduce", 3, done=False, state="started"),
    ]
    table = read_dumps(tmp_path, dump(entries)).operations
    assert set(table.timing) == {events.TIMING_DEVICE_DURATION}
    assert list(table.op) == [events.OP_REDUCE_SCATTER, events.OP_BARRIER, events.OP_ALL_REDUCE]
    assert list(table.start_ns - START_NS) == [0, 1_500_000, 3_500_000]
    assert list(table.end_ns - table.start_ns) == [1_500_000, 2_000_000, 0]
    assert (list(table.finished), set(table.size_bytes)) == ([True, True, False], {12})


def test_durations_show_the_rank_that_spends_least_time_inside(tmp_path):
    def steps(rank):
        for step in range(60):
            waited_ms = 1.0 if rank == 2 else 41.0
            created_ns = START_NS + step * 141_000_000 + (40_000_000 if rank == 2 else 0)
            yield entry(step, "all_reduce", step + 1, duration_ms=waited_ms, time_created_ns=created_ns)

    recording = read_dumps(tmp_path, *(dump(list(steps(rank)), {"0": [0, 1, 2, 3]}) for rank in range(4)))
    assert verdicts(recording) == [("straggler", [2])]


def test_a_collective_that_nccl_gave_up_on_is_still_pending(tmp_path):
    recording = read_dumps(
        tmp_path, dump([entry(0, "all_reduce", 5, done=False, retired=True)], None, {0: (5, 5)})
    )
    assert progress(recording, "0") == {0: (5, 4, -1)}


@pytest.mark.parametrize("closing", ["listed", "left out"])
@pytest.mark.parametrize("done", [True, False])
def test_batched_sends_share_the_outcome_of_their_batch(tmp_path, closing, done):
    entries = [entry(0, "send 0->1", 3, 7, done=False), entry(1, "recv 0<-1", 3, 7, done=False)]
    if closing == "listed":
        entries.append(entry(2, "coalesced", 3, 7, done=done))
    recording = read_dumps(tmp_path, dump(entries, None, {0: (7, 7 if done else 6)}))
    assert progress(recording, "0") == {0: (3, 3, -1 if done else 1)}
    assert list(recording.operations.peer) == [1, 1]


def test_a_hashed_group_without_entries_is_found_through_its_peers(tmp_path):
    groups = {"0": [0, 1], "9f3a": [0, 1]}
    stuck = dump(
        [entry(0, "all_reduce", 8, done=False, group="9f3a", pg_id=1)], groups, {0: (2, 2), 1: (8, 7)}
    )
    recording = read_dumps(tmp_path, stuck, dump([], groups, {0: (2, 2), 1: (8, 8)}))
    assert progress(recording, "9f3a") == {0: (8, 7, -1), 1: (8, 8, -1)}


def test_groups_that_share_a_name_stay_apart(tmp_path):
    dumps = [dump([entry(0, "all_reduce", 1, group="5")], {"5": ranks}) for ranks in ([0, 2], [1, 3])]
    recording = read_dumps(tmp_path, *dumps)
    assert (recording.members["5@0"], recording.members["5@1"]) == ((0, 2), (1, 3))


def test_a_dump_and_its_json_copy_count_once(tmp_path):
    document = dump([entry(0, "all_reduce", 1)], None, {0: (1, 1)})
    alone = read_dumps(tmp_path, document)
    (tmp_path / "dump_0.json").write_text(json.dumps(document, indent=2), "utf-16")
    assert_same(read_recording([tmp_path])[0], alone)
    (tmp_path / "dump_0.json").write_text(json.dumps(dump([])))
    with pytest.raises(FormatError, match="different dumps of rank 0"):
        read_recording([tmp_path])


@pytest.mark.parametrize(
    ("name", "document", "message"),
    [
        ("dump", dump([]), "must end with its rank"),
        ("dump_7", dump([]), "says rank 7, but it holds group '0'"),
        ("dump_0", dump([]) | {"version": "3.0"}, "has format '3.0'"),
        ("dump_0", dump([{"collective_seq_id": 1}]), "entry 0 is incomplete"),
        ("dump_0", dump([entry(0, "all_reduce", -4)]), "entry 0 is not as PyTorch writes it"),
        ("dump_0", dump([]) | {"pg_config": [1]}, "`pg_config` is not as PyTorch writes it"),
    ],
)
def test_dumps_that_would_be_misread_are_refused(tmp_path, name, document, message):
    with pytest.raises(FormatError, match=f"{name}: .*{message}"):
        read_text(tmp_path, json.dumps(document), name)
