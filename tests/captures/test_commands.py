"""`rankwatch capture` on a real job that started before rankwatch: with no server, and through Kafka."""

import contextlib
import csv
import json
import os
import signal
import statistics
import subprocess
from types import SimpleNamespace

import pytest

from rankwatch.client import CaptureRequest, Client
from rankwatch.errors import RankwatchError
from rankwatch_cli import main
from tests.jobs import EXAMPLES, Job, wait_until
from tests.servers import Running

pytestmark = [
    pytest.mark.live,
    pytest.mark.skipif(os.geteuid() != 0 and not os.environ.get("CI"), reason="attaching needs root"),
]

LEAKING_RANK = 1
ANY_PORT = "127.0.0.1:0"


@pytest.fixture(scope="module")
def job(tmp_path_factory, stack):
    """Naming the stack keeps all its users in one worker, and so it starts once."""
    faults = ("--leak-rank", LEAKING_RANK, "--leak-mb-per-s", 2)
    with Job(tmp_path_factory.mktemp("job"), *faults, "--log-every", 1) as running:
        running.wait_for_steps(10)
        yield running


@pytest.fixture
def run(capsys):
    """Run a command in this process, and return its status and its output."""

    def call(*arguments):
        status = main.run(list(map(str, arguments)))
        return status, capsys.readouterr()

    return call


def capture_the_leak(run, job, out):
    status, said = run(
        "capture", job.pid(LEAKING_RANK), "--types", "cpu,gpu_kernel,memory", "--steps", 20, "--out", out
    )
    assert status == 0, said.err
    return said


def test_a_local_capture_shows_the_leaking_line_and_each_loss(job, tmp_path, run):
    said = capture_the_leak(run, job, tmp_path / "out")
    assert "rank1" in said.err
    assert ": done, 20 steps" in said.out

    status, said = run("analyze", tmp_path / "out", "--json")
    analysis = json.loads(said.out)
    assert (status, "Passed over" in said.out) == (0, False)
    source = (EXAMPLES / "training.py").read_text().splitlines()
    first = analysis["memory"][0]["growth"][0]["stack"][0]
    assert first["file"].endswith("training.py")
    assert "_leaked.append" in source[first["line"] - 1]

    losses = [step["loss"] for step in analysis["ranks"][0]["steps"]]
    logged = [step.loss for step in job.steps(LEAKING_RANK)]
    assert len(losses) == 20
    assert any(losses == pytest.approx(logged[i : i + 20], abs=1e-3) for i in range(len(logged)))
    job.wait_for_steps(5)


@pytest.mark.long
@pytest.mark.quiet
def test_the_step_time_afterwards_is_what_it_was(job, tmp_path, run):
    def median_ms():
        job.wait_for_steps(200)
        return statistics.median(step.duration_ms for step in job.steps(LEAKING_RANK)[-200:])

    before_ms = median_ms()
    capture_the_leak(run, job, tmp_path / "out")
    after_ms = median_ms()
    print(f"median step: {before_ms:.2f} ms before, {after_ms:.2f} ms after")
    assert after_ms == pytest.approx(before_ms, rel=0.03)


def test_a_process_that_is_not_python_gets_what_needs_none(tmp_path, run):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        status, said = run("capture", process.pid, "--seconds", 0.5, "--out", tmp_path)
    assert (status, "network.json" in said.out, "is not a Python process" in said.out) == (0, True, True)


def test_the_command_for_sudo_names_no_folder_that_this_run_fills(tmp_path, run, monkeypatch):
    def refuse(capture, out, remedy):
        raise RankwatchError(remedy)

    monkeypatch.setattr("rankwatch_cli.commands.capture._capture_here", refuse)
    for types, elsewhere in {"cpu,memory": False, "cpu,network": True}.items():
        _, said = run("capture", os.getpid(), "--types", types, "--out", tmp_path)
        assert said.err.endswith(f" --out {tmp_path}-sudo\n") == elsewhere


