"""The checks of `rankwatch doctor`. They read jobs as an agent would, but attach to none."""

import asyncio
import ctypes
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import grpc

from edge_agent.batching.batches import Observation
from edge_agent.collector import Health, Rank, Roots
from edge_agent.ebpf.libraries import Mapped, mapped_libraries, open_library
from edge_agent.ebpf.plan import Site
from edge_agent.ebpf.selftest import trial_uprobe
from edge_agent.ebpf.toolchain import UnavailableError, compile_programs, plan_library
from edge_agent.observer import Observer
from edge_agent.settings import AgentSettings
from edge_agent.support.clock import node_utc_offset_ns
from edge_agent.support.isolation import report
from edge_agent.transport.sender import measure_clock
from rankwatch._internal.net.grpc_channel import Endpoint
from rankwatch.v1.events_pb2 import COLLECTOR_STATE_FAILED, CollectorHealth, UnwatchedProcess

# A rate needs two readings, and the NVIDIA driver needs a moment to answer.
_SETTLE_S = 0.6
_INTRUSIVE = ("uprobes", "probe")
# The inode of the first PID namespace, the host's.
_HOST_PID_NAMESPACE = 0xEFFFFFFC


class Findings(NamedTuple):
    checks: list[CollectorHealth]
    unwatched: Sequence[UnwatchedProcess]


def check(settings: AgentSettings) -> Findings:
    """Run each check, and list what an agent would not watch. The gateway is tried only if one is set."""
    # No collective is seen without attaching, so there is nothing to hold a worker back for.
    with closing(Observer(replace(settings, disabled_collectors=_INTRUSIVE), hold_s=0)) as observer:
        observer.observe()
        time.sleep(_SETTLE_S)
        # Discovery gets the GPU's processes a tick late, and must miss one twice before it lists it.
        observer.observe()
        time.sleep(_SETTLE_S)
        seen = observer.observe()
    own = {
        "discovery": _discovery(seen),
        "uprobes": _uprobes(settings, seen.tick.ranks),
        "probe": _probe(settings.roots),
        "spool": _spool(settings.data_dir),
    }
    if settings.gateway.target:
        own["gateway"] = _gateway(settings.gateway)
    others = [health for health in seen.health if health.name not in own]
    return Findings([report(name, health) for name, health in own.items()] + others, seen.unwatched)


def _discovery(seen: Observation) -> Health:
    if (outcome := seen.health[0]).state == COLLECTOR_STATE_FAILED:
        return Health(outcome.state, outcome.detail)
    jobs = sorted({rank.job.name for rank in seen.tick.ranks})
    found = f"ranks found: {len(seen.tick.ranks)}, of {', '.join(jobs)}" if jobs else "no job is running"
    found += f"; {outcome.detail}" if outcome.detail else ""
    if os.geteuid():
        return Health.degraded(f"{found}; only your own jobs can be seen: run as root for all")
    if Path("/proc/self/ns/pid").stat().st_ino != _HOST_PID_NAMESPACE:
        detail = f"{found}; only this container's jobs can be seen: share the host's PIDs (hostPID) for all"
        return Health.degraded(detail)
    return Health(outcome.state, found)


def _uprobes(settings: AgentSettings, ranks: Iterable[Rank]) -> Health:
    function = ctypes.CDLL(None).getpgrp
    try:
        with trial_uprobe(compile_programs(settings.roots), Site.GLOO_ENQUEUE, function) as hits:
            function()
            if not hits():
                return Health.failed("a test uprobe was attached and did not fire")
    except UnavailableError as error:
        return Health.unavailable(str(error))
    except OSError as error:
        detail = f"a test uprobe was refused ({error.strerror}): it needs CAP_SYS_ADMIN and no lockdown"
        return Health.unavailable(detail)
    notes = _library_notes(settings.roots, ranks)
    if os.path.lexists(settings.detach_switch):
        notes.insert(0, f"nothing is attached to jobs until {settings.detach_switch} is removed")
    return Health.degraded("; ".join(notes)) if notes else Health(detail="a test uprobe fired")


def _library_notes(roots: Roots, ranks: Iterable[Rank]) -> list[str]:
    notes = []
    seen: set[Mapped] = set()
    for rank in ranks:
        folder = roots.proc / str(rank.pid)
        try:
            for library in mapped_libraries((folder / "maps").read_bytes()):
                if (key := library._replace(addresses="")) not in seen:
                    seen.add(key)
                    with os.fdopen(open_library(str(folder), library)) as file:
                        plan = plan_library(file.fileno(), library.kind)
                    notes += [f"{library.path}: {note}" for note in plan.notes]
        except OSError as error:
            notes.append(f"cannot read the libraries of process {rank.pid}: {error.strerror}")
    return notes


def _probe(roots: Roots) -> Health:
    try:
        scope = int((roots.proc / "sys/kernel/yama/ptrace_scope").read_text())
    except OSError:
        scope = 0
    # Yama lets any user trace their own processes at 0, only root up to 2, and nobody at 3.
    if scope > (2 if os.geteuid() == 0 else 0):
        detail = f"`rankwatch run` works, and attaching does not: kernel.yama.ptrace_scope is {scope}"
        return Health.degraded(detail)
    return Health()


def _spool(folder: Path) -> Health:
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        return Health.failed(f"cannot write in {existing}: choose another --data-dir")
    return Health(detail=f"in {folder}")


def _gateway(address: Endpoint) -> Health:
    try:
        clock = asyncio.run(measure_clock(address))
    except grpc.aio.AioRpcError as error:
        return Health.failed(f"cannot reach {address} ({error.details()}): check --gateway")
    if not clock.HasField("error_ns"):
        return Health.failed(f"{address} did not answer as a gateway does: check --gateway")
    ahead_ms = (clock.utc_offset_ns - node_utc_offset_ns()) / 1e6
    return Health(detail=f"its clock minus this node's is {ahead_ms:+.2f} ± {clock.error_ns / 1e6:.2f} ms")
