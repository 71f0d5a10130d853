"""What the agent sees of NCCL jobs that have no probe in them."""

from collections import Counter

import pytest

from rankwatch.v1 import events_pb2 as pb
from rankwatch.v1.measures_pb2 import MEASURE_CUDA_MALLOCS_PER_S
from tests.edge_agent.ebpf.watching import need_uprobes
from tests.gpu_checks.events import in_common
from tests.gpu_checks.rig import note, step_s
from tests.jobs import wait_until

DELAY_S = 0.5
# Far longer than a check may last.
ENDLESS_S = 3600


@pytest.fixture(autouse=True)
def _uprobes():
    need_uprobes()


def collectives(ranks):
    """The pairs of rows of the first two ranks."""
    return in_common(*(each.operations(source="torch") for each in ranks[:2]))


def wait_for_step_time(watched, job):
    def right():
        measured = watched.job().get("step_time_s")
        return measured == pytest.approx(step_s(job), rel=0.25) and measured

    note(
        f"step: {watched.wait(right, 'the right step time'):.3f} s; by the job's own log {step_s(job):.3f} s"
    )


def queue_of(rank):
    return [row.device_queue for row in rank.progress(source="torch")]


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_numbers_steps_a_slow_host_and_a_slow_gpu(rig, layout):
    with rig.job(layout) as job:
        watched, ranks = rig.watch(job)
        wait_until(lambda: len(collectives(ranks)) >= 20, "collectives that both ranks number alike")
        assert all((one.op, one.size_bytes) == (two.op, two.size_bytes) for one, two in collectives(ranks))
        assert {
            (one.membership.group_rank, two.membership.group_rank) for one, two in collectives(ranks)
        } == {(0, 1)}
        assert ranks[0].marks(pb.MARK_BACKWARD)
        assert 0 < (last := ranks[0].progress(source="torch")[-1]).completed <= last.entered
        wait_for_step_time(watched, job)

        def late_calls():
            return sum(two.start_ns - one.start_ns > DELAY_S / 2 * 1e9 for one, two in collectives(ranks))

        job.slow_host(1, DELAY_S)
        wait_until(lambda: late_calls() >= 3, "the slow host's calls to be late")
        job.plant(1, host_delay_s=0, gpu_delay_s=DELAY_S)
        job.wait_for_steps(2)
        for each in ranks:
            each.forget()
        wait_until(
            lambda: all(pb.DEVICE_QUEUE_PENDING in queue_of(each) for each in ranks), "both GPUs to lag"
        )
        note(f"named so far: {sorted(watched.blamed())}")


def test_cuda_allocations_are_counted_and_a_rank_asleep_is_named(rig):
    with rig.job("guarded") as job:
        watched, ranks = rig.watch(job)
        job.plant(0, keep_mb=128)
        wait_until(lambda: any(ranks[0].samples(MEASURE_CUDA_MALLOCS_PER_S)), "calls of cudaMalloc")
        job.plant(0, keep_mb=0)
        watched.wait_for_steps(5)
        job.stuck_host(1)
        hang = watched.wait_for("hang")
        note(hang["summary"])
        waiting, asleep = (each.progress(source="torch")[-1] for each in ranks)
        assert waiting.entered > waiting.completed == asleep.completed == asleep.entered
        assert hang["ranks"] == [1]


def test_an_endless_kernel_is_a_hang_that_blames_no_other_rank(rig):
    with rig.job("fsdp") as job:
        watched, ranks = rig.watch(job)
        watched.wait_for_steps(5)
        job.plant(1, gpu_delay_s=ENDLESS_S)
        hang = watched.wait_for("hang")
        note(hang["summary"])
        assert [queue_of(each)[-1] for each in ranks] == [pb.DEVICE_QUEUE_PENDING] * 2
        assert hang["ranks"] in ([], [1])


def test_coalesced_calls_and_batched_sends(rig):
    with rig.job("batched_pipeline", ranks=4) as job:
        watched, ranks = rig.watch(job)
        wait_until(lambda: len(collectives(ranks)) >= 15, "collectives")
        assert all(one.op == two.op for one, two in collectives(ranks))
        kinds = Counter(one.op for one, _ in collectives(ranks))
        # Each coalesced call is one operation, so each kind comes once a step.
        assert kinds.keys() == {pb.OP_REDUCE_SCATTER, pb.OP_ALL_REDUCE, pb.OP_ALL_GATHER}
        assert max(kinds.values()) - min(kinds.values()) <= 1
        for rank, peer in ((0, 1), (2, 0)):
            transfers = {
                (row.op, row.peer) for row in ranks[rank].operations(source="torch") if row.peer >= 0
            }
            assert transfers == {(pb.OP_SEND, peer), (pb.OP_RECV, peer)}
        wait_for_step_time(watched, job)


def test_an_unequal_all_to_all_is_one_operation(rig):
    with rig.job("experts") as job:
        watched, ranks = rig.watch(job)
        wait_until(
            lambda: sum(one.op == pb.OP_ALL_TO_ALL for one, _ in collectives(ranks)) >= 12, "all-to-alls"
        )
        # An agent that attaches early also sees DDP's start-up, which gathers and broadcasts.
        seen = {row.op for row in ranks[0].operations()} - {pb.OP_ALL_GATHER, pb.OP_BROADCAST}
        assert seen == {pb.OP_ALL_TO_ALL, pb.OP_ALL_REDUCE}
        wait_for_step_time(watched, job)


def test_a_step_replayed_as_a_graph_is_progress(rig):
    with rig.job("graph") as job:
        watched, ranks = rig.watch(job)
        wait_until(lambda: all(len(each.marks(pb.MARK_GRAPH_LAUNCH)) >= 10 for each in ranks), "replays")
        watched.wait_for_steps(10)
        wait_for_step_time(watched, job)
        assert not watched.anomalies(kind="hang")
