"""What `analyze` and `diff` show on a terminal."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from profile_analysis.analysis import Analysis
from profile_analysis.diff import request_changes
from profile_analysis.diff.comparison import FIGURES, VERDICTS
from profile_analysis.export.document import Document, top_functions
from profile_analysis.model.frames import StackFrame, brief, parse_frame, user_line
from profile_analysis.model.samples import Samples
from profile_analysis.per_rank.idle import DESCRIPTIONS
from profile_analysis.per_rank.rank import RankProfile
from profile_analysis.readers.inputs import ProgressCallback
from profile_analysis.support.kernel_names import short_name
from rankwatch._internal.formatting import counted, duration_us, percent, precise_duration, precise_size
from rankwatch_cli.options.groups import option
from rankwatch_cli.output.stack_groups import print_groups
from rankwatch_cli.output.terminal import new_console, plain, print_table

Html = Annotated[Path | None, option("Also write a report that opens offline.", "FILE")]

# A progress bar that lasts a shorter time only flickers.
_BAR_AFTER_S = 0.5
# The terminal shows only the top rows. `--json` and `--html` have the rest.
_ROWS = 5
_MAX_RANKS = 16
_SWEEP_BAR_CELLS = 24
_PLOTTED = "requests_per_s", "samples_per_s", "steps_per_s", "peak_bytes"
_VERDICT_COLOURS = {"slower": "red", "faster": "green", "unproven": "yellow"}


@contextmanager
def reading() -> Iterator[ProgressCallback]:
    """Yield a watcher that shows a progress bar on a terminal, once reading has taken a while."""
    console, began = new_console(stderr=True), time.monotonic()
    bars: list[Any] = []

    def watch(path: Path, done: int, total: int) -> None:
        if not bars and console.is_terminal and time.monotonic() - began > _BAR_AFTER_S:
            from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

            label = TextColumn("{task.description}", markup=False)
            columns = label, BarColumn(), DownloadColumn(), TimeRemainingColumn()
            bars.append(stack.enter_context(Progress(*columns, console=console, transient=True)))
            bars[0].add_task("")
        for bar in bars:
            doing = "Analysing" if done >= total else f"Reading {plain(path.name)}"
            bar.update(bar.task_ids[0], description=doing, completed=done, total=total)

    with ExitStack() as stack:
        yield watch


def _or_dash(show: Callable[[Any], str], value: object) -> str:
    return "-" if value is None else show(value)


def _indented(console: Console, text: str, style: str = "") -> None:
    line = Text(plain(text), style)
    console.print(Text("   ") + line if console.soft_wrap else Padding.indent(line, 3))


def _print_notes(console: Console, warnings: list[str], written: list[Path]) -> None:
    for warning in warnings:
        console.print(Text.assemble(("Note: ", "yellow"), plain(warning)))
    for path in written:
        console.print(f"Wrote {plain(str(path))}")


def print_analysis(console: Console, analysis: Analysis, written: list[Path]) -> None:
    several = len(analysis.files) > 1
    for number, finding in enumerate(analysis.findings, 1):
        worth = f"  gain at most {finding.gain} ({finding.cost_ratio:.0%})" if finding.gain else ""
        console.print(Text.assemble((f"{number}. {finding.title}", "bold"), (worth, "yellow")))
        _indented(console, finding.summary)
        for advice in finding.advice:
            _indented(console, f"- {advice}")
        if several:
            others = f" and {counted(len(finding.files) - 1, 'other file')}" * (len(finding.files) > 1)
            _indented(console, f"in {finding.files[0]}{others}", "dim")
        console.print()
    if not analysis.findings and not analysis.has_only_dumps:
        console.print(Text("No findings: nothing in these files costs enough to be worth fixing.\n", "green"))
    print_groups(console, analysis.stack_groups)

    more = f" (the first {_MAX_RANKS} of {len(analysis.profiles):,})" * (len(analysis.profiles) > _MAX_RANKS)
    columns = "Trace", "Steps>", "Median step>", "Compute>", "Comm>", "Overlap>", "Copies>", "GPU idle>"
    print_table(console, f"Time{more}", columns, map(_time_row, analysis.profiles[:_MAX_RANKS]))
    if analysis.profiles:
        worst = analysis.findings[0].files[0] if analysis.findings else None
        shown = next((each for each in analysis.profiles if each.trace.path == worst), analysis.profiles[0])
        _print_rank(console, shown)
    clocks = [clock for cohort in analysis.cohorts for clock in cohort.clocks]
    rows = [
        (c.node, precise_duration(c.offset_s), precise_duration(c.error_s) if c.HasField("error_s") else "-")
        for c in clocks
    ]
    print_table(console, "Clocks", ("Node", "Offset>", "Error>"), rows[:_MAX_RANKS] if len(rows) > 1 else [])
    _print_memory(console, analysis)
    _print_counters(console, analysis)
    for service in analysis.services[:_MAX_RANKS]:
        _print_service(console, service.document())
    recordings = [each for one in analysis.samples if not one.instant for each in (one, *one.workers)]
    for samples in recordings[:_MAX_RANKS]:
        _print_samples(console, samples)
    _print_notes(console, analysis.warnings, written)


def _print_samples(console: Console, samples: Samples) -> None:
    functions = [
        (
            brief(parse_frame(f["name"])),
            precise_duration(f["working_s"]),
            precise_duration(max(f["self_s"] - f["working_s"], 0)),
            _or_dash(precise_duration, f["gil_s"]),
        )
        for f in top_functions(samples)[:_ROWS]
        if f["working_s"]
    ]
    working = percent(sum(samples.working_seconds.values()) / samples.elapsed_s)
    title = f"CPU samples in {samples.label}: working {working} of the time"
    if samples.gil_ratio is not None:
        title += f", GIL held {percent(samples.gil_ratio)}"
    print_table(console, title, ("Function", "Working>", "Waiting>", "With the GIL>"), functions)
    if not functions:
        console.print(Text(plain(f"Every thread of {samples.label} waited throughout.") + "\n"))


def _time_row(profile: RankProfile) -> Sequence[object]:
    activity, steps = profile.activity, profile.steps
    return (
        profile.label,
        len(steps),
        duration_us(float(np.median(steps.duration))) if len(steps) else "-",
        duration_us(activity.compute.total),
        duration_us(activity.comm.total) if len(activity.comm) else "-",
        _or_dash("{:.0f}%".format, activity.comm_overlapped_pct),
        duration_us(sum(copies.total_us for copies in activity.copies)) if activity.copies else "-",
        percent(profile.idle.total / profile.window.total) if activity.gpu_span_us else "-",
    )


def _print_rank(console: Console, profile: RankProfile) -> None:
    idle = [
        (DESCRIPTIONS[cause], duration_us(us), percent(us / profile.idle.total))
        for cause, us in profile.idle_us_by_cause(profile.window).items()
    ]
    title = f"Idle GPU time of {profile.label}"
    print_table(console, title, ("The host was", "Time>", "Share>"), idle[:_ROWS])
    kernels = [
        (
            short_name(k.name),
            k.operator or "-",
            duration_us(k.total_us),
            f"{k.count:,}",
            _or_dash(percent, k.occupancy_ratio),
            k.bound or "-",
        )
        for k in profile.kernels[:_ROWS]
    ]
    columns = "Kernel", "Operator", "Time>", "Calls>", "Occupancy>", "Bound"
    print_table(console, f"Kernels of {profile.label}", columns, kernels)
    if not kernels:
        operators = [(op.name, duration_us(op.self_us), f"{op.count:,}") for op in profile.operators[:_ROWS]]
        print_table(console, f"Operators of {profile.label}", ("Operator", "Own time>", "Calls>"), operators)
    outliers = []
    for row, outlier in list(profile.outliers.items())[:_ROWS]:
        why = ", ".join(outlier.reasons).replace("_", " ")
        extra = ", ".join(
            f"{short_name(d.name)} +{duration_us(d.time_us - d.typical_us)}" for d in outlier.differences[:2]
        )
        outliers.append((profile.steps.number[row], duration_us(profile.steps.duration[row]), why, extra))
    title = f"Outlier steps of {profile.label}"
    print_table(console, title, ("Step>", "Time>", "Why", "Against a typical step"), outliers)


def _print_service(console: Console, service: Document) -> None:
    def row(name: str, figures: Document) -> Sequence[object]:
        times = (_or_dash(precise_duration, figures.get(key)) for key in ("p50_s", "p99_s"))
        counts = (_or_dash("{:,}".format, figures.get(key)) for key in ("count", "errors"))
        return name, *counts, *times, _or_dash(percent, figures.get("share_ratio"))

    parts = sorted(service["stages"] + service["downstream"], key=lambda part: -part["own_s"])[: 2 * _ROWS]
    rows = [row(part["name"] + f" in {part.get('service')}" * ("service" in part), part) for part in parts]
    title = f"Requests to {service['name']}, {service['rate_per_s']:,.1f} a second"
    columns = "Stage", "Spans>", "Failed>", "p50>", "p99>", "Own share>"
    print_table(console, title, columns, [row("(whole request)", service), *rows])
    _print_notes(console, service["warnings"], [])


def _print_counters(console: Console, analysis: Analysis) -> None:
    calls = []
    for each in analysis.traffic[: 2 * _MAX_RANKS]:
        times = _or_dash(duration_us, each.total_us), _or_dash(duration_us, each.median_us)
        calls.append((each.rank, each.group, each.op, f"{each.count:,}", precise_size(each.bytes), *times))
    titles = "Rank>", "Group", "Operation", "Calls>", "Bytes>", "Time>", "Median>"
    print_table(console, "Collectives", titles, calls)
    counters = [
        (c.owner, c.name, c.label, c.format_value(c.mean), c.format_value(c.max))
        for c in analysis.counters
        if c.max
    ]
    columns = "Of", "Counter", "Device", "Mean>", "Most>"
    print_table(console, "Device and network counters", columns, counters[: 2 * _MAX_RANKS])


def _print_memory(console: Console, analysis: Analysis) -> None:
    rows = []
    for pool in analysis.pools[:_MAX_RANKS]:
        sizes = precise_size(pool.peak_bytes), precise_size(pool.allocated_bytes)
        reserved = _or_dash(precise_size, pool.reserved_bytes)
        growth = [f"{precise_size(one.size_bytes)} from {user_line(one.stack)}" for one in pool.growth[:1]]
        rows.append((pool.label, pool.device, *sizes, reserved, growth[0] if growth else "-"))
    columns = "Of", "Device", "Peak>", "Allocated>", "Reserved>", "Most left unfreed"
    print_table(console, "Memory", columns, rows)


def print_comparison(console: Console, document: Document, written: list[Path]) -> None:
    profiles, changes = document["profiles"], document["changes"]
    shown = [key for key in FIGURES if any(profile[key] is not None for profile in profiles)]
    rows = [[each["label"], *(_or_dash(FIGURES[key].show, each[key]) for key in shown)] for each in profiles]
    if len(changes) == 1:
        ratios = changes[0]["change_ratios"]
        rows.append(["change", *(_or_dash("{:+.1%}".format, ratios.get(key)) for key in shown)])
    if shown:
        print_table(console, "Profiles", ["Profile", *(f"{FIGURES[key].title}>" for key in shown)], rows)
    plotted = [key for key in _PLOTTED if all(p[key] for p in profiles)]
    if len(changes) > 1 and plotted:
        (name, show), most = FIGURES[plotted[0]], max(profile[plotted[0]] for profile in profiles)
        bars = [
            (p["label"], show(p[plotted[0]]), "█" * round(_SWEEP_BAR_CELLS * p[plotted[0]] / most))
            for p in profiles
        ]
        print_table(console, "Sweep", ("Profile", f"{name}>", ""), bars)
    for change in changes:
        _print_change(console, change, profiles[0]["label"])
    _print_notes(console, document["warnings"], written)
    if (limit := document["fail_over_ratio"]) is not None:
        failures = " ".join(f"{change['label']}: {text}" for change in changes for text in change["failures"])
        outcome = ("PASSED", "bold green") if document["passed"] else ("FAILED", "bold red")
        detail = f" against a limit of {limit * 100:g}%. {failures}".rstrip()
        console.print(Text.assemble(outcome, plain(detail)))


def _print_change(console: Console, change: Document, base: str) -> None:
    def compared(show: Callable[[float], str], row: Document, unit: str) -> tuple[str, str, str]:
        difference = row[f"change_{unit}"]
        return show(row[f"base_{unit}"]), show(row[f"new_{unit}"]), "+" * (difference > 0) + show(difference)

    console.print(Text(plain(f"{change['label']} against {base}"), "bold"))
    for title, key, verdict, words in (
        ("Median step", "step_median_us", change["verdict"], VERDICTS),
        ("p99 request", "request_p99_us", change["request_verdict"], request_changes.VERDICTS),
    ):
        if verdict:
            ratio = _or_dash("{:+.1%}".format, change["change_ratios"][key])
            colour = _VERDICT_COLOURS.get(verdict, "")
            console.print(Text.assemble(f"{title} {ratio}: ", (words[verdict], colour)))
    console.print()
    columns = "Base>", "New>", "Change>"
    for title, unit in (("Stage", "request"), ("Kernel", "step"), ("Operator", "step")):
        parts = []
        for part in change[f"{title.lower()}s"][:_ROWS]:
            operator = f" ({part['operator']})" if part.get("operator") else ""
            parts.append((short_name(part["name"]) + operator, *compared(duration_us, part, "us")))
        print_table(console, f"{title}s that changed, in each {unit}", (title, *columns), parts)
    stacks = [
        (
            user_line(tuple(StackFrame(**frame) for frame in row["stack"])),
            *compared(precise_size, row, "bytes"),
        )
        for row in change["memory"][:_ROWS]
    ]
    print_table(console, "Memory at the peak", ("Allocated by", *columns), stacks)
    shares = [(f["name"], percent(f["base_ratio"]), percent(f["new_ratio"])) for f in change["functions"]]
    print_table(console, "Share of CPU samples", ("Function", "Base>", "New>"), shares[:_ROWS])
