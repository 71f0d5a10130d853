"""Take a deep profile of a running process, pod, node or job."""

import contextlib
import getpass
import os
import re
import shlex
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import datetime
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from rankwatch._internal.captures.model import (
    DEFAULT_TYPES,
    MANIFEST,
    Capture,
    CaptureRequest,
    CaptureState,
    CaptureType,
    Origin,
    RankState,
    checked,
    parse_types,
)
from rankwatch._internal.captures.targets import target_of
from rankwatch.errors import RankwatchError
from rankwatch_cli.options.api import ApiOptions, connect
from rankwatch_cli.options.groups import option
from rankwatch_cli.options.shared import Json
from rankwatch_cli.output.capture_progress import print_outcome, showing_progress
from rankwatch_cli.output.terminal import new_console, plain, print_json

_PARTLY_FAILED = 1
_INTERRUPTED = 130
_REFRESH_S = 0.2
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}


def command(
    context: typer.Context,
    target: Annotated[
        str,
        typer.Argument(
            metavar="TARGET",
            help="A PID, a pod, a node, a job, or JOB:RANKS as in llama:0,4-7. "
            "If a name is ambiguous, write job=NAME, pod=NAME or node=NAME.",
        ),
    ],
    *,
    types: Annotated[
        str | None, option(f"Of {', '.join(CaptureType)}. Default: {','.join(DEFAULT_TYPES)}.", "LIST")
    ] = None,
    steps: Annotated[int | None, option("Record this many steps. Default: 10, within 10 s.", "N")] = None,
    seconds: Annotated[float | None, option("Record for this long at most.", "S")] = None,
    out: Annotated[Path | None, option("Put the files here, for `rankwatch analyze`.", "DIR")] = None,
    native: Annotated[bool, option("Add C and C++ frames. It pauses the job.", name="--native")] = False,
    max_events: Annotated[
        int | None, option("End a trace at this many events. Each takes the job 3 KB. Default: 50,000.", "N")
    ] = None,
    python_calls: Annotated[
        bool, option("Trace every Python call too. It slows the job.", name="--python-calls")
    ] = False,
    dump: Annotated[bool, option("Only dump the current stacks, as for a hang.", name="--dump")] = False,
    past: Annotated[str | None, option("Get continuous stacks of the last 90s, 5m or 1h.", "TIME")] = None,
    until: Annotated[str | None, option("End of --past, as 2026-03-01T10:00Z. Default: now.", "DATE")] = None,
    on_node: Annotated[str | None, option("Look only on this node.", "NAME")] = None,
    note: Annotated[str | None, option("What the capture is for.", "TEXT")] = None,
    as_json: Json = False,
    api_options: ApiOptions,
) -> None:
    """Take a deep profile of a running process, pod, node or job.

    A PID of this machine needs no server. Any other target, and a PID with --http, --on-node or --past, is
    ordered through the API and kept there.
    """
    request = CaptureRequest(
        target,
        node=on_node or "",
        types=[] if types is None else parse_types(types, "--types"),
        steps=steps,
        seconds=seconds,
        native=native,
        max_events=max_events,
        python_calls=python_calls,
        dump=dump,
        past_s=None if past is None else _duration_s(past),
        until=None if until is None else _parse_time(until),
        note=note or "",
    )
    request = checked(request)
    source = context.get_parameter_source("http")
    remote = on_node or past or (source and source.name == "COMMANDLINE")
    if target_of(request).kind == "pid" and not remote:
        capture = Capture(request=request, origin=Origin.LOCAL, ordered_by=_user())
        sudo_command, out = _sudo_command(request, out), out or Path(f"capture-{capture.id}")
        _capture_here(capture, out, sudo_command)
        _print_result(capture, out, "", as_json, out)
        return
    with tempfile.TemporaryDirectory() as scratch:
        # A dump is shown here, so its files are fetched even if nobody keeps them.
        files = out or (Path(scratch) if dump and not as_json else None)
        capture, url = _order(request, files, api_options)
        _print_result(capture, out, url, as_json, files)


def _duration_s(text: str) -> float:
    if not (found := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smh]?)", text.strip().lower())):
        raise RankwatchError(f"--past takes a length of time such as 90s, 5m or 1h, and is {text!r}.")
    return float(found[1]) * _SECONDS[found[2]]


