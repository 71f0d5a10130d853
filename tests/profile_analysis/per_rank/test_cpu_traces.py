"""Traces that the installed PyTorch records here."""

import json

import pytest

from tests.profile_analysis.made import kinds

pytestmark = [pytest.mark.live, pytest.mark.quiet]


def test_a_leak_is_traced_to_its_function(recorded, analyze):
    document = analyze(recorded / "troubled.json")
    (pool,) = document["memory"]
    leak = pool["growth"][0]
    assert (pool["device"], leak["bytes"], leak["count"]) == ("host", 12 << 20, 12)
    assert [frame["function"] for frame in leak["stack"][:2]] == ["keep_activations", "troubled"]
    (finding,) = (finding for finding in document["findings"] if finding["kind"] == "leak")
    assert "keep_activations" in finding["summary"] and finding["evidence"]["bytes_per_step"] == 1 << 20


def test_steps_carry_their_loss_and_outliers_their_reason(recorded, analyze):
    document = analyze(recorded / "troubled.json")
    steps = {step["step"]: step for step in document["ranks"][0]["steps"]}
    losses = json.loads((recorded / "losses.json").read_text())
    assert [steps[n]["loss"] for n in range(2, 10)] == pytest.approx([losses[str(n)] for n in range(2, 10)])
    assert steps[10]["loss"] is None and "loss_not_finite" in steps[10]["reasons"]
    assert steps[7]["outlier"] and steps[7]["differences"][0]["name"] == "save_checkpoint"
    assert {"slow_steps", "unstable_training"} <= set(kinds(document))


def test_a_healthy_profile_gets_no_finding(recorded, analyze):
    document = analyze(recorded / "healthy.json")
    assert document["findings"] == []
    (rank,) = document["ranks"]
    assert rank["gpu_span_us"] == 0 and rank["top_operators"][0]["name"] in ("aten::mm", "aten::addmm")


def test_steps_without_markers_follow_the_loop(recorded, analyze):
    (rank,) = analyze(recorded / "unmarked.json")["ranks"]
    assert (rank["step_source"], len(rank["steps"])) == ("pattern", 7)


def test_a_slow_data_set_starves_the_loop(recorded, analyze):
    assert kinds(analyze(recorded / "starved.json"))[0] == "input_starvation"


@pytest.mark.long
def test_diff_fails_on_a_regression_of_a_fifth_and_names_the_operator(recorded, cli):
    status, out, _ = cli("diff", recorded / "base", recorded / "slow", "--fail-over", "10%", "--json")
    (change,) = json.loads(out)["changes"]
    assert (status, change["verdict"], change["operators"][0]["name"]) == (1, "slower", "aten::sort")
    status, out, _ = cli("diff", recorded / "base", recorded / "slow", "--fail-over", "10%")
    assert status == 1 and "aten::sort" in out and "FAILED" in out


@pytest.mark.long
@pytest.mark.parametrize("pair", [("base", "same"), ("same", "base"), ("slow", "base")])
def test_diff_passes_the_same_code_and_an_improvement(recorded, cli, pair):
    status, out, _ = cli("diff", *(recorded / name for name in pair), "--fail-over", "10%")
    assert status == 0 and "PASSED" in out


def test_a_sweep_is_tabulated_by_batch_size(recorded, cli):
    paths = [recorded / f"sweep/batch{size}.json" for size in (16, 64, 256)]
    profiles = json.loads(cli("diff", *paths, "--json")[1])["profiles"]
    assert [profile["batch_size"] for profile in profiles] == [16, 64, 256]
    assert profiles[2]["samples_per_s"] == pytest.approx(256 * profiles[2]["steps_per_s"])
    assert profiles[2]["peak_bytes"] > profiles[0]["peak_bytes"]
    assert "█" in cli("diff", *paths)[1]
