"""The benchmark must not pass a wrong answer."""

import time
from types import SimpleNamespace

import pytest

from benchmarks import bench_frameworks as bench
from tests.frameworks.checks import CHECKS, Outcome, go_on
from tests.frameworks.launchers import LAUNCHERS
from tests.frameworks.trials import Report


def record(kind="crash", ranks=(1,), cause="oom_killer"):
    return {"id": kind, "kind": kind, "ranks": list(ranks), "cause": cause}


def misses(*records, after_s=2, already_open=()):
    """Judge these as the API's answers to an OOM kill of rank 1."""
    began_s = time.time()
    trial = SimpleNamespace(
        job=SimpleNamespace(ranks=3),
        open_anomalies=lambda: already_open,
        news=list,
        follow=lambda reports, *_: reports.extend(Report(each, began_s + after_s) for each in records),
    )
    return CHECKS["oom"].run._replace(plant=lambda _: began_s, aftermath=go_on)(trial).misses


def test_the_right_answer_passes_beside_an_anomaly_of_an_earlier_check():
    leak = record("memory_growth")
    assert misses(leak, record(), already_open=[leak]) == []


@pytest.mark.parametrize(
    "records",
    [
        [],
        [record(ranks=[0])],
        [record(ranks=[0, 1])],
        [record(ranks=[])],
        [record(cause="signal")],
        [record(), record("hang")],
        [record(ranks=[2]), record()],
    ],
)
def test_a_wrong_answer_misses(records):
    assert misses(*records)


def test_a_late_answer_misses():
    assert misses(record(), after_s=11) == ["later than 10 s"]


def test_every_check_is_run_once_for_elastic_torchrun():
    runs = bench.chosen_runs(list(LAUNCHERS), list(CHECKS))
    assert sorted(name for each, run in runs if each == "elastic" for name in run.checks) == sorted(CHECKS)


def test_the_table_explains_a_miss_and_sets_the_probes_checks_apart():
    results = {("fsdp", "sigkill"): Outcome(["later than 10 s"], 12.2), ("fsdp", "nan"): Outcome([], 4.0)}
    assert bench.table(results, ["fsdp"], ["sigkill", "nan"]).splitlines()[3:] == [
        "| **Agent as root, job untouched** |  |",
        "| SIGKILL | **missed** 12 s (1) |",
        "| **With `rankwatch run`** |  |",
        "| NaN loss on one rank | 4 s |",
        "",
        "1. later than 10 s",
    ]
