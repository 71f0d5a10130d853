"""A capture of processes on this machine, with no agent and no server."""

import contextlib
import socket
import threading
from pathlib import Path

from edge_agent.captures.orders import statuses
from edge_agent.captures.orders.disturbance import announce_capture, disturbs
from edge_agent.captures.orders.uploader import files_in
from edge_agent.captures.recorder.node_capture import record
from edge_agent.captures.recorder.outcomes import Progress
from edge_agent.captures.recorder.processes import find_processes
from rankwatch._internal.captures.model import (
    Capture,
    CaptureState,
    RankCapture,
    conclude,
    describe_file,
    write_manifest,
)
from rankwatch._internal.captures.orders import apply_status
from rankwatch._internal.captures.targets import most_ranks, target_of
from rankwatch.errors import RankwatchError


def capture_here(capture: Capture, folder: Path, remedy: str, cancel: threading.Event) -> None:
    """Execute the capture's request, which names a PID, and keep `capture` up to date meanwhile."""
    request, target = capture.request, target_of(capture.request)
    found = find_processes(int(target.name))
    processes = [each for each in found if not target.ranks or each.rank in target.ranks]
    if not processes:
        raise RankwatchError(f"There is no {target}.")
    count, limit = len(processes), most_ranks(request)
    if count > limit:
        raise RankwatchError(f"Process {target.name} has {count} workers, and a capture takes {limit}.")
    ranks = {p.folder: RankCapture(p.folder, p.rank, socket.gethostname(), p.pid) for p in processes}
    capture.ranks, capture.state = list(ranks.values()), CaptureState.RUNNING
    if request.dump:
        outcomes = [statuses.dump_status(process, folder, remedy) for process in processes]
    else:
        plan = statuses.plan_for(request, processes, remedy)

        def show(progress: Progress) -> None:
            apply_status(ranks[progress.process.folder], statuses.progress_status(progress))

        disturbing = disturbs(request.types, native=request.native)
        # Processes with the same rank number come from several jobs, and `find_processes` gives them no rank.
        agree = statuses.by_the_clock if any(each.rank is None for each in processes) else None
        with announce_capture(each.pid for each in processes) if disturbing else contextlib.nullcontext():
            recorded = record(processes, plan, folder, agree=agree, on_progress=show, cancel=cancel)
        outcomes = list(map(statuses.outcome_status, recorded))
    for outcome in outcomes:
        apply_status(ranks[outcome.label], outcome)
        ranks[outcome.label].files = list(map(describe_file, files_in(folder / outcome.label)))
    if cancel.is_set():
        capture.state, capture.message = CaptureState.CANCELLED, "Cancelled."
    conclude(capture)
    if capture.has_files:
        write_manifest(capture, folder)