def _parse_time(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text.strip()).astimezone()
    except (ValueError, OverflowError):
        raise RankwatchError(f"--until takes a time such as 2026-03-01T10:00Z, and is {text!r}.") from None


def _user() -> str:
    with contextlib.suppress(KeyError, OSError):
        return getpass.getuser()
    return f"uid {os.getuid()}"


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Treat SIGTERM and SIGHUP like Ctrl-C, unless they are ignored, as under nohup."""
    with contextlib.ExitStack() as handlers:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                handlers.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield


@contextlib.contextmanager
def _output_folder(out: Path | None) -> Iterator[None]:
    """Check the folder before the job is disturbed. Remove a new folder again if it stays empty."""
    if out is None:
        yield
        return
    try:
        is_new = not out.exists()
        out.mkdir(parents=True, exist_ok=True)
        if (out / MANIFEST).exists():
            raise RankwatchError(f"{out} holds a capture already: name another folder with --out.")
        if not os.access(out, os.W_OK | os.X_OK):
            raise RankwatchError(f"Cannot write to {out}: name another folder with --out.")
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                if is_new:
                    out.rmdir()
    except OSError as error:
        raise RankwatchError(f"Cannot write to {out}: {error.strerror}.") from error


def _sudo_command(request: CaptureRequest, out: Path | None) -> str:
    from edge_agent.captures.recorder.types import WITHOUT_PYTHON

    # sudo has a PATH of its own.
    words = ["sudo", sys.executable, *sys.orig_argv[1:]]
    # These types work without sudo and have filled `out`, so name another folder. The last --out wins.
    if out and set(WITHOUT_PYTHON) & set(request.types):
        words += ["--out", f"{out.absolute()}-sudo"]
    return shlex.join(words)


def _capture_here(capture: Capture, out: Path, sudo_command: str) -> None:
    # Ordering from a laptop needs none of the agent's libraries.
    from edge_agent.captures.standalone import capture_here

    cancel = threading.Event()
    with _interruptible(), _output_folder(out), showing_progress() as show, ThreadPoolExecutor(1) as thread:
        working = thread.submit(capture_here, capture, out, sudo_command, cancel)
        while not working.done():
            try:
                wait([working], _REFRESH_S)
                show(capture)
            except KeyboardInterrupt:
                cancel.set()
        working.result()


def _order(request: CaptureRequest, out: Path | None, options: ApiOptions) -> tuple[Capture, str]:
    with _interruptible(), _output_folder(out), connect(options) as api:
        capture = api.order_capture(request)
        try:
            with showing_progress() as show:
                capture = api.wait_for_capture(capture.id, show)
        except KeyboardInterrupt:
            capture = api.cancel_capture(capture.id)
        if out and capture.has_files:
            api.download_capture(capture.id, out)
        tab = "#cpu" if request.types == [CaptureType.CPU] else ""
        return capture, f"{api.url}/api/v1/captures/{capture.id}/report{tab}"


def _print_result(capture: Capture, out: Path | None, url: str, as_json: bool, files: Path | None) -> None:
    failed = capture.state == CaptureState.FAILED
    console = new_console(stderr=as_json or failed)
    if as_json:
        print_json(msgspec.to_builtins(capture))
    if not failed or len({rank.message for rank in capture.ranks}) > 1 or any(r.notes for r in capture.ranks):
        print_outcome(console, capture)
    if failed:
        raise RankwatchError(capture.message)
    if capture.request.dump and files and not as_json:
        from rankwatch_cli.output.stack_groups import print_dump

        print_dump(console, files)
    if capture.has_files and url:
        console.print(f"Report: {url}", soft_wrap=True)
    if capture.has_files and out:
        console.print(plain(f"Next: {shlex.join(['rankwatch', 'analyze', str(out)])}"), soft_wrap=True)
    if capture.state == CaptureState.CANCELLED:
        console.print(plain(capture.message))
        raise typer.Exit(_INTERRUPTED)
    if any(rank.failed_types or rank.state == RankState.FAILED for rank in capture.ranks):
        raise typer.Exit(_PARTLY_FAILED)
