"""Finds out whether a process belongs to a multi-process JAX job, and what its process id is."""

import re
from collections.abc import Mapping, Sequence

from edge_agent.discovery import commands, connections, procfs
from edge_agent.discovery.connections import Address
from edge_agent.discovery.environment import Place, number

# The runtime, in today's releases and in those before 0.6.
LIBRARIES = ("/libjax_common.so", "/jaxlib/xla_extension.so")
# JAX reaches its coordinator with gRPC, which starts this thread.
GRPC_THREAD = "grpc_global_tim"
# Python's and Ray's own copies of gRPC start such a thread too.
_OTHER_GRPC = ("/cygrpc.", "/_raylet.so")
_CPU_COUNT_FLAG = re.compile(r"--xla_force_host_platform_device_count=(\d+)")
# See probe/support/jax_place.py.
_PROBE_NOTE = re.compile(r"/memfd:rankwatch-jax (\d{1,9}) (\d{1,9}) (\S*):(\d+) \(deleted\)")


def has_coordinator(folder: str, maps: str) -> bool:
    """Return whether a process that has loaded JAX has surely called `jax.distributed.initialize`."""
    if probe_note(folder):
        return True
    return not any(name in maps for name in _OTHER_GRPC) and bool(connections.jax_coordinator(folder))


def probe_note(folder: str) -> tuple[Place, Address] | None:
    """Return what the process gave to `jax.distributed.initialize`, if `rankwatch run` started it."""
    for target in procfs.open_files(folder).values():
        if (note := _PROBE_NOTE.fullmatch(target)) and (place := Place.checked(int(note[1]), int(note[2]))):
            return place, Address(note[3].strip("[]"), note[4])
    return None


def has_several_cpus(environment: Mapping[str, str]) -> bool:
    """Return whether the process splits its CPU into several devices. JAX's groups count those."""
    flag = _CPU_COUNT_FLAG.search(environment.get("XLA_FLAGS", ""))
    return environment.get("JAX_NUM_CPU_DEVICES", flag[1] if flag else "1") != "1"


def stated_place(arguments: Sequence[str], environment: Mapping[str, str]) -> Place | None:
    """Return the place in the flags or variables by which scripts commonly get JAX's arguments."""
    flags = {name: commands.option(arguments, name) for name in ("--process-id", "--num-processes")}
    stated = {**environment, **flags}
    for rank_key, size_key in (
        ("--process-id", "--num-processes"),
        ("JAX_PROCESS_ID", "JAX_NUM_PROCESSES"),
        # JAX itself takes the index of a Kubernetes pod. Nothing in the pod states the size.
        ("JOB_COMPLETION_INDEX", "JAX_NUM_PROCESSES"),
    ):
        if (rank := number(stated, rank_key)) is not None:
            return Place.checked(rank, number(stated, size_key) or 0)
    return None