def test_bad_arguments_and_an_unknown_pid_are_one_line_and_leave_nothing(tmp_path, run):
    (tmp_path / "used").mkdir()
    (tmp_path / "used" / "capture.json").touch()
    refusals = {
        (2**22 + 1, "--out", tmp_path / "new"): str(2**22 + 1),
        (os.getpid(), "--out", tmp_path / "used"): "holds a capture already",
        ("llama", "--types", "cpu,disk"): "--types takes some of",
        ("llama", "--past", "soon"): "--past takes",
        ("llama", "--seconds", "nan"): "`seconds` must be",
    }
    for arguments, words in refusals.items():
        status, said = run("capture", *arguments)
        assert (status, said.out, said.err.count("\n"), words in said.err) == (2, "", 1, True), said.err
    assert not (tmp_path / "new").exists()


@pytest.fixture(scope="module")
def services(job, stack, tmp_path_factory):
    """A console, and for each rank an agent with a gateway of its own."""
    folder, shared = tmp_path_factory.mktemp("fleet"), ("--kafka", stack.kafka, "--http", ANY_PORT)
    with contextlib.ExitStack() as held:
        # The job would take the CPU that all these need to start.
        paused = held.enter_context(contextlib.ExitStack())
        for pid in map(job.pid, range(job.ranks)):
            os.kill(pid, signal.SIGSTOP)
            paused.callback(os.kill, pid, signal.SIGCONT)

        def start(*arguments):
            return held.enter_context(Running(folder, *arguments))

        console = start("console", *shared, "--data-dir", folder / "console")
        gateways = [start("gateway", *shared, "--grpc", ANY_PORT)]
        gateways.append(start("gateway", *shared, "--grpc", ANY_PORT, "--console", console.http))
        agents = [
            start(
                *("agent", "--gateway", gateway.grpc, "--node", f"n{rank}", "--only-tree", job.tree(rank)),
                *("--data-dir", folder / f"n{rank}", "--disable-collector", "uprobes"),
            )
            for rank, gateway in enumerate(gateways)
        ]
        [name] = {agent.said(r"watching job (\S+)\n") for agent in agents}
        with Client(console.http) as api:

            def both_answer():
                dump = api.order_capture(CaptureRequest(f"{name}:0-1", dump=True))
                return all(ranks := [each.node for each in api.wait_for_capture(dump.id).ranks]) and ranks

            wait_until(both_answer, "both gateways to follow the orders, with their agents")
            paused.close()
            yield SimpleNamespace(http=("--http", console.http), job_name=name, api=api, folder=folder)


def test_a_dump_shows_where_each_rank_stands_without_a_folder_to_keep_it_in(services, run):
    status, said = run("capture", services.job_name, *services.http, "--dump")
    assert status == 0, said.err
    assert "train_ddp.py:" in said.out and "If the job hangs" in said.out


def test_ranks_on_two_gateways_record_the_same_steps(services, tmp_path, run):
    arguments = ("--types", "gpu_kernel,network", "--steps", 5, "--out", tmp_path, "--json")
    status, said = run("capture", services.job_name, *services.http, *arguments)
    capture = json.loads(said.out)
    assert (status, capture["state"]) == (0, "done"), said.err
    assert [(rank["node"], rank["steps"]) for rank in capture["ranks"]] == [("n0", 5), ("n1", 5)]

    def collectives(rank):
        with (tmp_path / rank / "collectives.csv").open() as table:
            return [(row["group"], row["seq"]) for row in csv.DictReader(table)]

    assert collectives("rank0") == collectives("rank1") != []
    assert [len(rank["steps"]) for rank in services.api.analysis(capture["id"])["ranks"]] == [5, 5]


def test_ctrl_c_cancels_and_an_unknown_target_is_named(services, job, run):
    arguments = (
        "capture",
        f"{services.job_name}:0",
        *services.http,
        "--types",
        "gpu_kernel",
        "--seconds",
        200,
    )
    with Running(services.folder, *arguments) as command:
        status, said = run("capture", "no/such-job", *services.http)
        assert (status, said.out) == (2, "")
        assert said.err.startswith("rankwatch: No agent watches a job, pod or node no/such-job.")

        command.said(r"(rank0 .*: recording)")
        command.process.send_signal(signal.SIGINT)
        assert command.process.wait(60) == 130, command.log()
    assert len(list(services.api.captures(state="cancelled"))) == 1
    wait_until(lambda: not list(services.folder.glob("n0/outbox/*")), "the agent to let go")
    job.wait_for_steps(5)
