"""Findings about single steps: slow steps, and a loss or gradient norm that jumps."""

import numpy as np

from profile_analysis.findings.finding import Finding, time_finding
from profile_analysis.per_rank.rank import RankProfile
from profile_analysis.support.kernel_names import short_name
from rankwatch._internal.formatting import counted, duration_us

_MAX_LISTED_STEPS = 20


def _rows(profile: RankProfile, *endings: str) -> list[int]:
    return [row for row, each in profile.outliers.items() if any(r.endswith(endings) for r in each.reasons)]


def slow_steps(profile: RankProfile) -> list[Finding]:
    steps, rows = profile.steps, _rows(profile, "slow")
    # In a server, the repeating pattern is its batches, whose length depends on the requests.
    if not rows or (steps.source == "pattern" and not profile.trains):
        return []
    typical_us = float(np.median(steps.duration))
    worst = max(rows, key=lambda row: steps.duration[row])
    summary = (
        f"{counted(len(rows), 'step')} of {len(steps):,} ran long: step {steps.number[worst]} took "
        f"{duration_us(steps.duration[worst])} against a typical {duration_us(typical_us)}"
    )
    differences = profile.outliers[worst].differences
    summary += f", with most of the excess in {short_name(differences[0].name)}." if differences else "."
    advice = [
        "Its collectives took longer: look at the other ranks and the network in that step."
        if "comm_spike" in profile.outliers[worst].reasons
        else "Look for periodic work in those steps (checkpoints, evaluation, logging, garbage collection, "
        "recompilation) and move it off the training thread."
    ]
    evidence = {"steps": steps.number[rows][:_MAX_LISTED_STEPS].tolist(), "typical_us": typical_us}
    excess_us = float((steps.duration[rows] - typical_us).sum())
    return time_finding(profile, "slow_steps", excess_us, summary, evidence, advice)


def unstable_training(profile: RankProfile) -> list[Finding]:
    broken = _rows(profile, "loss_not_finite")
    rows = broken or _rows(profile, "loss_spike", "norm_spike", "norm_not_finite")
    if not rows:
        return []
    numbers = profile.steps.number[rows][:_MAX_LISTED_STEPS].tolist()
    what = "The loss is not finite" if broken else "The loss or the gradient norm jumps"
    summary = f"{what} in {counted(len(rows), 'step')}, first in step {numbers[0]}."
    advice = [
        "Look at the batch of that step, and run it again under torch.autograd.detect_anomaly().",
        "Clip gradients (clip_grad_norm_), lower the learning rate or lengthen its warm-up; prefer "
        "bfloat16 to float16.",
    ]
    # The steps concerned did no useful work.
    wasted = float(profile.steps.duration[rows].sum() / max(profile.steps.duration.sum(), 1e-3))
    files = [profile.trace.path]
    return [Finding("unstable_training", summary, {"steps": numbers}, advice, wasted, files=files)]


RULES = (slow_steps, unstable_training)
