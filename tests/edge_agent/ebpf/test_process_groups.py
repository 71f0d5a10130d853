"""The probes on ProcessGroupNCCL, in CUDA PyTorch on timed GPUs whose NCCL is stripped.

With `-m long`, on other releases of torch, which are downloaded.
"""

import copy
import itertools
import json
import textwrap
from contextlib import contextmanager
from pathlib import Path

import pytest

from edge_agent.collector import GroupProgress
from edge_agent.collectors.collectives.uprobes import HIT_COST_NS
from edge_agent.ebpf import deduplication
from edge_agent.ebpf.plan import Site
from edge_agent.ebpf.session import UprobeSession
from rankwatch.v1 import events_pb2 as pb
from tests.edge_agent.ebpf.releases import pinned_and, python_with
from tests.edge_agent.ebpf.watching import Watcher, need_uprobes
from tests.jobs import wait_until
from tests.timed_gpu import TimedGpus, TimedJob

pytestmark = pytest.mark.live

EMPTY, PENDING = pb.DEVICE_QUEUE_EMPTY, pb.DEVICE_QUEUE_PENDING
ALL_REDUCE = "dist.all_reduce(floats(10))"
FLOAT32 = 7
# This release has another implementation, which always knows whether a work has started.
NCCL2 = "2.16.0"


class Commanded:
    """Runs code in every rank, and watches."""

    def __init__(self, job, folder, nccl2):
        self.nccl2 = nccl2
        self.inside = pb.DEVICE_QUEUE_STARTED if nccl2 else PENDING
        self.behind = pb.DEVICE_QUEUE_NOT_STARTED if nccl2 else PENDING
        self.job, self.folder, self.ranks = job, folder, range(job.ranks)
        self._numbers = itertools.count(1)

    @contextmanager
    def watched(self):
        with Watcher([self.job.pid(rank) for rank in self.ranks]) as self.watcher:
            self.watcher.attach()
            self.run(ALL_REDUCE)
            self.settle()
            yield self

    def run(self, code):
        """Return once every host has run the code. The GPUs may be behind."""
        self.watcher.forget()
        number = next(self._numbers)
        (self.folder / "next").write_text(textwrap.dedent(code))
        (self.folder / "next").replace(self.folder / f"{number}.py")

        def done():
            assert self.job.running(), "\n".join(self.job.log(rank)[-1000:] for rank in self.ranks)
            return all(len(self.job.steps(rank)) > number for rank in self.ranks)

        self.watcher.until(done, "the ranks to run the code")
        self.watcher.tick()

    def positions(self, group="0"):
        return [
            next(
                (at for membership, at in reading.progress.items() if membership[:2] == ("torch", group)),
                None,
            )
            for reading in self.watcher.latest
        ]

    def reach(self, *positions, group="0"):
        self.watcher.until(lambda: self.positions(group) == list(positions), f"progress to be {positions}")

    def settle(self):
        """Wait for the GPUs to end all work of the world group, and return its latest number."""
        self.watcher.until(
            lambda: all(at and at.device_queue == EMPTY for at in self.positions()), "the GPUs"
        )
        return self.positions()[0].entered

    def calls(self, rank, group="0"):
        return [(row.op, row.peer, row.size_bytes) for row in self.watcher.group(rank, group)]

    @contextmanager
    def stuck_gpu(self, rank):
        self.job.stuck_gpu(rank)
        try:
            yield
        finally:
            self.job.stuck_gpu(rank, False)
        self.run("torch.cuda.synchronize()")


@contextmanager
def commanded(folder, ranks, release="pinned", **environment):
    need_uprobes()
    python = python_with(release, folder)
    packages = next(Path(python).parent.parent.glob("lib/*/site-packages")) if release != "pinned" else None
    gpus = TimedGpus(folder, ranks, stripped_nccl=True, packages=packages)
    script = Path(__file__).with_name("commanded_job.py")
    with TimedJob(
        folder, script, folder, ranks=ranks, gpus=gpus, python=python, environment=environment
    ) as job:
        wait_until(lambda: all(map(job.steps, range(ranks))) or not job.running(), "the job to start")
        yield Commanded(job, folder, nccl2=release == NCCL2)


@pytest.fixture(scope="module", params=pinned_and("2.11.0", NCCL2))
def watched_job(request, tmp_path_factory):
    with commanded(tmp_path_factory.mktemp("cuda"), 3, request.param) as started, started.watched():
        yield started


