"""Say what changed between profiles, and fail on a regression."""

import re
from pathlib import Path
from typing import Annotated

import typer

from profile_analysis.diff.comparison import compare
from profile_analysis.export.outputs import check_output
from rankwatch.errors import RankwatchError
from rankwatch_cli.options.groups import option
from rankwatch_cli.options.shared import Json
from rankwatch_cli.output.profiles import Html, print_comparison, reading
from rankwatch_cli.output.terminal import new_console, print_json


def _ratio(limit: str) -> float:
    # A bare 0.1 could mean a tenth, or a tenth of a percent.
    if not (found := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*%\s*", limit)):
        raise RankwatchError(f"--fail-over takes a percentage with its sign, such as 10%, not {limit!r}")
    return float(found[1]) / 100


def command(
    base: Annotated[Path, typer.Argument(metavar="BASE", help="The baseline profile: a file or a folder.")],
    new: Annotated[list[Path], typer.Argument(metavar="NEW...", help="One profile, or several for a sweep.")],
    fail_over: Annotated[
        str | None, option("Exit 1 if the median step, p99 of requests or peak memory grew by more.", "N%")
    ] = None,
    as_json: Json = False,
    html: Html = None,
) -> None:
    """Say what changed between profiles, and fail on a regression."""
    limit = None if fail_over is None else _ratio(fail_over)
    if html:
        check_output(html, [base, *new])
    with reading() as watcher:
        document = compare([base, *new], limit, watcher)
    if html:
        from profile_analysis.report.page import write_comparison

        write_comparison(document, html)
    if as_json:
        print_json(document)
    else:
        print_comparison(new_console(), document, [html] if html else [])
    if not document["passed"]:
        raise typer.Exit(1)
