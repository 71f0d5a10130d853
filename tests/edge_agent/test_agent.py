"""`rankwatch agent` and `rankwatch doctor`, on a real job and with a real gateway."""

import asyncio
import json
import os
import re
import signal
import time
from itertools import pairwise
from pathlib import Path

import pytest

from edge_agent.support.clock import NS_PER_S
from edge_agent.support.isolation import state_word
from rankwatch._internal.model.columns import unpack
from rankwatch.v1 import events_pb2 as pb
from rankwatch.v1.measures_pb2 import MEASURE_HOST_MEMORY_BYTES
from rankwatch_cli.main import run
from tests.edge_agent.ebpf.watching import breakpoints, need_uprobes
from tests.ingest_gateway.serving import ListStore, gateway
from tests.jobs import Job, free_port, soon, wait_until
from tests.servers import Running, rankwatch

SHIFT_S = 5000
WITHOUT_CAPABILITIES = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]


def catching_job(folder, **settings):
    return Job(folder, script=Path(__file__).with_name("catching_job.py"), switched=True, **settings)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with catching_job(tmp_path_factory.mktemp("job")) as running:
        running.wait_for_steps()
        yield running


def agent(folder, address, tree, prefix=()):
    flags = "--gateway", address, "--node", "n1", "--data-dir", folder / "data", "--only-tree", tree
    return Running(folder, "agent", *flags, prefix=prefix)


def of_job(store):
    return [batch for batch in store.batches if batch.HasField("job")]


async def next_batch(store, condition, what):
    seen = len(of_job(store))
    return await soon(lambda: next(filter(condition, of_job(store)[seen:]), None), what)


def watched(batch):
    return batch.operations.op and not batch.partial


def health(batch, name):
    return next((state_word(each), each.detail) for each in batch.collectors if each.name == name)


@pytest.mark.live
async def test_an_agent_in_another_time_namespace_reports_on_its_own_clock_and_obeys_the_switch(
    job, tmp_path
):
    need_uprobes()
    store, pid = ListStore(), job.pid(1)
    shifted = ["unshare", "--time", "--monotonic", SHIFT_S, "--fork", "--kill-child=TERM"]
    async with gateway(store) as address:
        with agent(tmp_path, address, job.tree(1), shifted) as running:
            batch = await next_batch(store, watched, "operations")
            assert [(each.rank, each.pid) for each in batch.layout.processes] == [(1, pid)]
            assert abs(batch.end_ns - time.monotonic_ns() - SHIFT_S * NS_PER_S) < 300 * NS_PER_S
            assert abs(batch.end_ns + batch.clock.utc_offset_ns - time.time_ns()) < 300 * NS_PER_S
            assert batch.clock.HasField("error_ns")
            for times in unpack(batch.operations)["end_ns"], unpack(batch.marks)["time_ns"]:
                assert batch.start_ns - NS_PER_S < times.min() <= times.max() < batch.end_ns
            assert breakpoints(pid) > 0
            assert breakpoints(job.pid(0)) == 0

            os.kill(pid, signal.SIGSTOP)
            try:
                stopped = pb.PROCESS_STATE_STOPPED
                await next_batch(store, lambda each: each.layout.processes[0].state == stopped, "the stop")
            finally:
                os.kill(pid, signal.SIGCONT)

            (tmp_path / "data/detach").touch()
            detached = await next_batch(
                store, lambda each: "detached" in health(each, "uprobes")[1], "the switch"
            )
            assert detached.partial
            await soon(lambda: breakpoints(pid) == 0, "the breakpoints to go")
            (tmp_path / "data/detach").unlink()
            await next_batch(store, watched, "operations again")
            running.kill()
            await soon(lambda: breakpoints(pid) == 0, "the agent to end")
    for earlier, later in pairwise(sorted({each.sequence: each for each in of_job(store)}.items())):
        assert (earlier[0] + 1, earlier[1].end_ns) == (later[0], later[1].start_ns)


@pytest.mark.live
async def test_a_killed_agent_leaves_the_job_running_and_its_batches_to_the_next(job, tmp_path):
    need_uprobes()
    store, address, pid = ListStore(), f"127.0.0.1:{free_port()}", job.pid(0)
    with agent(tmp_path, address, job.tree(0)) as first:
        first.said("(cannot deliver to the gateway)")
        wait_until(lambda: breakpoints(pid), "probes")
        first.kill()
    killed_ns = time.monotonic_ns()
    wait_until(lambda: breakpoints(pid) == 0, "the breakpoints to go")
    job.wait_for_steps(10)

    async with gateway(store, address):
        with agent(tmp_path, address, job.tree(0)) as second:
            await soon(lambda: any(batch.start_ns > killed_ns for batch in of_job(store)), "the second agent")
            assert await asyncio.to_thread(second.stop) == 0
    spooled = [batch.sequence for batch in of_job(store) if batch.end_ns < killed_ns]
    assert spooled == list(range(len(spooled))) != []


