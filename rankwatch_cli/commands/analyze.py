"""Find the bottleneck in profiler traces, memory snapshots and py-spy recordings."""

from pathlib import Path
from typing import Annotated

import typer

from profile_analysis.analysis import analyze
from profile_analysis.export.document import analysis_document
from profile_analysis.export.outputs import check_output
from rankwatch_cli.options.groups import option
from rankwatch_cli.options.shared import Json
from rankwatch_cli.output.profiles import Html, print_analysis, reading
from rankwatch_cli.output.terminal import new_console, plain, print_json


def command(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Folders, or files (gzip too).")],
    as_json: Json = False,
    html: Html = None,
    perfetto: Annotated[
        Path | None, option("Write all ranks as one trace on one clock, for Perfetto.", "FILE")
    ] = None,
) -> None:
    """Find the bottleneck in profiler traces, memory snapshots, py-spy recordings and OTLP spans."""
    for output in filter(None, (html, perfetto)):
        check_output(output, paths)
    with reading() as watcher:
        analysis = analyze(paths, watcher)
        if html:
            from profile_analysis.report.page import write_report

            write_report(analysis, html)
        if perfetto:
            from profile_analysis.export.perfetto import write_merged

            write_merged(analysis, perfetto)
    for refusal in analysis.refusals:
        new_console(stderr=True).print(f"rankwatch: left out: {plain(refusal)}")
    if as_json:
        print_json(analysis_document(analysis))
    else:
        print_analysis(new_console(), analysis, [path for path in (html, perfetto) if path])
