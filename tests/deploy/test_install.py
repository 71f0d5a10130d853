"""rankwatch as users get it: in a clean environment outside the checkout. The job keeps the tests' torch."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

import tests.servers
from tests.edge_agent.ebpf.watching import need_uprobes
from tests.end_to_end.watching import watch
from tests.jobs import Job
from tests.servers import Running, start_up

pytestmark = [pytest.mark.live, pytest.mark.timeout(1200)]

ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")


@pytest.fixture(params=["3.11", pytest.param("3.13", marks=pytest.mark.long)])
def python(request):
    if request.param == sysconfig.get_python_version():
        return sys.executable
    name = f"python{request.param}"
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    found = [*pyenv.glob(f"versions/{request.param}.*/bin/{name}"), shutil.which(name)]
    assert found[0], f"{name} is not installed"
    return found[0]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Both hold what is committed. The wheel is built from the source distribution."""
    folder = tmp_path_factory.mktemp("sources")
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "clone"], check=True)
    subprocess.run([UV, "build", "--quiet", "--out-dir", folder, folder / "clone"], check=True)
    [wheel] = folder.glob("*.whl")
    return {"wheel": wheel.as_uri(), "git": f"git+{(folder / 'clone').as_uri()}", "clone": folder / "clone"}


@pytest.fixture(autouse=True)
def outside(tmp_path, monkeypatch):
    need_uprobes()
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)


def finds_the_straggler(up, job):
    watched = watch(up, job)
    watched.wait_for_steps()
    job.set_faults(True)
    assert watched.wait_for("straggler")["ranks"] == [1]
    # The page and the files that it names must be in the package too.
    page = tests.servers.get(up.http).raise_for_status().text
    assets = re.findall(r'(?:src|href)="/?([^":]+\.(?:js|css))"', page)
    assert assets and all(tests.servers.get(f"{up.http}/{asset}").is_success for asset in assets)


def test_the_wheel_has_every_file_of_every_package(sources):
    wheel = zipfile.ZipFile(sources["wheel"].removeprefix("file://")).namelist()
    packages = {name.partition("/")[0] for name in wheel if name.endswith(".py")}
    tracked = subprocess.check_output(["git", "ls-files", *packages], cwd=sources["clone"], text=True).split()
    assert len(packages) == 8 and set(tracked) <= set(wheel)


def slow_job(folder):
    return Job(folder / "job", "--slow-rank", 1, "--slow-ratio", 1, switched=True)


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_up_finds_a_straggler(python, sources, source, tmp_path, monkeypatch):
    subprocess.run([UV, "venv", "--quiet", "--python", python, "env"], check=True)
    # CI holds to the lock file, so that a new release of a dependency cannot break it.
    locked = ["-c", ROOT / "requirements.lock"] if source == "wheel" else []
    subprocess.run(
        [UV, "pip", "install", "-q", "-p", "env", *locked, f"rankwatch[all] @ {sources[source]}"], check=True
    )
    monkeypatch.setattr(tests.servers, "RANKWATCH", [tmp_path / "env/bin/rankwatch"])
    with slow_job(tmp_path) as job, start_up(tmp_path, "--only-tree", os.getpid()) as up:
        finds_the_straggler(up, job)


@pytest.mark.long
def test_the_agents_extra_alone_feeds_the_servers_alone(python, sources, tmp_path, monkeypatch):
    """They are installed as the Dockerfile and the instructions for Slurm do it."""
    for extra, absent in (("agent", "fastapi"), ("server", "capstone")):
        subprocess.run([python, "-m", "venv", extra], check=True)
        pip = [tmp_path / extra / "bin/pip", "install", "--quiet", "--no-compile"]
        subprocess.run([*pip, "-c", "requirements.lock", f".[{extra}]"], cwd=sources["clone"], check=True)
        assert not list(Path(extra).glob(f"lib/*/site-packages/{absent}"))
    monkeypatch.setattr(tests.servers, "RANKWATCH", [tmp_path / "server/bin/rankwatch"])
    for service in ("gateway", "processor", "console"):
        assert tests.servers.rankwatch(service, "--help").returncode == 0
    with slow_job(tmp_path) as job, start_up(tmp_path, "--no-agent") as up:
        monkeypatch.setattr(tests.servers, "RANKWATCH", [tmp_path / "agent/bin/rankwatch"])
        flags = ("--gateway", up.grpc, "--only-tree", os.getpid(), "--data-dir", tmp_path / "node")
        with Running(tmp_path, "agent", *flags):
            finds_the_straggler(up, job)
