"""From a fault in the real caching allocator to its line, on the timed GPU. A benchmark times it."""

import json
import os

import pytest

from tests.edge_agent.collectors.ticks import need_root
from tests.end_to_end.wasteful_jobs import Case, diagnose

pytestmark = pytest.mark.live

# They begin at the first step, and are fast, so that the test is short.
CASES = [
    Case("leak", "plain", 250e6, ranks=2),
    Case("leak", "run", 250e6),
    Case("fragmentation", "plain", 250e6),
    Case("fragmentation", "run", 250e6),
]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    possible = [case for case in CASES if case.start == "run" or os.geteuid() == 0]
    return diagnose(tmp_path_factory.mktemp("wasteful"), possible)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_leak_and_fragmentation_are_told_apart_and_each_gets_its_line(outcomes, case):
    if case.start == "plain":
        need_root()
    record = outcomes[case].record
    diagnosis = record["diagnosis"]
    assert (record["ranks"], diagnosis["state"]) == ([case.ranks - 1], "done"), json.dumps(record)
    assert diagnosis["location"]["file"].endswith(f"{case.name}.py")
    assert diagnosis["location"]["line"] == case.line
    is_fragmented = case.fault == "fragmentation"
    assert ("is fragmentation" in diagnosis["summary"]) == is_fragmented
    assert ("expandable_segments" in diagnosis["advice"][0]) == is_fragmented
    if case.start == "run":
        assert record["cause"] == case.fault
