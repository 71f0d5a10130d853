"""Say what works on this machine, what does not, and how to fix it."""

from collections.abc import Iterable
from typing import Annotated

import typer
from rich.table import Table
from rich.text import Text

from edge_agent.collector import Roots
from edge_agent.doctor import check
from edge_agent.settings import AgentSettings
from edge_agent.support.isolation import state_word
from rankwatch._internal.net.grpc_channel import Endpoint
from rankwatch_cli.commands.agent import DcgmUrl, OnlyTree, ProcRoot, SysRoot, checked_roots
from rankwatch_cli.options.groups import option
from rankwatch_cli.options.scope import ScopeOptions
from rankwatch_cli.options.security import ClientOptions
from rankwatch_cli.options.shared import DEFAULT_DATA_DIR, DataDir, Json
from rankwatch_cli.output.terminal import new_console, plain, print_json

_COLOURS = {"ok": "green", "degraded": "yellow", "unavailable": "yellow", "failed": "red"}


def command(
    *,
    gateway: Annotated[str | None, option("Also try this gateway.", "H:P")] = None,
    data_dir: DataDir = DEFAULT_DATA_DIR,
    only_tree: OnlyTree = None,
    scope_options: ScopeOptions,
    dcgm_url: DcgmUrl = None,
    proc_root: ProcRoot = Roots.proc,
    sys_root: SysRoot = Roots.sys,
    as_json: Json = False,
    connection: ClientOptions,
) -> None:
    """Try each source that an agent would use, without attaching to any job.

    The exit status is 1 if a check failed. What the machine merely lacks, such as a GPU, is no failure.
    """
    settings = AgentSettings(
        gateway=Endpoint.parse(gateway, connection.credentials()) if gateway else Endpoint(""),
        data_dir=data_dir,
        only_tree=only_tree,
        scope=scope_options.scope(),
        roots=checked_roots(proc_root, sys_root, only_tree),
        dcgm_url=dcgm_url or "",
    )
    findings = check(settings)
    checks = [
        {"name": each.name, "state": state_word(each), "detail": each.detail} for each in findings.checks
    ]
    if as_json:
        unwatched = [
            {"pid": each.pid, "name": each.name, "user": each.user, "reason": each.reason}
            for each in findings.unwatched
        ]
        print_json({"checks": checks, "unwatched": unwatched})
    else:
        _print_rows(
            (each["name"], Text(each["state"], _COLOURS[each["state"]]), each["detail"]) for each in checks
        )
        if findings.unwatched:
            new_console().print(Text("\nSeen but not watched", "bold"))
            _print_rows(
                (
                    f"PID {each.pid}",
                    Text(plain(f"{each.name[:30]} ({each.user})" if each.user else "")),
                    each.reason,
                )
                for each in findings.unwatched
            )
    if any(each["state"] == "failed" for each in checks):
        raise typer.Exit(1)


def _print_rows(rows: Iterable[tuple[str, Text, str]]) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(overflow="ignore", no_wrap=True)
    table.add_column(overflow="ignore", no_wrap=True)
    table.add_column(overflow="fold")
    for name, state, detail in rows:
        table.add_row(name, state, Text(plain(detail)))
    new_console().print(table, soft_wrap=False)
