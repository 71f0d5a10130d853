"""Jobs that their frameworks start in their own ways. `bench_frameworks` runs and times every check."""

import os

import pytest

from tests.edge_agent.ebpf.watching import need_uprobes
from tests.frameworks.cgroups import may_make_cgroups
from tests.frameworks.checks import CHECKS, found, go_on
from tests.frameworks.trials import Trials
from tests.jobs import DEADLINE_S
from tests.servers import start_up

pytestmark = pytest.mark.live

# A busy machine really does slow ranks down.
THRESHOLDS = "".join(
    f'severity.{kind} = "off"\n' for kind in ("straggler", "imbalance", "slowdown", "network_fault")
)


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    need_uprobes()
    if not may_make_cgroups():
        pytest.skip("Cannot make a cgroup")
    folder = tmp_path_factory.mktemp("up")
    (folder / "thresholds.toml").write_text(THRESHOLDS)
    with start_up(folder, "--only-tree", os.getpid(), "--thresholds", folder / "thresholds.toml") as up:
        yield Trials(up.ready(), folder / "data")


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("framework", "fault"),
    [
        ("ray", "sigkill"),
        ("lightning", "exception"),
        ("jax", "sigkill"),
        long("ray", "stuck_one"),
        long("jax", "stuck_one"),
        long("trainer", "oom"),
        long("deepspeed", "stuck_one"),
        long("fsdp", "stuck_all"),
        long("pipelining", "exception"),
        long("elastic", "sigkill"),
    ],
)
def test_it_is_one_job_with_all_its_ranks_and_a_fault_gets_its_rank(trials, tmp_path, framework, fault):
    with trials.start(tmp_path, framework, ranks=2) as trial:
        trial.job.wait_for_steps(15)
        assert found(trial).misses == []
        outcome = CHECKS[fault].run._replace(within_s=DEADLINE_S, aftermath=go_on)(trial)
        assert outcome.misses == [], outcome.records
