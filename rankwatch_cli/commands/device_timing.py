"""Time a running NCCL job's collectives on its GPUs, to name a slow GPU or link."""

import time
from datetime import UTC, datetime
from typing import Annotated, Any

import typer

from rankwatch._internal.formatting import first_few
from rankwatch._internal.model.device_timing import VERDICT_S
from rankwatch.anomalies import State, to_dict
from rankwatch_cli.options.api import ApiOptions, connect
from rankwatch_cli.options.groups import option
from rankwatch_cli.options.shared import Json
from rankwatch_cli.output.terminal import new_console, plain, print_anomaly, print_json


def command(
    job: Annotated[str, typer.Argument(metavar="JOB", help="A running job's name or id.")],
    *,
    seconds: Annotated[
        int | None, option("For how long. By default 30 steps, and at least 30 s.", min=1, max=3600)
    ] = None,
    as_json: Json = False,
    options: ApiOptions,
) -> None:
    """Time every rank's NCCL operations on its GPU for a while, then print the job's open anomalies.

    It attaches the probe, which leaves afterwards. PyTorch's timing events stay on until the job ends.
    The exit status is 1 if no rank could be timed.
    """
    with connect(options) as api:
        outcome = api.request("POST", "device-timing", json={"job": job, "seconds": seconds})
        if not as_json:
            _print_outcome(outcome)
        if outcome["ranks_timed"]:
            left_s = (datetime.fromisoformat(outcome["ends_at"]) - datetime.now(UTC)).total_seconds()
            time.sleep(max(left_s, 0) + VERDICT_S)
        anomalies = list(api.anomalies(job=outcome["job_id"], state=State.OPEN))
        warnings = [warning for each in api.jobs(job=outcome["job_id"]) for warning in each.warnings]
    if as_json:
        print_json({**outcome, "anomalies": list(map(to_dict, anomalies)), "warnings": warnings})
    elif outcome["ranks_timed"]:
        for anomaly in anomalies:
            print_anomaly(new_console(), anomaly)
        if not anomalies:
            print("The job has no open anomaly.")
        for warning in warnings:
            print(plain(f"Note: {warning}"))
    if not outcome["ranks_timed"]:
        raise typer.Exit(1)


def _print_outcome(outcome: dict[str, Any]) -> None:
    for refusal in outcome["refusals"]:
        print(plain(f"Not timed, rank {refusal['ranks']}: {refusal['reason']}"))
    if silent := outcome["silent_nodes"]:
        print(plain(f"No answer from {first_few(silent)}: check that it runs an agent of this release."))
    if count := outcome["ranks_timed"]:
        until = datetime.fromisoformat(outcome["ends_at"])
        print(plain(f"Timing {count:,} ranks of {outcome['job']} until {until:%H:%M:%S} UTC."), flush=True)
    else:
        print(plain(f"No rank of {outcome['job']} could be timed."))
