import pytest

from edge_agent.kubernetes.annotations import Profiling
from rankwatch.errors import RankwatchError
from rankwatch_cli.options.profiling import ProfilingOptions
from tests.captures.fleet import rank_of

RULES = ["prod/*=off", "team/llama*=Periodic:memory,cpu", "team/*=continuous"]
DEFAULT_TYPES = ("cpu", "gpu_kernel")


@pytest.mark.parametrize(
    ("job", "pod", "mode", "types"),
    [
        ("other/bert", Profiling(), "ondemand", DEFAULT_TYPES),
        ("team/llama-7b", Profiling(), "periodic", ("cpu", "memory")),
        ("team/bert", Profiling(), "continuous", DEFAULT_TYPES),
        ("other/bert", Profiling(enabled=True), "continuous", DEFAULT_TYPES),
        ("team/bert", Profiling(mode="periodic", types=("gpu",)), "periodic", ("gpu",)),
        ("team/bert", Profiling(enabled=False, mode="periodic"), "off", DEFAULT_TYPES),
        ("prod/bert", Profiling(enabled=True, mode="continuous"), "off", DEFAULT_TYPES),
    ],
)
def test_a_pod_comes_before_the_rules_but_cannot_undo_off(job, pod, mode, types):
    assert ProfilingOptions(profiling_rule=RULES).settings().policy(rank_of(1, 0, job), pod) == (mode, types)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"profiling_rule": ["team/*"]}, "PATTERN=MODE"),
        ({"profiling_rule": ["team/*=always"]}, "The modes are"),
        ({"profiling_rule": ["team/*=periodic:"]}, "takes some of"),
        ({"profiling_types": "cpu,disk"}, "--profiling-types"),
        ({"stacks_minutes": float("nan")}, "--stacks-minutes"),
    ],
)
def test_a_mistyped_flag_is_named(flags, words):
    with pytest.raises(RankwatchError, match=words):
        ProfilingOptions(**flags).settings()
