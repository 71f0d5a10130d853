import json

import numpy as np
import pytest

from profile_analysis.diff.significance import shift
from tests.profile_analysis.made import GEMM, MadeTrace, save_snapshot, segment, steady


def test_a_slower_kernel_is_named_with_its_operator(cli, tmp_path):
    base, new = steady().save(tmp_path / "a.json"), steady(kernel_us=1180).save(tmp_path / "b.json")
    status, out, _ = cli("diff", base, new, "--json")
    (change,) = json.loads(out)["changes"]
    assert status == 0, "there is no gate without --fail-over"
    assert (
        change["change_ratios"]["step_median_us"]
        == change["change_ratios"]["step_p99_us"]
        == pytest.approx(0.2)
    )
    assert change["kernels"] == [
        {"name": GEMM, "operator": "aten::mm", "base_us": 980, "new_us": 1180, "change_us": 200}
    ]
    assert [cli("diff", base, new, "--fail-over", limit)[0] for limit in ("19%", "21%")] == [1, 0]


def test_with_one_step_the_gate_trusts_the_figures_and_says_so(cli, tmp_path):
    base, new = steady(1).save(tmp_path / "a.json"), steady(1, 1500).save(tmp_path / "b.json")
    status, out, _ = cli("diff", base, new, "--fail-over", "10%")
    assert status == 1 and "too few steps" in out


def test_snapshots_are_compared_by_stack(cli, tmp_path):
    base = save_snapshot(tmp_path / "a.pickle", [segment(0, (100, "weights"), (20, "cache"))])
    new = save_snapshot(tmp_path / "b.pickle", [segment(0, (100, "weights"), (70, "cache"))])
    status, out, _ = cli("diff", base, new, "--fail-over", "10%", "--json")
    ((row,),) = (change["memory"] for change in json.loads(out)["changes"])
    assert (status, row["change_bytes"], row["stack"][-1]["function"]) == (1, 50 << 20, "cache")
    assert "cache (/job/train.py:10)" in cli("diff", base, new)[1]


def test_what_cannot_be_compared_is_refused(cli, tmp_path):
    (tmp_path / "run").mkdir()
    trace = steady().save(tmp_path / "run/a.json")
    (tmp_path / "run/b.json").write_bytes(trace.read_bytes()[:-99])
    snapshot = save_snapshot(tmp_path / "a.pickle", [segment(0, (1, "weights"))])
    stepless = MadeTrace()
    stepless.kernel(GEMM, 10, 8000)
    for arguments, words in (
        ((trace, stepless.save(tmp_path / "whole.json")), "whole.json has none"),
        ((trace, snapshot), "neither steps nor memory"),
        ((trace, tmp_path / "run"), "cut off"),
        ((trace, trace, "--fail-over", "0.1"), "such as 10%"),
    ):
        status, out, errors = cli("diff", *arguments)
        assert (status, out) == (2, "") and words in errors


@pytest.mark.parametrize("steps", [10, 30, 200])
def test_noise_is_rarely_called_change_and_a_fifth_nearly_always(steps):
    generator = np.random.default_rng(0)

    def run(level=1.0, disturbed=0.1):
        return level * generator.normal(1, 0.03, steps) + (
            generator.random(steps) < disturbed
        ) * generator.exponential(0.3, steps)

    assert sum(shift(run(), run()).real for _ in range(300)) <= 1
    assert sum(shift(run(), run(1.2)).real for _ in range(300)) >= (295 if steps > 10 else 180)
    if steps > 10:
        assert sum(shift(run(), run(disturbed=0.5)).real for _ in range(300)) <= 30, "a noisy neighbour"
