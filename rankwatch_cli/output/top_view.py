"""What `rankwatch top` shows: the jobs, and the anomalies and ranks of one of them."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rankwatch._internal.formatting import counted, percent, precise_duration, precise_size
from rankwatch.anomalies import Anomaly, State
from rankwatch.client import Client, Job, RankReading
from rankwatch_cli.output.terminal import plain

_STATES = {"healthy": "green", "anomalous": "bold red", "partial": "yellow", "no_data": "yellow"}
_MAX_ANOMALIES = 4
# The title, two headers, the lines between the parts, and the line of keys.
_FIXED_LINES = 7
# A column is shown if any rank has its figure and the terminal is wide enough.
_FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "own_time_s": ("OWN", precise_duration),
    "wait_time_s": ("WAIT", precise_duration),
    "gpu_utilization_ratio": ("GPU", percent),
    "gpu_memory_bytes": ("GPU MEM", precise_size),
    "cpu_used_ratio": ("CPU", percent),
    "host_memory_bytes": ("HOST MEM", precise_size),
    "gpu_temperature_celsius": ("TEMP", "{:.0f} °C".format),
    "loss": ("LOSS", "{:.4g}".format),
}
_FIGURE_WIDTH = 10
_RANK_WIDTH = 28


@dataclass
class View:
    """One snapshot of the fleet. `anomalies` and `ranks` belong to the `chosen` job."""

    jobs: list[Job] = field(default_factory=list)
    chosen: Job | None = None
    anomalies: list[Anomaly] = field(default_factory=list)
    ranks: list[RankReading] = field(default_factory=list)


def fetch_view(api: Client, job: str | None, chosen_id: str, most_ranks: int) -> View:
    """Fetch the running jobs, sorted by lost GPU time, and the slowest ranks of the chosen job."""
    jobs = list(api.jobs(job=job, running=None if job else True, sort="loss"))
    if not jobs:
        return View()
    chosen = next((each for each in jobs if each.id == chosen_id), jobs[0])
    ranks = itertools.islice(api.ranks(chosen.id, sort="-own_time_s", limit=most_ranks), most_ranks)
    return View(jobs, chosen, list(api.anomalies(job=chosen.id, state=State.OPEN)), list(ranks))


def render(view: View, width: int, height: int | None) -> RenderableType:
    """Lay out the view. If a height is given, the tables are cut to fit it."""
    if view.chosen is None:
        return Text("No job is running. One shows here some seconds after an agent has found it.")
    anomalies = view.anomalies[:_MAX_ANOMALIES]
    job_lines, rank_lines = len(view.jobs), len(view.ranks)
    if height is not None:
        room = max(2, height - _FIXED_LINES - len(anomalies))
        job_lines = min(job_lines, max(room // 2, room - rank_lines))
        rank_lines = room - job_lines
    first = max(0, view.jobs.index(view.chosen) - job_lines + 1)
    open_count = sum(job.open_anomalies for job in view.jobs)
    title = f"{counted(len(view.jobs), 'job')}, open anomalies: {open_count:,}"
    return Group(
        Text(title, "bold"),
        _jobs(view.jobs[first : first + job_lines], view.chosen),
        Text(),
        _line(f"{view.chosen.name}, the ranks that work longest first", "bold"),
        *(_line(f"! {each.kind}: {each.summary}", "red") for each in anomalies),
        _ranks(view, rank_lines, width) if view.ranks else Text("No reading yet: ranks are read every 10 s."),
    )


def _line(text: str, style: str = "") -> Text:
    return Text(plain(text), style, no_wrap=True, overflow="ellipsis")


def _table(*headers: str, left: tuple[str, ...]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for header in headers:
        # Only the columns of names shrink on a narrow terminal.
        is_name = header in ("JOB", "NODE")
        table.add_column(header, justify="left" if header in left else "right", no_wrap=not is_name)
    return table


def _jobs(jobs: list[Job], chosen: Job) -> Table:
    table = _table("", "JOB", "STATE", "RANKS", "STEP", "GPUS LOST", "OPEN", left=("JOB", "STATE"))
    for job in jobs:
        table.add_row(
            ">" if job is chosen else "",
            _line(job.name),
            _line(job.state, _STATES.get(job.state, "")),
            f"{job.world_size:,}" if job.world_size else "-",
            precise_duration(job.step_time_s) if job.step_time_s else "-",
            f"{job.gpus_losing:,.1f}" if job.gpus_losing else "-",
            str(job.open_anomalies or "-"),
        )
    return table


def _ranks(view: View, lines: int, width: int) -> Table:
    names = [name for name in _FIGURES if any(name in rank.figures for rank in view.ranks)]
    names = names[: max(2, (width - _RANK_WIDTH) // _FIGURE_WIDTH)]
    culprits = {rank for anomaly in view.anomalies for rank in anomaly.ranks}
    table = _table("", "RANK", "NODE", *(_FIGURES[name][0] for name in names), left=("NODE",))
    for rank in view.ranks[:lines]:
        blamed = rank.rank in culprits
        figures = (_FIGURES[name][1](rank.figures[name]) if name in rank.figures else "-" for name in names)
        style = "red" if blamed else None
        table.add_row("!" * blamed, str(rank.rank), _line(rank.node), *figures, style=style)
    return table