@pytest.fixture
def job(watched_job):
    watched_job.settle()
    return watched_job


@pytest.mark.parametrize(
    ("code", "op", "size_bytes"),
    [
        (ALL_REDUCE, pb.OP_ALL_REDUCE, 40),
        ("dist.all_reduce(floats(10).bfloat16(), async_op=True).wait()", pb.OP_ALL_REDUCE, 20),
        ("dist.broadcast(floats(11), 1)", pb.OP_BROADCAST, 44),
        ("dist.reduce(floats(12), 1)", pb.OP_REDUCE, 48),
        ("dist.all_gather_into_tensor(floats(15), floats(5))", pb.OP_ALL_GATHER, 60),
        ("dist.all_gather([floats(5) for _ in range(3)], floats(5))", pb.OP_ALL_GATHER, 60),
        ("dist.all_gather([floats(n + 1) for n in range(3)], floats(rank + 1))", pb.OP_ALL_GATHER, 0),
        ("dist.reduce_scatter_tensor(floats(6), floats(18))", pb.OP_REDUCE_SCATTER, 72),
        ("dist.all_to_all_single(floats(6), floats(6))", pb.OP_ALL_TO_ALL, 24),
        (
            "splits = [(rank + n) % 3 for n in range(3)]\n"
            "dist.all_to_all_single(floats(3), floats(3), splits, splits)",
            pb.OP_ALL_TO_ALL,
            12,
        ),
        ("dist.all_to_all(*([floats(2) for _ in range(3)] for _ in range(2)))", pb.OP_ALL_TO_ALL, 24),
        ("dist.barrier()", pb.OP_BARRIER, 4),
        ("with dist._coalescing_manager(): dist.all_reduce(floats(7))", pb.OP_ALL_REDUCE, 28),
        (
            "with dist._coalescing_manager():\n"
            "    for _ in range(2): dist.all_gather_into_tensor(floats(6), floats(2))",
            pb.OP_ALL_GATHER,
            0,
        ),
        (
            "with dist._coalescing_manager(device=torch.device('cuda', 0)):\n"
            "    dist.reduce_scatter_tensor(floats(2), floats(6))",
            pb.OP_REDUCE_SCATTER,
            24,
        ),
    ],
)
def test_each_collective_is_one_row_with_the_flight_recorders_number(job, code, op, size_bytes):
    job.run(code + "\nsave_flight_record()")
    for rank in job.ranks:
        entry = json.loads((job.folder / f"flight{rank}.json").read_text())["entries"][-1]
        [(membership, [row])] = job.watcher.rows[rank].items()
        assert membership == ("torch", entry["process_group"][0], "", rank, 3, pb.TIMING_ENQUEUE)
        assert (row.op, row.seq) == (op, entry["collective_seq_id"])
        # nccl2 gives a work other tensors, so some other sizes are unknown.
        assert row.size_bytes == size_bytes or (job.nccl2 and not (row.size_bytes and size_bytes))
    job.reach(*[GroupProgress(row.seq, row.seq, -1, EMPTY)] * 3)
    assert job.watcher.health.state == pb.COLLECTOR_STATE_OK


def test_sends_and_receives_have_their_peers_and_leave_the_numbers_alone(job):
    before = job.settle()
    job.run("""
        if rank == 0: dist.send(floats(5), 2)
        if rank == 2: dist.recv(floats(5), 0)
        exchange((dist.isend, 6, (rank + 1) % 3), (dist.irecv, 6, (rank - 1) % 3))
    """)
    assert job.calls(0) == [(pb.OP_SEND, 2, 20), (pb.OP_SEND, 1, 24), (pb.OP_RECV, 2, 24)]
    assert job.calls(2) == [(pb.OP_RECV, 0, 20), (pb.OP_SEND, 0, 24), (pb.OP_RECV, 1, 24)]
    assert {row.seq for row in job.watcher.group(1, "0")} == {-1}
    job.reach(*[GroupProgress(before, before, -1, EMPTY)] * 3)


def test_an_absent_host_and_an_awaited_peer_show_in_progress(job):
    last = job.settle()
    job.run(f"if rank != 1: {ALL_REDUCE}")
    waiting = GroupProgress(last + 1, last, -1, job.inside)
    job.reach(waiting, GroupProgress(last, last, -1, EMPTY), waiting)
    job.run(f"if rank == 1: {ALL_REDUCE}\nif rank == 2: exchange((dist.irecv, 1, 1))")
    done = GroupProgress(last + 1, last + 1, -1, EMPTY)
    job.reach(done, done, GroupProgress(last + 1, last + 1, 1, job.inside))
    job.run("if rank == 1: exchange((dist.isend, 1, 2))")
    job.reach(done, done, done)