@pytest.mark.live
async def test_without_privileges_it_sends_what_it_can_and_says_what_is_missing(tmp_path):
    store, prefix = ListStore(), [] if os.geteuid() else WITHOUT_CAPABILITIES
    async with gateway(store) as address:
        with (
            catching_job(tmp_path, ranks=1, prefixes={0: prefix}) as alone,
            agent(tmp_path, address, alone.tree(0), prefix) as running,
        ):
            batch = await next_batch(
                store, lambda each: health(each, "uprobes")[0] == "unavailable", "a batch"
            )
            assert "run the agent as root" in running.said("uprobes is unavailable: (.*)\n")
    assert MEASURE_HOST_MEMORY_BYTES in unpack(batch.process_samples)["measure"]
    assert not batch.partial


@pytest.mark.live
async def test_doctor_finds_the_job_and_the_gateway_and_attaches_to_nothing(job, tmp_path):
    need_uprobes()
    async with gateway(ListStore()) as address:
        flags = "--gateway", address, "--data-dir", tmp_path / "data", "--only-tree", job.tree(0)
        done = await asyncio.to_thread(rankwatch, "doctor", "--json", *flags)
    checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    assert done.returncode == 0
    assert "catching_job" in checks["discovery"]["detail"]
    assert [checks[name]["state"] for name in ("uprobes", "gateway", "spool", "memory")] == ["ok"] * 4
    assert not (tmp_path / "data").exists()


def test_doctor_fails_for_what_is_broken_and_not_for_what_is_absent(tmp_path, capsys):
    (tmp_path / "file").touch()
    flags = [
        "--only-tree",
        str(os.getpid()),
        "--sys-root",
        str(tmp_path),
        "--data-dir",
        str(tmp_path / "file/data"),
    ]
    assert run(["doctor", "--gateway", f"127.0.0.1:{free_port()}", *flags]) == 1
    states = dict(re.findall(r"^(\w+) +(\w+)", capsys.readouterr().out, re.MULTILINE))
    assert {name for name, state in states.items() if state == "failed"} == {"spool", "gateway"}
    assert states["uprobes"] == states["infiniband"] == "unavailable"


def fail_in_two_ways(job):
    """Let a collective time out, then kill rank 1. Return what rank 0 caught, and its exit status."""
    job.set_faults(True)
    wait_until(lambda: "caught" in job.log(0) or not job.running(), "the timeout")
    job.wait_for_steps(3)
    os.kill(job.pid(1), signal.SIGKILL)
    status = job.wait(0)
    return re.findall("^caught.*", job.log(0), re.MULTILINE), status


@pytest.mark.live
async def test_a_timeout_and_a_killed_rank_give_the_same_catchable_errors_as_without_an_agent(job, tmp_path):
    """It ends the module's job, so it comes last of those that use it."""
    need_uprobes()
    store = ListStore()
    with catching_job(tmp_path) as unwatched:
        unwatched.wait_for_steps()
        expected = fail_in_two_ways(unwatched)
    assert expected == (["caught RuntimeError timed_out=True", "caught RuntimeError peer_lost=True"], 0)

    async with gateway(store) as address:
        with agent(tmp_path, address, job.tree(0)):
            await next_batch(store, watched, "operations")
            assert await asyncio.to_thread(fail_in_two_ways, job) == expected
            await soon(
                lambda: of_job(store)[-1].layout.processes[0].state != pb.PROCESS_STATE_RUNNING, "the end"
            )
            last = of_job(store)[-1]
            await soon(lambda: store.batches[-1].start_ns >= last.end_ns, "the next tick")
    assert of_job(store)[-1] is last
    assert last.layout.processes[0].state == pb.PROCESS_STATE_EXITED


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gateway", "nowhere"], "--gateway must be HOST:PORT"),
        (["--node", ""], "--node must be"),
        (["--node", "a\nb"], "--node must be"),
        (["--only-tree", "4194305"], "no such process"),
        (["--max-overhead-percent", "nan"], "must be above 0"),
        (["--spool-mb", "0"], "--spool-mb"),
        (["--disable-collector", "gpu"], "no collector 'gpu'"),
        (["--sys-root", __file__], "is not a folder"),
        (["--data-dir", f"{__file__}/data"], "Choose another --data-dir"),
    ],
)
def test_bad_flags_get_one_clear_message(flags, message, tmp_path):
    own = "--gateway", f"127.0.0.1:{free_port()}", "--data-dir", tmp_path, "--only-tree", os.getpid()
    done = rankwatch("agent", *own, *flags)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert message in done.stderr
