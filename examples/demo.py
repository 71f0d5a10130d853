"""Start an ordinary PyTorch job, then rankwatch. Plant a slow rank and a leak, and watch both being found.

It ends with the slow function and the leaking line, from captures that rankwatch takes by itself. It exits
with 1 unless both faults are found and no other rank is blamed.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from edge_agent.collector import Roots
from edge_agent.ebpf.toolchain import UnavailableError, compile_programs
from rankwatch.anomalies import from_dict
from rankwatch_cli.output.terminal import new_console, plain, print_anomaly

RANKS = 4
PLANTED = {"straggler": [2], "memory_growth": [1]}
FAULTS = ["--slow-rank", "2", "--slow-ratio", "0.25", "--leak-rank", "1", "--leak-mb-per-s", "5"]
# A few seconds of the healthy job, to show that it raises nothing.
HEALTHY_STEPS = 100
# Several times what each stage takes on two busy cores.
DEADLINE_S = 240
# With --keep-running the leak must stop some time. This much longer costs 900 MB.
FAULTS_GO_ON_S = 180
FINDS = {"straggler": "The slow function", "memory_growth": "The leaking line"}
RANKWATCH = [sys.executable, "-m", "rankwatch_cli"]

console = new_console()


class DemoError(Exception):
    """The demo did not go as it should."""


class Child:
    """A process whose output goes to a file."""

    def __init__(self, process: subprocess.Popen[bytes], log: Path) -> None:
        self.process = process
        self.log = log

    def said(self, pattern: str) -> re.Match[str] | None:
        return re.search(pattern, self.log.read_text(errors="replace"))


@contextlib.contextmanager
def started(command: list[str], log: Path) -> Iterator[Child]:
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0
        )
    try:
        yield Child(process, log)
    finally:
        process.terminate()
        process.wait()


def wait_for(condition: Callable[[], Any], what: str, *children: Child) -> Any:
    deadline = time.monotonic() + DEADLINE_S
    while not (result := condition()):
        ended = [child for child in children if child.process.poll() is not None]
        if ended or time.monotonic() > deadline:
            log = (ended or children)[-1].log.read_text(errors="replace")
            raise DemoError(f"Gave up waiting for {what}.\n{log[-3000:]}")
        time.sleep(0.25)
    return result


def fetch(server: str, route: str) -> list[dict[str, Any]]:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{server}/api/v1/{route}", timeout=30) as response:
        return json.load(response)[route]


def job_command(folder: Path) -> list[str]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
    command += [
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        str(Path(__file__).with_name("train_ddp.py")),
    ]
    command += [*FAULTS, "--faults-while", str(folder / "faults")]
    if problem := why_not_from_outside():
        console.print(f"   No uprobes here ({problem}), so it starts through `rankwatch run`.", style="dim")
        return [*RANKWATCH, "run", "--data-dir", str(folder / "data"), "--", *command]
    return command


def why_not_from_outside() -> str | None:
    try:
        compile_programs(Roots())
    except UnavailableError as error:
        return str(error).partition(":")[0]
    return None


def show_findings(server: str, *children: Child) -> None:
    planted_s = time.monotonic()
    seen: dict[str, dict[str, Any]] = {}

    def all_found() -> bool:
        for record in fetch(server, "anomalies"):
            if record["id"] not in seen:
                console.print(f"After {time.monotonic() - planted_s:.0f} s:", style="dim")
                print_anomaly(console, from_dict(record))
            seen[record["id"]] = record
        return {record["kind"] for record in seen.values()} >= PLANTED.keys()

    wait_for(all_found, "both faults to be found", *children)
    for record in seen.values():
        if record["ranks"] and PLANTED.get(record["kind"]) != record["ranks"]:
            raise DemoError(f"Ranks {record['ranks']} were wrongly blamed for {record['kind']}.")


def is_diagnosed(record: dict[str, Any]) -> bool:
    diagnosis = record.get("diagnosis", {"state": "running"})
    # A slow rank whose first capture shows nothing is captured again at once.
    again = (record["kind"], diagnosis["state"], diagnosis.get("attempt")) == ("straggler", "inconclusive", 1)
    return diagnosis["state"] != "running" and not again


def show_causes(server: str, job: Child, up: Child) -> None:
    def diagnosed() -> list[dict[str, Any]]:
        records = [each for each in fetch(server, "anomalies") if PLANTED.get(each["kind"]) == each["ranks"]]
        by_kind = {each["kind"]: each for each in reversed(records) if is_diagnosed(each)}
        return [by_kind[kind] for kind in FINDS] if by_kind.keys() == FINDS.keys() else []

    for record in wait_for(diagnosed, "the captures of both ranks", job, up):
        diagnosis = record["diagnosis"]
        frame = diagnosis.get("location")
        place = f"{frame['function']} ({Path(frame['file']).name}:{frame['line']})" if frame else "not found"
        console.print(f"   {FINDS[record['kind']]}: {place}", style="bold")
        console.print(f"   {plain(diagnosis['summary'])}")
        if diagnosis["state"] == "failed":
            console.print(up.log.read_text(errors="replace")[-3000:], style="dim")
        console.print(f"   {server}/anomalies/{record['id']}\n", style="dim")


def keep_running(server: str, folder: Path, *children: Child) -> None:
    console.print(f"The console stays at {server} until you press Ctrl-C.", style="bold")
    console.print(
        f"The faults end in {FAULTS_GO_ON_S // 60} minutes, so that you can see it recover.", style="dim"
    )
    faults_end_s = time.monotonic() + FAULTS_GO_ON_S
    with contextlib.suppress(KeyboardInterrupt):
        while not (ended := [child for child in children if child.process.poll() is not None]):
            if time.monotonic() > faults_end_s:
                (folder / "faults").unlink(missing_ok=True)
            time.sleep(1)
        raise DemoError(f"A part of the demo has ended.\n{ended[0].log.read_text(errors='replace')[-3000:]}")


def demonstrate(folder: Path, *, keep: bool) -> None:
    console.print(
        f"1. Starting a PyTorch job of {RANKS} ranks that knows nothing of rankwatch.", style="bold"
    )
    with started(job_command(folder), folder / "job.log") as job:
        wait_for(lambda: job.said("step=20 "), "the job to train", job)
        console.print("2. It is training. Starting `rankwatch up` beside it.", style="bold")
        command = [*RANKWATCH, "up", f"--only-tree={job.process.pid}", f"--data-dir={folder / 'data'}"]
        command += ["--diagnose", "--grpc=127.0.0.1:0", "--http=127.0.0.1:0"]
        with started(command, folder / "up.log") as up:
            server = wait_for(lambda: up.said(r"serving (\S+)\n"), "rankwatch to start", job, up)[1]
            console.print(f"   The console is at {server}")

            def measured() -> list[dict[str, Any]]:
                return [each for each in fetch(server, "jobs") if each["steps"] >= HEALTHY_STEPS]

            [seen] = wait_for(measured, "rankwatch to see the job's steps", job, up)
            console.print(
                f"   Found {seen['name']}: {seen['coverage']['ranks_reporting']} ranks, "
                f"{1000 * seen['step_time_s']:.0f} ms a step, {seen['state']}."
            )
            console.print("3. Making rank 2 a quarter slower, and rank 1 leak 5 MB/s.", style="bold")
            console.print("   Growth must go on for about a minute to count as a leak.\n", style="dim")
            (folder / "faults").touch()
            show_findings(server, job, up)
            console.print(
                "4. rankwatch captures both ranks by itself, to find the code at fault.", style="bold"
            )
            show_causes(server, job, up)
            console.print("Both faults were found, and no other rank was blamed.", style="bold green")
            if keep:
                keep_running(server, folder, job, up)
            else:
                console.print("To look around the console, keep it running: `make demo KEEP=1`.", style="dim")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep-running", action="store_true", help="leave the job and the console running")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="rankwatch-demo-") as folder:
            demonstrate(Path(folder), keep=arguments.keep_running)
    except DemoError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


if __name__ == "__main__":
    sys.exit(main())
