"""What `make test-gpu` makes of each way in which a check can end."""

import tarfile

import pytest

from tests.gpu_checks import __main__ as runner

CHECKS = """
import time, pytest

def test_passes(tmp_path):
    (tmp_path / "events.pb").write_bytes(b"raw")
    print("\\nnote: a step takes 5 ms")

def test_fails():
    assert 1 + 1 == 3, "the sum is wrong"

def test_is_skipped():
    pytest.skip("it needs root")

def test_hangs():
    time.sleep(600)
"""


@pytest.mark.parametrize(
    ("check", "timeout_s", "outcome", "line"),
    [
        ("passes", 120, "passed", "a step takes 5 ms"),
        ("fails", 120, "failed", "the sum is wrong"),
        ("is_skipped", 120, "skipped", "it needs root"),
        ("hangs", 1, "timed out", ""),
    ],
)
def test_each_check_gets_its_outcome_and_leaves_its_events(tmp_path, check, timeout_s, outcome, line):
    (tmp_path / "test_checks.py").write_text(CHECKS)
    (scratch := tmp_path / "scratch").mkdir()
    name = f"{tmp_path}/test_checks.py::test_{check}"
    found, lines = runner.run_check(name, "not gpu", scratch / "01", timeout_s)
    assert found == outcome and line in "\n".join(lines)
    runner.save_events(scratch, tmp_path / "events.tar.gz")
    with tarfile.open(tmp_path / "events.tar.gz") as archive:
        names = archive.getnames()
    assert "01/check.log" in names
    assert any(name.endswith("events.pb") for name in names) == (check == "passes")
