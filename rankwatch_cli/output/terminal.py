"""Prints anomalies, tables and untrusted text. No text is interpreted as markup or as an escape code."""

import json
import unicodedata
from collections.abc import Iterable, Sequence
from datetime import UTC

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from rankwatch._internal.formatting import first_few
from rankwatch.anomalies import Anomaly, Cause, DiagnosisState, Severity, State

_COLOURS: dict[str, str] = {Severity.INFO: "cyan", Severity.WARNING: "yellow", Severity.CRITICAL: "red"}
# More would not fit on a line; `--json` has them all.
_MAX_LISTED = 8
# A table is not squeezed to 80 columns when the output is a file or a pipe.
_UNBOUNDED_WIDTH = 400
_DIAGNOSES: dict[str, str] = {
    DiagnosisState.RUNNING: "Diagnosing",
    DiagnosisState.DONE: "Root cause",
    DiagnosisState.INCONCLUSIVE: "No root cause found",
    DiagnosisState.FAILED: "The diagnosis failed",
}


def plain(text: str) -> str:
    """Return the text with control characters and invisible characters escaped."""
    return "".join(
        character.encode("unicode_escape").decode()
        if unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp")
        else character
        for character in text
    )


def new_console(*, stderr: bool = False) -> Console:
    """Return a console that prints strings as they are, and wraps lines only on a terminal."""
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    console.soft_wrap = not console.is_terminal
    return console


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def print_table(
    console: Console, title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    """Print a table unless it is empty. A column whose name ends in `>` holds numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, header_style="dim", padding=(0, 1, 0, 0))
    for name in columns:
        number = name.endswith(">")
        table.add_column(
            name.removesuffix(">"), justify="right" if number else "left", no_wrap=number, overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(plain(str(cell))) for cell in row))
    if table.rows:
        console.print(Text(plain(title), "bold"))
        width, console.width = console.width, console.width if console.is_terminal else _UNBOUNDED_WIDTH
        console.print(table, "", sep="\n")
        console.width = width


def print_anomalies(console: Console, anomalies: Iterable[Anomaly]) -> None:
    listed = list(anomalies)
    for anomaly in listed:
        print_anomaly(console, anomaly)
    if not listed:
        console.print("No anomalies.")


def print_anomaly(console: Console, anomaly: Anomaly) -> None:
    is_open = anomaly.state == State.OPEN
    colour = _COLOURS.get(anomaly.severity, "default") if is_open else "green"
    cause = "" if anomaly.cause in ("", Cause.UNKNOWN) else f" ({anomaly.cause})"
    place = [anomaly.job, _listed("rank", anomaly.ranks), _listed("node", anomaly.nodes)]
    console.print(
        Text.assemble(
            (plain(anomaly.severity if is_open else anomaly.state).upper(), f"bold {colour}"),
            (plain(f" {anomaly.kind}{cause}"), "bold"),
            plain("".join(f"  {part}" for part in place if part)),
        )
    )
    lines = [Text(plain(anomaly.summary))]
    diagnosis = anomaly.diagnosis
    if diagnosis.state in _DIAGNOSES:
        lines.append(Text.assemble((f"{_DIAGNOSES[diagnosis.state]}: ", "bold"), plain(diagnosis.summary)))
    lines += [Text(plain(f"- {advice}")) for advice in (*diagnosis.advice, *anomaly.advice)]
    if diagnosis.report_url:
        lines.append(Text(plain(f"Report: {diagnosis.report_url}")))
    if anomaly.HasField("silence"):
        silence = anomaly.silence
        until = f"{silence.expires_at.ToDatetime(UTC):%Y-%m-%d %H:%M} UTC"
        lines.append(Text(plain(f"Silenced by {silence.author} until {until}: {silence.reason}"), "dim"))
    lines.append(Text(plain(_history(anomaly)), "dim"))
    for line in lines:
        console.print(Text("  ") + line if console.soft_wrap else Padding.indent(line, 2))
    console.print()


def _listed(noun: str, items: Sequence[object]) -> str:
    return f"{noun}{'s' * (len(items) > 1)} {first_few(items, _MAX_LISTED)}" if items else ""


def _history(anomaly: Anomaly) -> str:
    started = anomaly.started_at.ToDatetime(UTC)
    parts = [f"id {anomaly.id}", f"began {started:%Y-%m-%d %H:%M:%S} UTC"]
    if anomaly.HasField("resolved_at"):
        lasted = round((anomaly.resolved_at.ToDatetime(UTC) - started).total_seconds())
        parts.append(f"ended after {lasted:,} s ({anomaly.reason.replace('_', ' ')})")
    return ", ".join(parts)
