"""This node's part of one capture: it runs the recorder, and reports progress to the console."""

import asyncio
import queue
import shlex
import sys
import threading
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import grpc

from edge_agent.captures.orders import statuses
from edge_agent.captures.orders.disturbance import disturbs
from edge_agent.captures.orders.uploader import Uploader
from edge_agent.captures.recorder.node_capture import record
from edge_agent.captures.recorder.outcomes import Progress
from edge_agent.captures.recorder.processes import ProcessRef
from edge_agent.captures.recorder.starts import StartPoint
from edge_agent.collector import Rank, Roots
from rankwatch._internal.captures.model import RankState
from rankwatch._internal.captures.orders import UnwantedError
from rankwatch.errors import RankwatchError
from rankwatch.v1.capture_pb2 import Cue, Start, Status

_PROGRESS_INTERVAL_S = 0.3
# The console gives up on an agent that stays silent for many heartbeats.
_HEARTBEAT_S = 4.0
# Longer than the 15 s in which the console sends the cue, and shorter than the 20 s that the recorder waits.
_CUE_TIMEOUT_S = 18.0
# The time for a round trip to the console through Kafka, with a margin for a busy machine.
_CUED_START_DELAY_S = 3.0
_NO_CUE = "The common start did not arrive, so its steps may differ from other nodes'."


class Assignment:
    """`ranks` is keyed by label. `run` runs in a thread, and all other methods on the event loop."""

    def __init__(self, capture_id: str, start: Start, ranks: Mapping[str, Rank]) -> None:
        self.capture_id = capture_id
        self.ranks = ranks
        self.disturbing = disturbs(start.types, native=start.native)
        # Set once nobody wants the files.
        self.cancelled = False
        self._start = start
        self._stop = threading.Event()
        self._stop_reason = ""
        self._cues: queue.SimpleQueue[Cue | None] = queue.SimpleQueue()
        self._proposal: Cue | None = None
        self._uncued = False
        self._progress = {label: Status(label=label, state=RankState.WAITING) for label in ranks}

    def cue(self, cue: Cue) -> None:
        self._cues.put(cue)

    def stop(self, reason: str) -> None:
        """End the capture early, and keep what has been recorded."""
        self._stop_reason = self._stop_reason or reason
        self._stop.set()
        self._cues.put(None)

    def cancel(self) -> None:
        self.cancelled = True
        self.stop("It was cancelled.")

    def run(self, folder: Path, max_bytes: int, roots: Roots, utc_correction_ns: int) -> list[Status]:
        """Take the capture, and return each rank's outcome."""
        start = self._start
        processes = [ProcessRef(rank.pid, rank.rank, label) for label, rank in self.ranks.items()]
        if start.dump:
            return [
                statuses.dump_status(process, folder, self._remedy(process.pid), utc_correction_ns)
                for process in processes
            ]
        plan = statuses.plan_for(start, processes, self._remedy(processes[0].pid))
        plan = replace(
            plan, max_bytes=max_bytes, start_delay_s=_CUED_START_DELAY_S if start.cued else plan.start_delay_s
        )
        outcomes = record(
            processes,
            plan,
            folder,
            agree=self._agree,
            on_progress=self._note_progress,
            cancel=self._stop,
            utc_correction_ns=utc_correction_ns,
            roots=roots,
        )
        results = list(map(statuses.outcome_status, outcomes))
        for process, result in zip(processes, results, strict=True):
            # The plan has one `remedy` command for all ranks. Put each rank's own PID in its messages.
            result.message, *result.notes[:] = (
                text.replace(plan.remedy, self._remedy(process.pid))
                for text in (result.message, *result.notes)
            )
            if self._stop_reason and result.state != RankState.DONE:
                result.message = self._stop_reason
            if self._uncued:
                result.notes.append(_NO_CUE)
        return results

    def _remedy(self, pid: int) -> str:
        start = self._start
        words = ["sudo", sys.executable, "-P", "-m", "rankwatch_cli", "capture", str(pid)]
        words += ["--dump"] if start.dump else [f"--types={','.join(start.types)}"]
        words += [f"--steps={start.steps}"] * bool(start.steps) + ["--native"] * start.native
        words += [f"--seconds={start.seconds:g}"] * bool(start.seconds)
        words += [f"--max-events={start.max_events}"] * bool(start.max_events)
        words += ["--python-calls"] * start.python_calls
        return f"`{shlex.join(words)}` on its node, or start the agent as root."

    def _note_progress(self, progress: Progress) -> None:
        self._progress[progress.process.folder] = statuses.progress_status(progress)

    def _agree(self, own: StartPoint) -> StartPoint:
        if len({rank.job.id for rank in self.ranks.values()}) > 1:
            own = statuses.by_the_clock(own)
        if not self._start.cued:
            return own
        self._proposal = Cue(utc_ns=own.utc_ns, group=own.group, seq=own.number)
        try:
            cue = self._cues.get(timeout=_CUE_TIMEOUT_S)
        except queue.Empty:
            cue, self._uncued = None, True
        return StartPoint(cue.utc_ns, cue.group, cue.seq) if cue else own

    async def keep_reporting(self, uploader: Uploader) -> None:
        """Report progress until cancelled. A failure to report does not affect the capture."""
        while True:
            try:
                async with uploader.connect() as link:
                    sent, quiet_s = None, 0.0
                    while True:
                        report = uploader.report_of(self.capture_id, list(self._progress.values()))
                        if self._proposal:
                            report.statuses.proposal.CopyFrom(self._proposal)
                        if report.statuses != sent or quiet_s >= _HEARTBEAT_S:
                            await link.report(report)
                            sent, quiet_s = report.statuses, 0.0
                        await asyncio.sleep(_PROGRESS_INTERVAL_S)
                        quiet_s += _PROGRESS_INTERVAL_S
            except UnwantedError:
                self.cancel()
                return
            except (grpc.aio.AioRpcError, RankwatchError):
                await asyncio.sleep(1)
