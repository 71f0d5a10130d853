"""What the tests of recording share."""

import ast
import gzip
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from edge_agent.captures.recorder.node_capture import record
from edge_agent.captures.recorder.plan import Plan
from edge_agent.captures.recorder.processes import ProcessRef
from profile_analysis.analysis import analyze
from profile_analysis.export.document import analysis_document
from tests.edge_agent.probe.listening import run_prefix
from tests.jobs import wait_until

PUPPET = Path(__file__).parent / "jobs/puppet.py"
WITHOUT_PRIVILEGES = [] if os.geteuid() else ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]


def capture(pid, folder, types, **plan):
    """Record one process, and return its outcome and those of its types."""
    options = {name: plan.pop(name) for name in ("cancel", "on_progress", "roots") if name in plan}
    (outcome,) = record([ProcessRef(pid)], Plan(types.split(","), start_delay_s=0, **plan), folder, **options)
    return outcome, {each.type: each for each in outcome.types}


def report_on(folder):
    return analysis_document(analyze([folder]))


def trace_in(folder):
    """The events of the one trace, and the size of its JSON."""
    (path,) = folder.glob("*/trace.json.gz")
    text = gzip.decompress(path.read_bytes())
    return [event for event in json.loads(text)["traceEvents"] if event["ph"] == "X"], len(text)


def place_of(text, path=PUPPET):
    """The file and number of the one line that holds the text."""
    (number,) = [n for n, line in enumerate(path.read_text().splitlines(), 1) if text in line]
    return str(path), number


def first_growth(pool):
    frame = pool["growth"][0]["stack"][0]
    return frame["file"], frame["line"]


def leaks_in(report):
    return [finding["evidence"] for finding in report["findings"] if finding["kind"] == "leak"]


class Puppet:
    def __init__(self, process):
        self.process, self.pid = process, process.pid

    def do(self, line):
        print(line, file=self.process.stdin, flush=True)
        return ast.literal_eval(self.process.stdout.readline())

    def value(self, expression):
        return self.do(f"answer = {expression}")

    def switch_to(self, work):
        self.do(f"kept.clear(); work = {work}")

    def wait_for_turns(self, count=2):
        wanted = self.value("turns") + count
        wait_until(lambda: self.value("turns") >= wanted, "the job to go on")

    def wait_until_as_before(self):
        wait_until(lambda: not self.value("traces_of_a_capture()"), "the capture to clear away")
        self.wait_for_turns()


@contextmanager
def puppet(folder, *flags, device="cpu", environment=None):
    """It runs under `rankwatch run`, with no agent and no privileges."""
    command = [*WITHOUT_PRIVILEGES, *run_prefix(folder, *flags), sys.executable, PUPPET]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | (environment or {}) | {"PUPPET_DEVICE": device, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        try:
            job = Puppet(process)
            job.wait_for_turns()
            yield job
        finally:
            process.kill()
