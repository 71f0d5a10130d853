"""A capture on a terminal: each rank's progress, then the outcome."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator

from rich.console import Console, RenderableType
from rich.filesize import decimal
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from rankwatch._internal.captures.model import Capture, CaptureState, RankCapture, RankState
from rankwatch._internal.formatting import counted
from rankwatch_cli.output.terminal import new_console, plain

# Only this many ranks get a line. With more, a total for each state follows.
_MAX_LINES = 16
_STYLES = {RankState.DONE: "green", RankState.PARTIAL: "yellow", RankState.FAILED: "red"}


@contextlib.contextmanager
def showing_progress() -> Iterator[Callable[[Capture], None]]:
    """Yield a function that shows the capture's progress. Without a terminal, each new state is a line."""
    console = new_console(stderr=True)
    if console.is_terminal:
        with Live(console=console, transient=True, auto_refresh=False) as live:
            yield lambda capture: live.update(_progress(capture), refresh=True)
        return
    shown: set[str] = set()

    def log(capture: Capture) -> None:
        lines = [f"{_place(rank)}: {rank.state}" for rank in capture.ranks[:_MAX_LINES] if not rank.finished]
        for line in lines:
            if line not in shown:
                console.print(line)
        shown.update(lines)

    yield log


def _place(rank: RankCapture) -> str:
    where = " on ".join(filter(None, (f"PID {rank.pid}" if rank.pid else "", rank.node)))
    return plain(f"{rank.folder} ({where})" if where else rank.folder)


def _progress(capture: Capture) -> RenderableType:
    if capture.state == CaptureState.LOCATING:
        return Text(plain(f"Looking for {capture.request.target}…"))
    table = Table.grid(padding=(0, 2))
    for rank in capture.ranks[:_MAX_LINES]:
        table.add_row(
            Text(_place(rank), no_wrap=True),
            ProgressBar(1, rank.progress_ratio, 20),
            Text(rank.state, _STYLES.get(rank.state, "")),
            Text(plain(rank.message), "dim", no_wrap=True, overflow="ellipsis"),
        )
    if len(capture.ranks) > _MAX_LINES:
        table.add_row(Text(f"all {len(capture.ranks):,}"), "", "", Text(_tally(capture)))
    return table


def _tally(capture: Capture) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in Counter(r.state for r in capture.ranks).items())


def print_outcome(console: Console, capture: Capture) -> None:
    """Print how each rank ended, with those that had problems first."""
    ranks = sorted(capture.ranks, key=lambda rank: rank.state == RankState.DONE)
    said: set[str] = set()
    for rank in ranks[:_MAX_LINES]:
        size = decimal(sum(file.size_bytes for file in rank.files))
        facts = [counted(rank.steps, "step")] if rank.steps else []
        facts += [f"{', '.join(file.name for file in rank.files)} ({size})"] * bool(rank.files)
        state = (rank.state.value, _STYLES.get(rank.state, ""))
        console.print(Text.assemble(f"{_place(rank)}: ", state, *(plain(f", {fact}") for fact in facts)))
        if rank.message:
            console.print(plain(f"  {rank.message}"))
        for note in rank.notes:
            if note not in said:
                console.print(plain(f"  {note}"), style="dim")
        said.update(rank.notes)
    if len(ranks) > _MAX_LINES:
        console.print(f"In all: {_tally(capture)}. --json has every rank.")
    for warning in capture.warnings:
        console.print(plain(warning), style="yellow")
