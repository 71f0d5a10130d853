"""Show a live table of jobs and ranks."""

import contextlib
import os
import select
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator
from typing import Annotated

import msgspec
import typer
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from rankwatch.anomalies import to_dict
from rankwatch.client import Client
from rankwatch.errors import RankwatchError
from rankwatch_cli.options.api import ApiOptions, connect
from rankwatch_cli.options.groups import option
from rankwatch_cli.options.shared import Json
from rankwatch_cli.output.terminal import new_console, plain, print_json
from rankwatch_cli.output.top_view import View, fetch_view, render

# Printed output has no screen height to limit the number of ranks.
_PRINTED_RANKS = 64
_DOWN, _UP = (b"j", b"\x1b[B", b"\x1bOB"), (b"k", b"\x1b[A", b"\x1bOA")
_KEYS = "up, down: choose a job   q: quit"


def command(
    job: Annotated[str | None, typer.Argument(metavar="[JOB]", help="Only this job, by name or id.")] = None,
    *,
    once: Annotated[bool, option("Print the table once and exit, as in a pipe.", name="--once")] = False,
    interval: Annotated[float, option("Seconds between updates.", "S")] = 2.0,
    as_json: Json = False,
    api_options: ApiOptions,
) -> None:
    """Show the running jobs, those that lose most first, and the ranks of one of them."""
    if not 0.1 <= interval <= 3600:
        raise RankwatchError("--interval must be from 0.1 to 3,600 seconds.")
    console = new_console()
    with connect(api_options) as api:
        view = fetch_view(api, job, "", _PRINTED_RANKS)
        if job and not view.jobs:
            raise RankwatchError(f"There is no job {job}. `rankwatch top` lists the running ones.")
        if as_json:
            lists = msgspec.to_builtins({"jobs": view.jobs, "ranks": view.ranks})
            job_id = view.chosen.id if view.chosen else None
            print_json(lists | {"job_id": job_id, "anomalies": list(map(to_dict, view.anomalies))})
        elif once or not console.is_terminal or console.is_dumb_terminal:
            console.width = console.width if console.is_terminal else 160
            console.print(render(view, console.width, None), soft_wrap=False)
        else:
            with contextlib.suppress(KeyboardInterrupt):
                _show_live(console, api, job, view, interval)


def _show_live(console: Console, api: Client, job: str | None, view: View, interval_s: float) -> None:
    chosen_id, footer = "", Text(_KEYS, "dim")
    with _keyboard() as key_within, Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.update(Group(render(view, console.width, console.height), Text(), footer), refresh=True)
            if (keys := key_within(interval_s)).lower().startswith(b"q"):
                return
            if view.chosen and (move := sum(map(keys.count, _DOWN)) - sum(map(keys.count, _UP))):
                chosen_id = view.jobs[max(0, min(len(view.jobs) - 1, view.jobs.index(view.chosen) + move))].id
            try:
                view, footer = fetch_view(api, job, chosen_id, console.height), Text(_KEYS, "dim")
            except RankwatchError as error:
                footer = Text(plain(f"These figures are old. {error}"), "bold red", no_wrap=True)


@contextlib.contextmanager
def _keyboard() -> Iterator[Callable[[float], bytes]]:
    """Yield a function that waits for key presses, and returns no bytes after its timeout."""

    def no_key(timeout_s: float) -> bytes:
        time.sleep(timeout_s)
        return b""

    def key(timeout_s: float) -> bytes:
        # A closed terminal is always ready but gives no bytes. Treat that as "quit".
        is_ready = select.select([sys.stdin], [], [], timeout_s)[0]
        return (os.read(sys.stdin.fileno(), 256) or b"q") if is_ready else b""

    if not sys.stdin.isatty():
        yield no_key
        return
    before = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin)
    try:
        yield key
    finally:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)