@pytest.mark.long
def test_ranks_in_different_calls_each_report_their_own(tmp_path):
    with commanded(tmp_path, 3) as started, started.watched() as job:
        seq = job.settle() + 1
        # Each host queues more behind the call that cannot end.
        calls = [ALL_REDUCE, "dist.all_reduce(floats(12))", "dist.broadcast(floats(10), 0)"]
        job.run(f"exec({calls}[rank]); dist.all_reduce(floats(99))")
        job.watcher.until(lambda: all(job.watcher.waiting_calls()), "the waiting calls")
        assert job.watcher.waiting_calls() == [
            [(seq, pb.OP_ALL_REDUCE, 40)],
            [(seq, pb.OP_ALL_REDUCE, 48)],
            [(seq, pb.OP_BROADCAST, 40)],
        ]
        assert job.positions() == [GroupProgress(seq + 1, seq - 1, -1, PENDING)] * 3


def test_a_waiting_call_goes_when_the_late_rank_comes(job):
    seq = job.settle() + 1
    job.run("if rank != 1: dist.barrier(async_op=True)")
    waiting = [(seq, pb.OP_BARRIER, 0 if job.nccl2 else 4)]
    job.watcher.until(lambda: job.watcher.waiting_calls() == [waiting, [], waiting], "the waiting calls")
    job.run("if rank == 1: dist.barrier()")
    job.settle()
    assert job.watcher.waiting_calls() == [[]] * 3


def test_with_timing_on_only_the_stuck_gpu_has_not_started(job):
    job.run("timed = dist.new_group(); dist.all_reduce(floats(1), group=timed); torch.cuda.synchronize()")
    [name] = {membership.group for membership in job.watcher.rows[0]}
    step = "floats(10).zero_(); floats(10).add_(1); [dist.all_reduce(floats(1), group=timed) for _ in 'ab']"
    with job.stuck_gpu(1):
        job.run(step)
        inside = GroupProgress(3, 1, -1, job.inside)
        job.reach(inside, GroupProgress(3, 1, -1, job.behind), inside, group=name)
    with job.stuck_gpu(1):
        job.run(f"timed._enable_collectives_timing(); {step}")
        inside = GroupProgress(5, 3, -1, pb.DEVICE_QUEUE_STARTED)
        job.reach(inside, GroupProgress(5, 3, -1, pb.DEVICE_QUEUE_NOT_STARTED), inside, group=name)
    job.run("dist.destroy_process_group(timed); del timed")
    job.reach(None, None, None, group=name)


def test_parts_of_a_split_that_share_a_name_are_told_apart(job):
    if job.nccl2:
        pytest.skip("nccl2's options are not read")
    job.run("""
        part = dist.split_group(split_ranks=[[0], [1, 2]])
        # As torch 2.7 names them, and as later releases name the parts of sibling groups.
        part._set_group_name("a name that is too long for one word")
        dist.all_reduce(floats(1), group=part)
    """)
    memberships = [next(iter(rows)) for rows in job.watcher.rows]
    assert [
        (membership.group, membership.group_rank, membership.group_size) for membership in memberships
    ] == [
        ("a name that is too long for one word", 0, 1),
        ("a name that is too long for one word@1", 0, 2),
        ("a name that is too long for one word@1", 1, 2),
    ]


def test_what_is_captured_is_no_row_and_each_replay_is_a_mark(job):
    ring = "exchange((dist.isend, {0}, (rank + 1) % 3), (dist.irecv, {0}, (rank - 1) % 3))"
    job.run(f"{ring.format(1)}; torch.cuda.synchronize()")
    last = job.settle()
    job.run(f"graph = torch.cuda.CUDAGraph()\nwith torch.cuda.graph(graph): {ALL_REDUCE}; {ring.format(2)}")
    assert (job.watcher.rows, job.watcher.marks(0)) == ([{}] * 3, [])
    job.run("for _ in range(5): graph.replay()")
    assert (job.watcher.rows, job.watcher.marks(0)) == ([{}] * 3, [pb.MARK_GRAPH_LAUNCH] * 5)
    assert job.positions() == [GroupProgress(last, last, -1, EMPTY)] * 3
    job.run(ring.format(3))
    assert job.calls(0) == [(pb.OP_SEND, 1, 12), (pb.OP_RECV, 2, 12)]


