"""Keeps a finding open after its evidence has ended, for as long as the job stays slow."""

import msgspec
import numpy as np

from stream_processors.engine.detectors.base import Finding, Verdict, View
from stream_processors.engine.steps.baseline import BASELINE_STEPS
from stream_processors.engine.support.arrays import median_of_all
from stream_processors.engine.support.state_codec import Saved

# If the job was never seen without the fault, a step that is this much shorter counts as recovery.
_SURE_GAIN_RATIO = 0.05


class HeldFinding(Saved):
    """A finding that is repeated until the steps are short again."""

    finding: Finding
    # In job time, when it was first held.
    since: float
    # The step time at or below which the fault counts as gone, and whether the last steps were that short.
    recovered_s: float
    recovering: bool = False


Held = dict[str, HeldFinding]


def hold(held: Held, finding: Finding, now: float, step_s: float, rise_s: float) -> None:
    """Hold a finding about steps of `step_s`. `rise_s` is how much the fault added, or NaN if unknown."""
    gain_s = rise_s / 2 if rise_s > 0 else min((finding.cost or 1) / 2, _SURE_GAIN_RATIO) * step_s
    before = held.get(finding.subject)
    if before:
        finding = msgspec.structs.replace(finding, started=min(finding.started, before.finding.started))
    held[finding.subject] = HeldFinding(finding, before.since if before else now, step_s - gain_s)


def verdict_on(held: Held, view: View) -> Verdict | None:
    """Repeat the findings that still hold, and clear every other open subject."""
    if view.replaced:
        held.clear()
    window = view.window
    if not (held or view.open_subjects) or not (window.fresh or view.job.device_window):
        return None
    verdict = Verdict(cleared=set(view.open_subjects) - set(held))
    for subject, entry in list(held.items()):
        if entry.recovering and subject not in view.open_subjects:
            del held[subject]
            continue
        lengths = (
            window["length"][window.since(entry.since)][-BASELINE_STEPS:] if len(window) else np.zeros(0)
        )
        entry.recovering = len(lengths) == BASELINE_STEPS and median_of_all(lengths) <= entry.recovered_s
        if entry.recovering:
            verdict.cleared.add(subject)
        else:
            verdict.findings.append(entry.finding)
    return verdict
