"""Adds capture types to a copy of the source, as `types/base.py` says to, and captures a real process."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import edge_agent
from edge_agent.captures.recorder.types import RECORDERS
from edge_agent.probe.capture.stages import CaptureStage
from tests.edge_agent.attach.targets import IDLE, target

TABLE_LINES = """\
    OPEN_FILES = "open_files", "Open files", "How many descriptors it holds"
    MODULES = "modules", "Modules", "What it has imported"
"""
FROM_OUTSIDE = """
import os
from edge_agent.captures.recorder.outcomes import TypeOutcome
from edge_agent.captures.recorder.types.base import TypeRecorder

class OpenFiles(TypeRecorder):
    name = "open_files"
    calls = ()

    def start(self):
        self.calls += ("start",)
        self.count = len(os.listdir(f"/proc/{self.run.process.pid}/fd"))

    def stop(self):
        self.calls += ("stop",)

    def save(self):
        self.run.files.write("open_files.txt", str(self.count).encode())
        return TypeOutcome(self.name, "ok", " ".join(self.calls), ("open_files.txt",))
"""
FROM_INSIDE = """
from edge_agent.captures.recorder.types.base import ProbeRecorder

class Modules(ProbeRecorder):
    name = "modules"
    probe_files = ("modules.txt",)
"""
STAGE = """

class ModulesStage(CaptureStage):
    name = "modules"

    def _files(self):
        yield "modules.txt", [" ".join(sys.modules).encode()]
"""


def test_a_type_takes_a_file_and_a_line_and_inside_the_job_a_stage(tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    for package in ("edge_agent", "rankwatch", "rankwatch_cli"):
        shutil.copytree(Path(edge_agent.__file__).parents[1] / package, source / package)
    table = source / "rankwatch/_internal/captures/model.py"
    table.write_text(table.read_text().replace('    NETWORK = "', f'{TABLE_LINES}    NETWORK = "'))
    (source / "edge_agent/captures/recorder/types/open_files.py").write_text(FROM_OUTSIDE)
    (source / "edge_agent/captures/recorder/types/modules.py").write_text(FROM_INSIDE)
    with (source / "edge_agent/probe/capture/stages.py").open("a") as stages:
        stages.write(STAGE)

    with target(f"import colorsys\n{IDLE}") as process:
        flags = "--types", "open_files,modules,memory", "--seconds", "0.5", "--out", out, "--json"
        done = subprocess.run(
            [sys.executable, "-m", "rankwatch_cli", "capture", str(process.pid), *flags],
            cwd=source,
            env=os.environ | {"PYTHONPATH": str(source)},
            stdout=subprocess.PIPE,
            check=True,
        )
        assert process.poll() is None
    (rank,) = json.loads(done.stdout)["ranks"]
    assert (rank["state"], rank["notes"]) == ("done", ["open_files: start stop"])
    assert {"open_files.txt", "modules.txt", "memory.host.json"} <= {each["name"] for each in rank["files"]}
    assert int((out / rank["folder"] / "open_files.txt").read_text()) >= 3
    assert "colorsys" in (out / rank["folder"] / "modules.txt").read_text().split()


def test_each_type_inside_the_job_has_a_stage_that_agrees_on_its_window():
    assert {each.name: each.has_own_window for each in CaptureStage.__subclasses__()} == {
        name: kind.has_own_window for name, kind in RECORDERS.items() if kind.probe_files
    }