def test_a_backward_pass_is_one_mark_however_it_is_started_and_whatever_it_recomputes(job):
    job.run("""
        from torch.utils.checkpoint import checkpoint
        layer, inputs = torch.nn.Linear(8, 8, device="cuda"), floats(8).requires_grad_()
        loss = checkpoint(layer, checkpoint(layer, inputs, use_reentrant=True), use_reentrant=True).sum()
        # As Megatron's pipeline does.
        engine = torch.autograd.Variable._execution_engine
        engine.run_backward((loss,), (torch.ones_like(loss),), False, False, (), True, True)
        model = torch.nn.parallel.DistributedDataParallel(layer)
        model(inputs).sum().backward()
    """)
    assert job.watcher.marks(2) == [pb.MARK_BACKWARD, pb.MARK_BACKWARD, pb.MARK_GRADIENTS_QUEUED]


def test_nccl_is_not_probed_too_until_the_job_calls_it_itself(job, monkeypatch):
    hits, take = [], UprobeSession.take

    def counted(session):
        taken, lost = take(session)
        hits.extend(event.site for event in taken)
        return taken, lost

    def hits_of(code):
        hits.clear()
        job.run(code)
        return hits

    monkeypatch.setattr(UprobeSession, "take", counted)
    once = [Site.NCCL2_BEGIN, Site.NCCL2_ENQUEUE] if job.nccl2 else [Site.TORCH_ENQUEUE]
    job.watcher.until(lambda: hits_of(ALL_REDUCE) == once * 3, "NCCL's probes to rest")
    monkeypatch.setattr(deduplication, "_DETACHED_NS", 0)
    both = f"""
        {ALL_REDUCE}
        buffer = floats(9).data_ptr()
        direct("AllReduce", buffer, buffer, 9, {FLOAT32}, 0, backend()._comm_ptr(), 0)
    """
    job.watcher.until(lambda: job.run(both) or all(len(rows) == 2 for rows in job.watcher.rows), "a look")
    monkeypatch.undo()
    for _ in range(3):
        job.run(both)
        seen = {
            membership.source: [row.size_bytes for row in rows]
            for membership, rows in job.watcher.rows[0].items()
        }
        assert seen == {"torch": [40], "nccl": [36]}
        assert not any(reading.partial for reading in job.watcher.readings[0])
    assert "NCCL sequence numbers are off" in job.watcher.health.detail


def test_a_hang_shows_while_the_governor_has_the_uprobes_off(watched_job, monkeypatch):
    job = copy.copy(watched_job)
    ring = "exchange((dist.isend, 1, (rank + 1) % 3), (dist.irecv, 1, (rank - 1) % 3))"
    with job.watched():
        job.run(ring)
        for emulated in HIT_COST_NS:
            monkeypatch.setitem(HIT_COST_NS, emulated, 10**12)
        job.watcher.until(lambda: job.run(ALL_REDUCE) or job.watcher.latest[0].partial, "probes to be shed")
        last = job.settle()
        job.run(f"for _ in range(300): {ALL_REDUCE}\n{ring}")
        job.reach(*[GroupProgress(last + 300, last + 300, -1, EMPTY)] * 3)
        with job.stuck_gpu(2):
            job.run(f"floats(10).add_(1); {ALL_REDUCE}")
            # nccl2 does not say whether a work that the probes missed is a collective or a send.
            at = GroupProgress(last + 301, -1 if job.nccl2 else last + 300, -1, job.inside)
            job.reach(at, at, at._replace(device_queue=job.behind))
            assert job.watcher.rows == [{}] * 3
            if not job.nccl2:
                waiting = [[(last + 301, pb.OP_ALL_REDUCE, 0)]] * 3
                job.watcher.until(lambda: job.watcher.waiting_calls() == waiting, "calls read from memory")


def test_with_blocking_wait_there_are_numbers_and_a_message_but_no_ends(tmp_path):
    with (
        commanded(tmp_path, 1, TORCH_NCCL_BLOCKING_WAIT="1") as job,
        Watcher([job.job.pid(0)]) as job.watcher,
    ):
        job.watcher.attach()
        job.run(f"for _ in range(3): {ALL_REDUCE}")
        assert [row.seq for row in job.watcher.group(0, "0")] == [1, 2, 3]
        assert job.positions() == [GroupProgress(3)]
        assert "TORCH_NCCL_BLOCKING_WAIT" in job.watcher.health.detail
