"""Keeps a finding open after its evidence has ended, for as long as the job stays as slow."""

from dataclasses import replace
from typing import Any

import numpy as np

from stream_processors.engine.arrays import typical
from stream_processors.engine.detector import Finding, Verdict, View
from stream_processors.engine.pace import BASELINE_STEPS

# By subject, as JSON values, so that a detector's state can hold it.
Held = dict[str, dict[str, Any]]

# Where the job was never seen without the fault, its cost is an estimate, and this much of a gain will do.
_SURE_GAIN_RATIO = 0.05


def hold(held: Held, finding: Finding, now: float, step_s: float, rise_s: float) -> None:
    """Note a finding about steps of some length. `rise_s` is what the fault added, or NaN if unknown."""
    gain_s = rise_s / 2 if rise_s > 0 else min((finding.cost or 1) / 2, _SURE_GAIN_RATIO) * step_s
    before = held.get(finding.subject)
    if before:
        finding = replace(finding, started=min(finding.started, before["finding"]["started"]))
    held[finding.subject] = {
        "finding": dict(vars(finding)),
        "since": before["since"] if before else now,
        "recovered_s": step_s - gain_s,
        "recovering": False,
    }


def verdict_on(held: Held, view: View) -> Verdict | None:
    """Repeat the findings that still hold, and clear every other open subject."""
    if view.replaced:
        held.clear()
    window = view.windows.steps.window
    if not (held or view.open) or not (window.fresh or view.windows.device_window):
        return None
    verdict = Verdict(cleared=set(view.open) - set(held))
    for subject, entry in list(held.items()):
        if entry["recovering"] and subject not in view.open:
            del held[subject]
            continue
        lengths = (
            window["length"][window.since(entry["since"])][-BASELINE_STEPS:] if len(window) else np.zeros(0)
        )
        entry["recovering"] = len(lengths) == BASELINE_STEPS and typical(lengths) <= entry["recovered_s"]
        if entry["recovering"]:
            verdict.cleared.add(subject)
        else:
            verdict.findings.append(Finding(**entry["finding"]))
    return verdict
