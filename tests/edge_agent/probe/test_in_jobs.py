"""A real job with two ranks: rank 0 has the probe from `rankwatch run`, and rank 1 gets it mid-run."""

import linecache
import statistics
import subprocess
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import psutil
import pytest

from edge_agent.attach import attach, remove
from edge_agent.attach.target import Target
from edge_agent.collector import GroupProgress
from edge_agent.collectors.collectives import probe as collector
from edge_agent.probe import wire
from rankwatch.v1 import events_pb2 as events
from rankwatch.v1 import measures_pb2 as measures
from tests.edge_agent.probe.listening import JOBS, Listener, run_prefix
from tests.jobs import DEADLINE_S, Job, wait_until

pytestmark = pytest.mark.live

GRADIENT_BYTES = 4 * (8 * 32 + 32 + 2 * 32 + 32 + 1)
BUFFER_BYTES = 4 * 2 * 32 + 8


@pytest.fixture(scope="module")
def running(tmp_path_factory, job_python):
    with start_job(tmp_path_factory, job_python) as running:
        yield running


@contextmanager
def start_job(tmp_path_factory, job_python):
    folder = tmp_path_factory.mktemp("job")
    # Far past the limit on a socket's path.
    data_dir = folder / ("d" * 120)
    sockets = [str(wire.socket_path(data_dir))]
    other_clock = ["unshare", "--time", "--monotonic", "5000", "--fork"]
    may_unshare = subprocess.run([*other_clock, "true"], capture_output=True, check=False).returncode == 0
    prefixes = {0: run_prefix(data_dir), 1: other_clock if may_unshare else []}
    with Job(folder, folder, script=JOBS / "mixed.py", prefixes=prefixes, python=job_python) as job:
        job.wait_for_steps(10)
        pids = [job.pid(0), job.pid(1)]
        assert attach(pids[1], sockets)
        yield SimpleNamespace(job=job, folder=folder, data_dir=data_dir, sockets=sockets, pids=pids)


@pytest.fixture
def listener(running, monkeypatch):
    """Each test has a new agent, which starts after the job."""
    monkeypatch.setattr(collector, "CALL_COST_NS", 0)
    with Listener(running.data_dir, running.pids) as listener:
        listener.until(lambda heard: heard.partial[-1] is False and heard.rows, "both probes to report")
        listener.forget()
        yield listener
    assert running.job.running()


@contextmanager
def told(running, name):
    (running.folder / name).touch()
    try:
        yield
    finally:
        (running.folder / name).unlink()


def test_numbers_and_times_match_across_ranks(listener):
    listener.until(lambda heard: len(heard.times_of(events.MARK_GRADIENTS_QUEUED)) > 30, "steps")
    first, second = (heard.collectives() for heard in listener.heard)
    shared = first.keys() & second.keys()
    assert {first[key].op for key in shared} == {
        *(events.OP_ALL_REDUCE, events.OP_ALL_GATHER, events.OP_ALL_TO_ALL),
        *(events.OP_BARRIER, events.OP_BROADCAST),
    }
    for key in shared:
        a, b = first[key], second[key]
        assert (a.op, a.size_bytes) == (b.op, b.size_bytes)
        assert (a.membership.group_rank, b.membership.group_rank, a.membership.group_size) == (0, 1, 2)
        # DDP's last bucket can be under way, and end elsewhere, before this rank starts to wait for it.
        if a.op != events.OP_BROADCAST and a.size_bytes != GRADIENT_BYTES:
            assert max(a.start_ns, b.start_ns) <= min(a.end_ns, b.end_ns)
    assert listener.health.state == events.COLLECTOR_STATE_OK
    assert [heard.dropped for heard in listener.heard] == [0, 0]

    # Only the rank that had the probe from the start can know how many messages came before.
    received, sent = ([row for row in heard.rows if row.peer >= 0] for heard in listener.heard)
    assert {(row.op, row.peer, row.seq) for row in sent} == {(events.OP_SEND, 0, -1)}
    assert {(row.op, row.peer) for row in received} == {(events.OP_RECV, 1)}
    assert all(row.size_bytes == 4 * ((row.seq - 1) % 151 + 1) for row in received)

    # The job waited for these only after they had ended, so their ends are not claimed.
    for heard in listener.heard:
        assert {group for group, _ in heard.collectives(events.TIMING_ENQUEUE)} == {"1"}
        assert {group for group, _ in heard.collectives()} == {"0"}


def test_a_ddp_step_has_one_mark_and_one_wait(listener):
    listener.until(lambda heard: len(heard.samples[measures.MEASURE_LOSS]) > 2, "losses")
    listener.until(lambda heard: len(heard.times_of(events.MARK_GRADIENTS_QUEUED)) > 10, "steps")
    for heard in listener.heard:
        marks = heard.times_of(events.MARK_GRADIENTS_QUEUED)
        waits = [row.start_ns for row in heard.rows if row.size_bytes == GRADIENT_BYTES]
        assert len(set(marks) ^ set(waits)) <= 2 < len(marks)
        assert not heard.times_of(events.MARK_STEP)
        assert len(heard.times_of(events.MARK_BACKWARD)) == pytest.approx(2 * len(marks), abs=3)
        assert measures.MEASURE_GPU_RESERVED_BYTES not in heard.samples
        for phase in ("FORWARD", "BACKWARD", "OPTIMIZER"):
            assert 0 < max(heard.samples[getattr(measures, f"MEASURE_{phase}_RATIO")]) <= 1


