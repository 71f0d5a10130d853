"""The NCCL and CUDA probes on NVIDIA's own libraries, as far as those go without a GPU."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from edge_agent.collector import GroupProgress
from edge_agent.ebpf.disassembly.planner import plan_for
from edge_agent.ebpf.plan import Field
from rankwatch.v1 import events_pb2 as pb
from rankwatch.v1.measures_pb2 import MEASURE_CUDA_FREES_PER_S, MEASURE_CUDA_MALLOCS_PER_S
from tests.edge_agent.ebpf.nccl_truth import CUDART, NCCL, truth
from tests.edge_agent.ebpf.watching import Watcher, need_uprobes

pytestmark = pytest.mark.live

HASH, FLOAT32, BFLOAT16, INT64 = 0xFEDC_BA98_7654_3210, 7, 9, 4
GROUP = f"{HASH:016x}"
ALL_REDUCE = f"call('AllReduce', 0, 0, 10, {FLOAT32}, 0, comm, 0)"


@contextmanager
def caller(library=NCCL, prefix=()):
    """Yield a watcher of a process with a communicator `comm`, and a way to run a line there and tick."""
    need_uprobes()
    script = Path(__file__).with_name("nccl_caller.py")
    command = [
        *prefix,
        sys.executable,
        "-S",
        script,
        library,
        CUDART,
        json.dumps(truth(NCCL if prefix else library)),
    ]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    with (
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
        ) as process,
    ):

        def tell(line):
            print(line, file=process.stdin, flush=True)
            assert process.stdout.readline() == "\n"

        assert process.stdout.readline() == "\n"
        tell(f"comm = communicator({HASH}, 2, 4); launched(comm, 'AllReduce', 1000)")
        with Watcher([process.pid], world_size=8) as watcher:

            def run(line):
                watcher.forget()
                tell(line)
                watcher.tick()
                return watcher.group(0, GROUP)

            watcher.run = run
            yield watcher.attach()


@pytest.fixture(scope="module")
def watcher():
    with caller() as watching:
        yield watching


def test_the_derived_offsets_are_those_in_the_debugging_information():
    with NCCL.open("rb") as file:
        plan = plan_for(file, "nccl")
    assert plan.notes == []
    assert plan.offsets == {
        Field.NCCL_RANK: truth()["ncclComm.rank"],
        Field.NCCL_COUNTERS: truth()["ncclComm.seqNumber"],
        Field.NCCL_DEVICE: truth()["ncclComm.cudaDev"],
    }


@pytest.mark.parametrize(
    ("function", "arguments", "op", "size_bytes", "peer"),
    [
        ("AllReduce", f"0, 0, 10, {FLOAT32}, 0", pb.OP_ALL_REDUCE, 40, -1),
        ("AllGather", f"0, 0, 10, {BFLOAT16}", pb.OP_ALL_GATHER, 80, -1),
        ("ReduceScatter", f"0, 0, 10, {INT64}, 0", pb.OP_REDUCE_SCATTER, 320, -1),
        ("Broadcast", f"0, 0, 11, {FLOAT32}, 1", pb.OP_BROADCAST, 44, -1),
        ("Bcast", f"0, 12, {FLOAT32}, 1", pb.OP_BROADCAST, 48, -1),
        ("Reduce", f"0, 0, 13, {FLOAT32}, 0, 1", pb.OP_REDUCE, 52, -1),
        ("AlltoAll", f"0, 0, 14, {FLOAT32}", pb.OP_ALL_TO_ALL, 224, -1),
        ("Gather", f"0, 0, 15, {FLOAT32}, 1", pb.OP_GATHER, 60, -1),
        ("Scatter", f"0, 0, 16, {FLOAT32}, 1", pb.OP_SCATTER, 64, -1),
        ("Send", f"0, 17, {FLOAT32}, 3", pb.OP_SEND, 68, 3),
        ("Recv", f"0, 1 << 33, {FLOAT32}, 0", pb.OP_RECV, 1 << 35, 0),
    ],
)
def test_each_call_is_one_row_with_its_communicator(watcher, function, arguments, op, size_bytes, peer):
    [row] = watcher.run(f"call('{function}', {arguments}, comm, 0)")
    [membership] = watcher.rows[0]
    assert (row.op, row.size_bytes, row.peer, row.end_ns) == (op, size_bytes, peer, row.start_ns)
    assert (membership.source, membership.group_rank, membership.group_size, membership.timing) == (
        "nccl",
        2,
        4,
        pb.TIMING_ENQUEUE,
    )


@pytest.mark.parametrize(
    ("collective", "arguments", "counter", "before"),
    [
        ("AllReduce", "0, 0, 1, 7, 0", "all_reduce", 11),
        ("AllGather", "0, 0, 1, 7", "all_gather", 22),
        ("ReduceScatter", "0, 0, 1, 7, 0", "reduce_scatter", 33),
        ("Broadcast", "0, 0, 1, 7, 0", "broadcast", 44),
        ("Reduce", "0, 0, 1, 7, 0, 0", "reduce", 55),
    ],
)
def test_numbers_are_nccls_own_for_each_kind_and_grouped_calls_share_none(
    watcher, collective, arguments, counter, before
):
    once = f"call('{collective}', {arguments}, other, 0); "
    launched = f"launched(other, '{collective}', %d); "
    watcher.run(
        f"other = communicator({before}, 0, 2); " + launched % before + 3 * once + launched % 3 + once
    )
    [(membership, rows)] = watcher.rows[0].items()
    assert (membership.group, membership.counter) == (f"{before:016x}", counter)
    assert [row.seq for row in rows] == [before, -1, -1, before + 3]
    assert watcher.latest[0].progress[membership] == GroupProgress(before + 3)


def group_call(sends, receives):
    calls = [("Send", peer) for peer in sends] + [("Recv", peer) for peer in receives]
    inside = "".join(f"call('{name}', 0, 5, {FLOAT32}, {peer}, comm, 0); " for name, peer in calls)
    return f"call('GroupStart'); {inside}call('GroupEnd'); "


@pytest.mark.parametrize("peers", [[0, 1, 2, 3], [0, 1, 3]])
def test_sends_and_receives_with_every_peer_in_one_group_call_are_one_all_to_all(watcher, peers):
    rows = watcher.run(2 * group_call(peers, peers))
    assert [(row.op, row.peer, row.size_bytes) for row in rows] == [
        (pb.OP_ALL_TO_ALL, -1, 20 * len(peers))
    ] * 2


@pytest.mark.parametrize(
    "calls", [[([1, 3], [1, 3])], [([0, 1, 3], []), ([], [0, 1, 3])], [([2], [0, 1, 2, 3])]]
)
def test_a_pipelines_exchange_a_scatter_and_a_gather_stay_sends_and_receives(watcher, calls):
    rows = watcher.run("".join(group_call(*call) for call in calls))
    assert [(row.op, row.peer) for row in rows] == [
        (op, peer)
        for call in calls
        for op, peers in zip((pb.OP_SEND, pb.OP_RECV), call, strict=True)
        for peer in peers
    ]


def test_a_process_with_several_gpus_has_communicators_larger_than_its_job(watcher):
    watcher.run("call('AllReduce', 0, 0, 1, 7, 0, communicator(77, 40, 64), 0)")
    assert [(membership.group_rank, membership.group_size) for membership in watcher.rows[0]] == [(40, 64)]
    assert watcher.health == (pb.COLLECTOR_STATE_OK, "")


def test_a_process_with_eight_gpus_has_one_place_and_one_row_for_each_collective():
    with caller() as watcher:
        # The second of two nodes. Each GPU is in the world's communicator, one with its twin on the other
        # node, one within the node, and one whose places alternate between the nodes.
        places = "(1, 8 + n, 16), (100 + n, 1, 2), (2, n, 8), (3, 2 * n + 1, 16)"
        watcher.run(f"gpus = [[communicator(*place, n) for place in ({places})] for n in range(8)]")
        for step, order in enumerate(([5, 2, 0, 7, 1, 3, 4, 6], [7, 6, 5, 4, 3, 2, 1, 0])):
            calls = "call('AllReduce', 0, 0, 1, 7, 0, each, 0), launched(each, 'AllReduce')"
            watcher.run(f"for n in {order}: [({calls}) for each in gpus[n]]")
            seen = {
                (int(place.group, 16), place.group_rank, place.group_size): [row.seq for row in rows]
                for place, rows in watcher.rows[0].items()
            }
            assert seen == {(1, 1, 2): [step], (100, 1, 2): [step], (2, 0, 1): [step], (3, 1, 16): [step]}
            assert watcher.latest[0].progress == dict.fromkeys(watcher.rows[0], GroupProgress(step))
        [row] = watcher.run("call('Send', 0, 1, 7, 3, gpus[0][0], 0)") + watcher.group(0, f"{1:016x}")
        assert (row.op, row.peer) == (pb.OP_SEND, 0)
        assert watcher.health == (pb.COLLECTOR_STATE_OK, "")


def test_a_jax_that_cannot_be_probed_is_a_fault_only_while_no_collectives_are_seen(tmp_path):
    unknown_release = shutil.copy(CUDART, tmp_path / "libjax_common.so")
    with caller() as watcher:
        watcher.run(f"ctypes.CDLL('{unknown_release}')")
        watcher.until(lambda: "jaxlib 0.8+" in watcher.health.detail, "the library to be read")
        assert watcher.health.state == pb.COLLECTOR_STATE_DEGRADED
        assert len(watcher.run(ALL_REDUCE)) == 1
        assert watcher.health.state == pb.COLLECTOR_STATE_OK
        assert "jaxlib 0.8+" in watcher.health.detail


def test_a_null_communicator_is_passed_over(watcher):
    assert len(watcher.run(f"call('AllReduce', 0, 0, 1, 7, 0, 0, 0); {ALL_REDUCE}")) == 1
    assert watcher.health == (pb.COLLECTOR_STATE_OK, "")


def test_cuda_allocations_become_rates(watcher):
    watcher.run(
        "[(cudart.cudaMalloc(comm, 0), cudart.cudaMalloc(comm, 0), cudart.cudaFree(None)) for _ in range(50)]"
    )
    samples = watcher.latest[0].samples
    assert samples[MEASURE_CUDA_MALLOCS_PER_S] == 2 * samples[MEASURE_CUDA_FREES_PER_S] > 0
    watcher.run("pass")
    assert watcher.latest[0].samples == {MEASURE_CUDA_MALLOCS_PER_S: 0, MEASURE_CUDA_FREES_PER_S: 0}


def test_a_full_ring_counts_what_it_lost_and_then_goes_on(watcher):
    kept = watcher.run(f"[{ALL_REDUCE} for _ in range(20_000)]")
    assert watcher.latest[0].partial
    assert len(kept) + watcher.latest[0].dropped_events == 20_000 > len(kept)
    assert len(watcher.run(f"[{ALL_REDUCE} for _ in range(10_000)]")) == 10_000
    assert (watcher.latest[0].partial, watcher.latest[0].dropped_events) == (False, 0)


def test_nccl_inside_libtorch_is_found_mid_run_where_only_the_job_can_see_it(tmp_path):
    library = tmp_path / "libtorch_cuda.so"
    library.write_text("what the agent's own mount namespace has at that path")
    bind = f'mount --bind "{NCCL}" "{library}" && exec "$@"'
    with caller(library, ["unshare", "--mount", "sh", "-c", bind, "sh"]) as watcher:
        assert [row.seq for row in watcher.run(ALL_REDUCE)] == [1000]
