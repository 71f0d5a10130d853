"""Lists the processes that look like a job and are not watched, each with the reason and the remedy."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from edge_agent.discovery import commands, ray
from edge_agent.discovery.identity import clean, user_name
from edge_agent.discovery.table import Process, ProcessTable, read_arguments
from rankwatch._internal.model.limits import MAX_UNWATCHED
from rankwatch.v1.events_pb2 import UnwatchedProcess

WAITING_FOR_RANK = (
    "Its rank is not known yet. It is watched as soon as its peers are up or a collective shows its rank, "
    "and within half a minute in any case."
)
WAITING_FOR_POD = "The Kubernetes API server has not listed its pod yet. It is watched within ten seconds."
NOT_ANNOTATED = (
    "The agent runs with `--annotated-only`. To watch it, give its pod the annotation "
    '`rankwatch.io/profiling-enabled: "true"`.'
)
_NO_GROUP = (
    "It has loaded PyTorch, JAX or NCCL, but has no process group and no GPU memory. It is watched once it "
    "has either. To watch it as it is, give the agent `--watch {pid}`."
)
_ORPHAN = "It was a helper of a rank that has ended. If it holds memory that the next job needs, end it."
_UNREADABLE = (
    "It has a process group, but the agent's user may not read it. Run the agent as its user, or as root "
    "with CAP_SYS_PTRACE."
)
_OUT_OF_SIGHT = (
    "It holds GPU memory, but is not in the agent's /proc: it runs in another PID namespace, or /proc hides "
    "it. Run the agent as root on the host, or with hostPID."
)


def excluded_by(flag: str) -> str:
    return f"The agent's `{flag}` leaves it out. To watch it, change that flag."


def reasons(
    table: ProcessTable, workers: Collection[Process], orphans: Collection[Process]
) -> Iterator[tuple[Process, str]]:
    """Yield the processes that are neither a worker, nor a worker's launcher or helper."""
    above = {ancestor for worker in workers for ancestor in table.ancestors(worker)}
    raylets = {worker.stat.parent for worker in workers if ray.is_worker(worker.arguments)}
    for process in table.processes.values():
        if process.is_unreadable and not process.recognised:
            yield process, _UNREADABLE
        elif process.recognised and process not in workers and process not in above:
            # Of a tree, list only the top. Beside a job, Ray runs a controller and data workers.
            is_part = any(
                each in workers or (each.recognised and each not in above)
                for each in table.ancestors(process)
            )
            if is_part or process.stat.parent in raylets or commands.is_launcher(process.arguments):
                continue
            yield process, _ORPHAN if process in orphans else _NO_GROUP.format(pid=process.pid)


def describe(why: Mapping[Process, str]) -> list[UnwatchedProcess]:
    """Return the messages, those of GPU users first. They hold no arguments, which may be secret."""
    first = sorted(why, key=lambda process: (not process.holds_gpu, not process.has_group, process.pid))
    return [
        UnwatchedProcess(
            pid=process.pid,
            name=clean(commands.program(process.arguments or read_arguments(process)) or process.stat.name),
            user=user_name(process.uid),
            reason=why[process],
        )
        for process in first[:MAX_UNWATCHED]
    ]


def out_of_sight(gpu_pids: Iterable[int]) -> list[UnwatchedProcess]:
    return [UnwatchedProcess(pid=pid, reason=_OUT_OF_SIGHT) for pid in sorted(gpu_pids)]
