"""List the nodes and GPUs that keep harming jobs."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from rankwatch_cli.options.api import ApiOptions, connect
from rankwatch_cli.options.groups import option
from rankwatch_cli.options.shared import Json
from rankwatch_cli.output.terminal import new_console, plain, print_json, print_table

# People drain only a few nodes at a time. `--json` has the drain command for every node.
_COMMANDS_SHOWN = 3


def command(
    pattern: Annotated[str, typer.Argument(metavar="[NAME]", help="Only these nodes, with * and ?.")] = "*",
    *,
    days: Annotated[int, option("How far to look back.", min=1, max=30)] = 7,
    limit: Annotated[int | None, option("Show only this many, the worst first.", min=1)] = None,
    as_json: Json = False,
    options: ApiOptions,
) -> None:
    """Rank nodes and GPUs by the distinct jobs that they harmed, then by the GPU-hours lost."""
    with connect(options) as api:
        nodes = list(itertools.islice(api.pages("nodes", days=days, node=pattern), limit))
    span = f"{days} days" if days > 1 else "day"
    if as_json:
        print_json({"nodes": nodes})
    elif not nodes:
        which = "" if pattern == "*" else f" that matches {pattern!r}"
        print(f"No node{which} harmed a job or had a fault in the last {span}.")
    else:
        columns = ("node", "jobs>", "GPU-hours>", "incidents>", "open>", "what")
        rows = (row for node in nodes for row in _rows(node))
        print_table(new_console(), f"Harm done in the last {span}", columns, rows)
        print("To take one out of service:")
        for node in nodes[:_COMMANDS_SHOWN]:
            for each in node["commands"]:
                print(f"  {plain(each['command'])}")


def _rows(node: dict[str, Any]) -> Iterator[tuple[object, ...]]:
    idle = [f"{node['idle_faults']} while idle"] if node["idle_faults"] else []
    yield node["name"], *_figures(node), ", ".join([*node["kinds"], *_causes(node), *idle])
    for gpu in node["gpus"]:
        name = f"GPU {gpu['index']}" if gpu["index"] else gpu["uuid"]
        yield f"  {name}", *_figures(gpu), ", ".join(_causes(gpu))


def _figures(harm: dict[str, Any]) -> tuple[object, ...]:
    return harm["jobs_harmed"], f"{harm['gpu_hours_lost']:,.2f}", harm["incidents"], harm["open_incidents"]


def _causes(harm: dict[str, Any]) -> list[str]:
    return [cause for cause in harm["causes"] if cause != "unknown"]
