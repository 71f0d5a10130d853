"""Run the live detectors on recorded tables or Flight Recorder dumps."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from rankwatch._internal.formatting import counted, duration
from rankwatch._internal.model.thresholds import load_policy
from rankwatch.anomalies import to_dict
from rankwatch.v1.summary_pb2 import NodeClock
from rankwatch_cli.options.shared import Json, Thresholds
from rankwatch_cli.output.terminal import new_console, plain, print_anomalies, print_json
from stream_processors.engine.offline.recording import Recording
from stream_processors.engine.offline.run import evaluate_recording
from stream_processors.readers import read_recording

# Only the clocks with the largest offsets are shown. `--json` has them all.
_CLOCKS_SHOWN = 8


def command(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH...",
            help="Operations or memory tables, nvidia-smi logs or Flight Recorder dumps of one job, "
            "or folders of them. Files may be gzipped.",
        ),
    ],
    json: Json = False,
    thresholds: Thresholds = None,
) -> None:
    """Run the live detectors on recorded tables or Flight Recorder dumps."""
    policy = load_policy(thresholds)
    recording, warnings = read_recording(paths)
    judgement = evaluate_recording(recording, policy)
    warnings += judgement.warnings
    if json:
        anomalies = [to_dict(anomaly) for anomaly in judgement.anomalies]
        clocks = [_clock_to_dict(clock) for clock in judgement.clocks]
        print_json({"anomalies": anomalies, "clocks": clocks, "warnings": warnings})
        return
    console = new_console()
    console.print(plain(_describe(recording)), style="dim", end="\n\n")
    print_anomalies(console, judgement.anomalies)
    for line in _describe_clocks(judgement.clocks):
        console.print(plain(line))
    for warning in warnings:
        console.print(plain(f"Warning: {warning}"), style="yellow")


def _clock_to_dict(clock: NodeClock) -> dict[str, object]:
    error_s = clock.error_s if clock.HasField("error_s") else None
    return {"node": clock.node, "offset_s": clock.offset_s, "drift_ppm": clock.drift_ppm, "error_s": error_s}


def _describe(recording: Recording) -> str:
    """Say what was read, so that "No anomalies" cannot be taken for more than it covers."""
    parts = []
    tables = (
        (recording.operations and (recording.operations.rank, recording.operations.start_ns), "operations"),
        (recording.memory and (recording.memory.rank, recording.memory.time_ns), "memory readings"),
    )
    for columns, noun in tables:
        if columns:
            rank, time_ns = columns
            ranks, span_s = counted(len(np.unique(rank)), "rank"), np.ptp(time_ns) / 1e9
            parts.append(f"{len(rank):,} {noun} of {ranks} over {duration(span_s)}")
    return f"{recording.name}: {' and '.join(parts) or 'no operations'}."


def _describe_clocks(clocks: list[NodeClock]) -> list[str]:
    # The reference node has an error bound too, of zero.
    measured = [clock for clock in clocks if clock.HasField("error_s")]
    if len(measured) < 2:
        return []
    shown = sorted(measured, key=lambda clock: -abs(clock.offset_s))[:_CLOCKS_SHOWN]
    width = max(len(clock.node) for clock in shown)
    which = "" if len(shown) == len(measured) else f" (the {len(shown)} furthest of {len(measured):,})"
    return [f"Clocks, against that of the lowest rank's node{which}:"] + [
        f"  {clock.node:<{width}}  {clock.offset_s * 1e3:+,.3f} ms ± {clock.error_s * 1e3:,.3f}, "
        f"drift {clock.drift_ppm:+.1f} ppm"
        for clock in shown
    ]
