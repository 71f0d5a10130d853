"""Made-up captures of a Trainer: waits are followed into workers, and only code clears a node."""

import pytest

from tests.profile_analysis.made import (
    COLLATING,
    COMPUTING,
    GATHERING,
    IDLE_WORKER,
    LOADING,
    TRAIN,
    WORKER,
    sampled_thread,
    samples_json,
    stacks_json,
)
from tests.web_console.diagnosis.test_examine import examined, sampled

SCORING = f"{TRAIN};score (/job/model.py:20)"
ON_DEVICE = f"{TRAIN};step (/job/model.py:30)"


def rank(*spans, worker=(), contention=1.0, worker_contention=1.0):
    """Sixty steps, each of these spans."""

    def thread(spans, contention, **fields):
        times = {"cpu_ns": 10**9, "run_queue_ns": round((contention - 1) * 1e9)}
        return sampled_thread(*spans, repeats=60, **times, **fields)

    workers = [thread(worker, worker_contention, pid=20, role="worker")] if worker else []
    return {"samples.json": samples_json(thread(spans, contention), *workers)}


def diagnosed(folder, culprit, peer, evidence=(), **fields):
    return examined(folder, {0: peer, 1: culprit}, {"step_share_ratio": 0.5, **dict(evidence)}, **fields)


HEALTHY = rank((40, COMPUTING, 1), (60, GATHERING, 0), worker=[(5, COLLATING, 1), (95, IDLE_WORKER, 0)])
WAITS_FOR_DATA = (40, COMPUTING, 1), (60, LOADING, 0)


def test_a_wait_for_the_loader_is_followed_into_the_worker_although_the_peer_waits_under_the_same_line(
    tmp_path,
):
    diagnosis = diagnosed(tmp_path, rank(*WAITS_FOR_DATA, worker=[(100, COLLATING, 1)]), HEALTHY)
    assert diagnosis.summary == (
        "Rank 1 waits for its data loader for 60% of its time, against 0% on rank 0. Its workers spend 100% "
        "of their time in collate (/job/data.py:12), against 5%."
    )
    assert (diagnosis.location.file, diagnosis.location.line, diagnosis.cause) == (
        "/job/data.py",
        12,
        "user_code",
    )
    assert "computes" in diagnosis.advice[0] and "GPU" not in "".join(diagnosis.advice)


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"worker": [(100, COLLATING, 1)], "worker_contention": 20}, "other processes"),
        ({"worker": [(100, COLLATING, 0)]}, "check the storage"),
    ],
)
def test_a_worker_that_is_starved_or_waits_for_a_slow_disk_does_not_clear_the_node(tmp_path, fields, advice):
    diagnosis = diagnosed(tmp_path, rank(*WAITS_FOR_DATA, **fields), HEALTHY)
    assert (diagnosis.state, diagnosis.cause, advice in diagnosis.advice[0]) == ("done", "", True)


def test_a_worker_in_library_code_is_not_put_on_the_line_that_forked_it(tmp_path):
    padding = f"{WORKER};pad (/v/site-packages/transformers/data/data_collator.py:66)"
    diagnosis = diagnosed(tmp_path, rank(*WAITS_FOR_DATA, worker=[(100, padding, 1)]), HEALTHY)
    assert diagnosis.location.function == "pad"


def test_without_samples_of_the_workers_no_line_is_blamed_for_the_wait(tmp_path):
    culprit, peer = sampled({COMPUTING: 400, LOADING: 600}), sampled({COMPUTING: 400, GATHERING: 600})
    diagnosis = diagnosed(tmp_path, culprit, peer)
    assert (diagnosis.state, diagnosis.HasField("location")) == ("inconclusive", False)
    assert diagnosis.summary.startswith("Rank 1 waits for its data loader for 60%")


@pytest.mark.parametrize(("running", "verb"), [(1, "computes"), (0, "waits")])
def test_code_that_only_the_culprit_runs_clears_the_node_although_it_waits_for_a_core(
    tmp_path, running, verb
):
    culprit = rank((40, COMPUTING, 1), (60, SCORING, running), contention=2 if running else 50)
    diagnosis = diagnosed(tmp_path, culprit, HEALTHY, {"run_queue_ratio": 0.5}, cause="cpu_contention")
    assert (diagnosis.location.function, diagnosis.cause, diagnosis.cleared_ranks) == (
        "score",
        "user_code",
        [1],
    )
    assert f"only rank 1 {verb} so" in diagnosis.advice[0]


