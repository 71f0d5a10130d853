"""The probe beside what jobs do. The checks themselves are in jobs/training_patterns.py, which runs once."""

import json
import re
import subprocess

import pytest

from tests.edge_agent.probe.listening import JOBS, Listener, run_prefix

pytestmark = pytest.mark.live

SCRIPT = JOBS / "training_patterns.py"


def run_checks(folder, job_python, *flags):
    with (folder / "out").open("w") as out:
        job = subprocess.Popen([*run_prefix(folder), job_python, SCRIPT, *flags], stdout=out)
    try:
        with Listener(folder, [job.pid]) as listener:
            listener.until(lambda _: job.poll() is not None, "the checks")
    finally:
        job.kill()
    assert job.wait() == 0
    return json.loads((folder / "out").read_text())


@pytest.fixture(scope="module")
def found(tmp_path_factory, job_python):
    return run_checks(tmp_path_factory.mktemp("patterns"), job_python)


@pytest.mark.parametrize("name", re.findall(r"@check\ndef (\w+)", SCRIPT.read_text()))
def test_pattern(found, name):
    assert found[name] == "passed", found[name]


@pytest.mark.long
def test_torch_compile_makes_the_same_graphs(tmp_path, job_python):
    found = run_checks(tmp_path, job_python, "--compile")
    assert found["compiling"] == found["removal"] == "passed", found
    assert found["compiled_with_probe"] == found["compiled_without_probe"] != [0, 0]
