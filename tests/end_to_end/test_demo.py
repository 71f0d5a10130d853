"""`make demo` as the README gives it, and the same demo without root."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.edge_agent.ebpf.watching import need_uprobes
from tests.end_to_end.diagnosed.faulty_jobs import line_of
from tests.jobs import EXAMPLES

pytestmark = pytest.mark.live

AS_NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
WITHOUT_CAPABILITIES = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]


def unprivileged_python():
    """Return a Python with our packages and no privileges. Root's own may be out of others' reach."""
    if os.geteuid():
        return [sys.executable]
    path = f"PYTHONPATH={EXAMPLES.parent}{os.pathsep}{sysconfig.get_path('purelib')}"
    system_python = shutil.which(f"python{sysconfig.get_python_version()}", path=os.defpath)
    for python in filter(None, (sys.executable, system_python)):
        command = [*AS_NOBODY, "env", "HOME=/nonexistent", path, python]
        if (
            subprocess.run(
                [*command, "-P", "-c", "import edge_agent, numpy"], capture_output=True, check=False
            ).returncode
            == 0
        ):
            return command
    return [*WITHOUT_CAPABILITIES, sys.executable]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("user", ["root", pytest.param("unprivileged", marks=pytest.mark.long)])
def test_the_demo_finds_the_slow_rank_and_the_leak_with_its_rate(user, tmp_path):
    if user == "root":
        need_uprobes()
    command = ["make", "-s", "demo"] if user == "root" else [*unprivileged_python(), EXAMPLES / "demo.py"]
    environment = os.environ | {"XDG_STATE_HOME": str(tmp_path)}
    with subprocess.Popen(
        command,
        cwd=EXAMPLES.parent,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as demo:
        try:
            output, _ = demo.communicate()
        finally:
            demo.terminate()
    assert demo.returncode == 0, output
    assert ("rankwatch run" in output) == (user == "unprivileged")
    assert re.search(r"straggler.* rank 2 ", output)
    assert re.search(r"memory_growth.* rank 1 ", output)
    rate = re.search(r"gains ([\d.]+) MB of host memory a second", output.partition("memory_growth")[2])
    assert float(rate[1]) == pytest.approx(5, rel=0.25)
    assert re.search(r"The slow function: \S*compute \(training\.py:", output), output
    assert f"end_step (training.py:{line_of('self._leaked.append')})" in output, output
    assert re.search(r"The console is at http://127\.0\.0\.1:\d+", output)
