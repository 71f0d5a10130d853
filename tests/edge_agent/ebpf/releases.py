"""Other releases of torch, for the `long` tests."""

import subprocess
import sys

import pytest

LONG = [pytest.mark.long, pytest.mark.timeout(1800)]


def pinned_and(*releases):
    """The parameters of a fixture."""
    return ["pinned", *(pytest.param(each, marks=LONG) for each in releases)]


def python_with(release, folder):
    """Return an interpreter that has this release, which is downloaded unless it is the pinned one."""
    if release == "pinned":
        return sys.executable
    uv, python = [sys.executable, "-m", "uv", "--quiet"], folder / "venv/bin/python"
    subprocess.run([*uv, "venv", "--python", sys.executable, folder / "venv"], check=True)
    subprocess.run([*uv, "pip", "install", "--python", python, f"torch=={release}", "numpy"], check=True)
    return python