@pytest.mark.parametrize("times", [2, 5, 30, 300])
@pytest.mark.parametrize("is_released_capture", [False, True])
def test_a_starved_rank_is_slower_in_its_usual_code_and_does_not_clear_the_node(
    tmp_path, times, is_released_capture
):
    usual = 70 / times
    spans = (
        [(30, ON_DEVICE, 0), (70, SCORING, 1)],
        [(30, ON_DEVICE, 0), (usual, SCORING, 1), (70 - usual, GATHERING, 0)],
    )
    files = [rank(*spans[0], contention=times), rank(*spans[1])]
    if is_released_capture:
        files = [sampled({stack: round(6 * ms) for ms, stack, _ in each}) for each in spans]
    diagnosis = diagnosed(tmp_path, *files, {"run_queue_ratio": (70 - usual) / 100}, cause="cpu_contention")
    assert diagnosis.cause == ""
    assert diagnosis.summary.endswith("its cause is cpu_contention.")


@pytest.mark.parametrize(
    ("usual_ms", "fields"),
    [(40, {}), (15, {"labels": {"gpu_uuid": "GPU-1"}}), (0.01, {"cause": "gpu_thermal"})],
)
def test_a_slow_core_or_a_spinning_wait_for_a_slow_gpu_does_not_clear_the_node(tmp_path, usual_ms, fields):
    peer = rank((usual_ms, ON_DEVICE, 1), (100 - usual_ms, GATHERING, 1))
    diagnosis = diagnosed(tmp_path, rank((100, ON_DEVICE, 1)), peer, **fields)
    assert (diagnosis.location.function, diagnosis.cause) == ("step", "")


def test_a_loop_that_runs_on_a_thread_is_found_as_under_ray(tmp_path):
    def on_thread(stack):
        main = sampled_thread((6000, "main_loop (/v/site-packages/ray/_private/worker.py:900)", 0))
        spans = (6000, f"_bootstrap (/lib/python3.11/threading.py:1002);{stack}", 1)
        return {"samples.json": samples_json(main, sampled_thread(spans, name="TrainingThread"))}

    assert diagnosed(tmp_path, on_thread(SCORING), on_thread(GATHERING)).location.function == "score"


STUCK = f"{COLLATING};wait (/lib/python3.11/threading.py:327)"


@pytest.mark.parametrize(
    ("peer", "blamed", "stuck"),
    [((GATHERING, IDLE_WORKER), [1], [1]), ((GATHERING, STUCK), [], [1]), ((LOADING, STUCK), [], [])],
)
def test_a_hang_is_followed_into_the_one_worker_that_is_stuck(tmp_path, peer, blamed, stuck):
    files = {
        0: {"stacks.json": stacks_json(*peer)},
        1: {"stacks.json": stacks_json(LOADING, IDLE_WORKER, STUCK)},
    }
    diagnosis = examined(tmp_path, files, kind="hang", ranks=blamed)
    assert (diagnosis.state, diagnosis.ranks, diagnosis.location.function) == ("done", stuck, "collate")
    assert "data loader, whose worker is stuck in wait (threading.py:327), under collate" in diagnosis.summary


def test_a_hang_on_a_loader_with_no_worker_in_sight_blames_no_line(tmp_path):
    files = {0: {"stacks.json": stacks_json(GATHERING)}, 1: {"stacks.json": stacks_json(LOADING)}}
    diagnosis = examined(tmp_path, files, kind="hang")
    assert (diagnosis.state, diagnosis.HasField("location")) == ("inconclusive", False)


@pytest.mark.parametrize(
    "frame",
    ["call (/tmp/torchinductor_u/ab/c{}.py:88)", "forward (/{}/site-packages/a.py:5)", "f (/{}/layers.py:5)"],
)
def test_a_starved_node_is_not_cleared_because_its_code_is_in_another_folder(tmp_path, frame):
    ours, theirs = (f"{ON_DEVICE};{frame.format(name)}" for name in ("here", "there"))
    culprit, peer = rank((100, ours, 1), contention=2.5), rank((40, theirs, 1), (60, GATHERING, 0))
    diagnosis = diagnosed(tmp_path, culprit, peer, cause="cpu_contention")
    assert (diagnosis.state, diagnosis.cause, diagnosis.cleared_ranks) == ("done", "", [])
    assert "torchinductor" not in diagnosis.location.file


@pytest.mark.parametrize("cause", ["storage", "python_gc"])
def test_a_cause_that_samples_have_shown_is_not_taken_for_the_code(tmp_path, cause):
    diagnosis = diagnosed(tmp_path, rank((40, COMPUTING, 1), (60, SCORING, 0)), HEALTHY, cause=cause)
    assert (diagnosis.location.function, diagnosis.cause, diagnosis.advice) == ("score", "", [])


def test_dtensors_own_work_is_no_wait_for_a_collective(tmp_path):
    sharding = f"{ON_DEVICE};propagate (/v/site-packages/torch/distributed/tensor/_sharding_prop.py:9)"
    diagnosis = diagnosed(tmp_path, rank((40, COMPUTING, 1), (60, sharding, 1)), HEALTHY)
    assert diagnosis.state == "done" and "in propagate (" in diagnosis.summary
