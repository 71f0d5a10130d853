"""A release's capture of a real PyTorch process, which kept 1 MiB at each of three steps, is read whole."""

import json

import pytest

from rankwatch_cli.main import run
from tests.released.stored import V1, assert_same, read_json


@pytest.fixture
def analyses(capsys, monkeypatch):
    """Today's analysis, and the release's."""
    monkeypatch.chdir(V1)
    assert run(["analyze", "capture", "--json"]) == 0
    return json.loads(capsys.readouterr().out), read_json("capture_analysis.json.xz")


def test_the_trace_the_stacks_and_the_memory_give_the_same_figures(analyses):
    found, released = analyses
    for part in ("ranks", "cpu", "memory"):
        assert len(released[part]) == 1
        assert_same(found[part], released[part])
    assert len(found["warnings"]) == len(released["warnings"])


def test_each_step_has_its_loss_and_the_leak_its_line(analyses):
    found, _ = analyses
    assert [step["loss"] is not None for step in found["ranks"][0]["steps"]] == [True] * 3
    [leak] = [finding["evidence"] for finding in found["findings"] if finding["kind"] == "leak"]
    assert (leak["bytes_per_step"], leak["where"]) == (1 << 20, "<module> (/job/train.py:7)")