@pytest.mark.parametrize(
    ("fault", "measure"),
    [("slow-data", measures.MEASURE_DATA_WAIT_RATIO), ("collect", measures.MEASURE_GC_PAUSE_RATIO)],
)
def test_a_cause_shows_on_its_own_rank(listener, running, fault, measure):
    with told(running, fault):
        listener.until(lambda heard: len(heard.samples[measure]) >= 6, "samples")
    healthy, faulty = (statistics.median(heard.samples[measure]) for heard in listener.heard)
    assert faulty > 0.2
    assert faulty > 3 * healthy


@pytest.mark.parametrize("is_shed", [False, True])
def test_progress_shows_who_waits_for_whom(listener, running, monkeypatch, is_shed):
    if is_shed:
        monkeypatch.setattr(collector, "CALL_COST_NS", 10**15)
        listener.until(lambda heard: heard.partial[-1], "shedding")
        assert "in every" in listener.health.detail
        listener.forget()
        listener.until(lambda heard: len(heard.rows) > 10, "DDP's waits, which are never shed")
        assert {row.size_bytes for row in listener.heard[0].rows[-10:]} <= {GRADIENT_BYTES, BUFFER_BYTES, 0}

    def stands_at(expected):
        def check(_):
            waiting, absent = (heard.progress.get("0", GroupProgress()) for heard in listener.heard)
            return absent.entered == absent.completed > 0 and expected(waiting, absent.entered)

        return check

    with told(running, "before-backward"):
        listener.until(
            stands_at(lambda rank0, last: rank0.entered > rank0.completed == last), "a wait in DDP"
        )
        waiting, absent = listener.heard
        listener.until(lambda _: "0" in waiting.waiting_calls, "the call")
        call = waiting.waiting_calls["0"]
        assert (call.seq, call.op) == (waiting.progress["0"].completed + 1, events.OP_ALL_REDUCE)
        assert 0 < call.size_bytes <= GRADIENT_BYTES
        assert "backward()" in linecache.getline(call.location.file, call.location.line)
        assert not absent.waiting_calls
    with told(running, "before-send"):
        listener.until(stands_at(lambda rank0, last: rank0 == GroupProgress(last, last, 1)), "a wait in recv")
        assert not waiting.waiting_calls


def test_the_switch_removes_every_probe(listener, running):
    listener.collector.detached = True
    listener.until(lambda _: not any(Target(pid).has_probe() for pid in running.pids), "the probes to go")
    running.job.wait_for_steps(3)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("cycles", [20, pytest.param(200, marks=pytest.mark.long)])
def test_losses_are_bit_identical_after_many_cycles(request, tmp_path_factory, tmp_path, job_python, cycles):
    # It ends its job, so the second form needs another.
    own = start_job(tmp_path_factory, job_python)
    with own if cycles > 20 else nullcontext(request.getfixturevalue("running")) as running:
        compare_after_cycles(running, tmp_path, job_python, cycles)


def bytes_in_use(running):
    """Rank 1's resident memory, less the free blocks that malloc keeps of a Flight Recorder's dump."""
    answer = running.folder / "weight"
    answer.unlink(missing_ok=True)
    with told(running, "weigh"):
        return int(wait_until(lambda: answer.exists() and answer.read_text(), "the rank to weigh itself"))


def compare_after_cycles(running, tmp_path, job_python, cycles):
    rank = psutil.Process(running.pids[1])
    for pid in running.pids:
        remove(pid)
    before = rank.num_fds(), rank.num_threads(), bytes_in_use(running)
    with Listener(running.data_dir, running.pids) as listener:
        for _ in range(cycles):
            assert attach(rank.pid, running.sockets, timeout_s=DEADLINE_S)
            listener.tick()
            assert remove(rank.pid, timeout_s=DEADLINE_S)
    running.job.wait_for_steps(3)
    # The job itself may have had a file open when they were first counted.
    wait_until(lambda: rank.num_fds() <= before[0] and rank.num_threads() <= before[1], "all to be let go")
    assert bytes_in_use(running) - before[2] < 10e6
    probed = [running.job.steps(rank) for rank in range(2)]
    assert "rankwatch" not in running.job.log(0) + running.job.log(1)
    running.job.stop()

    count = min(map(len, probed))
    arguments = (tmp_path, "--steps", count, "--pause-s", 0)
    with Job(tmp_path, *arguments, script=JOBS / "mixed.py", python=job_python) as plain:
        for rank in range(2):
            plain.wait(rank)
            assert plain.steps(rank) == probed[rank][:count]
