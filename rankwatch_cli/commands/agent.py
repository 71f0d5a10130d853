"""Watch this node's jobs, and send what is seen to a gateway."""

import asyncio
import logging
import math
import resource
import signal
import socket
from pathlib import Path
from typing import Annotated

from edge_agent.collector import Roots
from edge_agent.settings import DEFAULT_BUDGET_RATIO, DEFAULT_SPOOL_BYTES, AgentSettings
from rankwatch._internal.model.batches import MAX_NAME_LENGTH
from rankwatch._internal.net.grpc_channel import Endpoint
from rankwatch.errors import RankwatchError
from rankwatch_cli.options.groups import option
from rankwatch_cli.options.kubernetes import KubernetesOptions
from rankwatch_cli.options.profiling import ProfilingOptions
from rankwatch_cli.options.scope import ScopeOptions
from rankwatch_cli.options.security import ClientOptions
from rankwatch_cli.options.shared import DEFAULT_DATA_DIR, DEFAULT_GRPC, DataDir
from rankwatch_cli.output.terminal import plain

_MB = 1_000_000

OnlyTree = Annotated[int | None, option("Look at no process outside this one's descendants.", "PID")]
DcgmUrl = Annotated[str | None, option("The /metrics page of a dcgm-exporter on this node.", "URL")]
ProcRoot = Annotated[Path, option("Where the node's /proc is mounted.", "DIR")]
SysRoot = Annotated[Path, option("Where the node's /sys is mounted.", "DIR")]


class _PlainFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return plain(super().formatMessage(record))


def command(
    *,
    gateway: Annotated[str, option("Where to send batches.", "H:P")] = DEFAULT_GRPC,
    node: Annotated[str | None, option("This node's name. Default: its host name.", "NAME")] = None,
    cluster: Annotated[str | None, option("Separates the clusters that share a gateway.", "NAME")] = None,
    data_dir: DataDir = DEFAULT_DATA_DIR,
    only_tree: OnlyTree = None,
    scope_options: ScopeOptions,
    disable_collector: Annotated[
        list[str] | None, option("Turn a collector off. May be repeated.", "NAME")
    ] = None,
    max_overhead_percent: Annotated[
        float, option("The share of a rank's time that uprobes may take.", "PERCENT")
    ] = 100 * DEFAULT_BUDGET_RATIO,
    spool_mb: Annotated[
        int, option("Disk for batches that the gateway has not answered.", "MB", min=1)
    ] = DEFAULT_SPOOL_BYTES // _MB,
    dcgm_url: DcgmUrl = None,
    proc_root: ProcRoot = Roots.proc,
    sys_root: SysRoot = Roots.sys,
    profiling_options: ProfilingOptions,
    kubernetes_options: KubernetesOptions,
    connection: ClientOptions,
) -> None:
    """Watch this node's jobs, and send what is seen to a gateway.

    To remove all instrumentation from every job, create a file named `detach` in the data folder. That also
    releases the GPUs, so that they can be reset.
    """
    node = socket.gethostname() if node is None else node
    if not (0 < len(node) <= MAX_NAME_LENGTH and node.isprintable()):
        raise RankwatchError(f"--node must be 1 to {MAX_NAME_LENGTH} printable characters.")
    if not (cluster or "").isprintable():
        raise RankwatchError("--cluster must be printable characters.")
    if not (math.isfinite(max_overhead_percent) and 0 < max_overhead_percent <= 100):
        raise RankwatchError("--max-overhead-percent must be above 0 and at most 100.")
    settings = AgentSettings(
        gateway=Endpoint.parse(gateway, connection.credentials()),
        data_dir=data_dir,
        node=node,
        cluster=cluster or "",
        only_tree=only_tree,
        scope=scope_options.scope(),
        roots=checked_roots(proc_root, sys_root, only_tree),
        disabled_collectors=disable_collector or (),
        dcgm_url=dcgm_url or "",
        budget_ratio=max_overhead_percent / 100,
        spool_bytes=spool_mb * _MB,
        kubernetes=kubernetes_options.settings(data_dir),
        captures=profiling_options.settings(),
    )
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainFormatter("%(asctime)s rankwatch agent: %(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    # Each rank needs about fifty file descriptors, and the usual soft limit is 1,024.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.run(_run(settings))


def checked_roots(proc_root: Path, sys_root: Path, only_tree: int | None) -> Roots:
    """Return the roots, after checking that they and the `--only-tree` process exist."""
    for flag, root in (("--proc-root", proc_root), ("--sys-root", sys_root)):
        if not root.is_dir():
            raise RankwatchError(f"{flag} {root} is not a folder.")
    if only_tree is not None and not (proc_root / str(only_tree)).is_dir():
        raise RankwatchError(f"--only-tree {only_tree}: there is no such process.")
    return Roots(proc_root, sys_root)


async def _run(settings: AgentSettings) -> None:
    # `up` imports this module for its flags, and has no use for the collectors.
    from edge_agent.agent import run_agent

    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await run_agent(settings, stop)
