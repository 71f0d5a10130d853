"""Finds a job's rendezvous: an address or id that all its ranks share, and that survives a restart."""

import re
from typing import NamedTuple

from edge_agent.discovery import commands
from edge_agent.discovery.connections import is_loopback
from edge_agent.discovery.environment import number
from edge_agent.discovery.rank_finder import START_ORDER, Worker
from edge_agent.discovery.table import read_arguments

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_ENDPOINT = re.compile(r"\[?(.*?)\]?(?::(\d+))?")
_DEFAULT_C10D_PORT = "29400"


class Rendezvous(NamedTuple):
    key: tuple[object, ...]
    # The key means something only on one machine, in one network namespace.
    local: bool = False
    # No rank of the job can be in another pod.
    single_pod: bool = False


def rendezvous_of(worker: Worker) -> Rendezvous:
    """Return the rendezvous that the worker's launcher gave to all ranks."""
    if worker.train_run:
        return Rendezvous(("ray", *worker.train_run))
    if worker.launcher == START_ORDER:
        host, port = worker.environment["MASTER_ADDR"], worker.environment["MASTER_PORT"]
        return Rendezvous(("" if is_loopback(host) else host, port, "none"), local=True, single_pod=True)
    if worker.launcher == "torch":
        return _torch(worker)
    if worker.launcher == "mpi" and (found := _mpi(worker)):
        return found
    if worker.launcher:
        return Rendezvous(("step",)) if "SLURM_STEP_ID" in worker.environment else _of_same_program(worker)
    first = worker.first_root
    return Rendezvous(("tree", first.pid, first.stat.start_ticks), local=True, single_pod=True)


def _torch(worker: Worker) -> Rendezvous:
    environment = worker.environment
    run_id = environment.get("TORCHELASTIC_RUN_ID", "none")
    single_pod = worker.world_size == (number(environment, "LOCAL_WORLD_SIZE") or 1)
    launcher = next((p for p in worker.ancestors if commands.is_launcher(p.arguments)), None)
    if launcher:
        # An elastic job picks a new master at each restart, but keeps its endpoint.
        backend, endpoint = (
            commands.option(launcher.arguments, f"--rdzv-{name}")
            or launcher.environment.get(f"PET_RDZV_{name.upper()}", "")
            for name in ("backend", "endpoint")
        )
        parts = _ENDPOINT.fullmatch(endpoint)
        if parts and endpoint and backend not in ("", "static") and "--standalone" not in launcher.arguments:
            host, port = parts[1], parts[2] or _DEFAULT_C10D_PORT
            if port == "0":
                key = ("launcher", launcher.pid, launcher.stat.start_ticks)
                return Rendezvous(key, local=True, single_pod=True)
            local = is_loopback(host)
            return Rendezvous(("" if local else host.lower(), port, run_id), local, single_pod and local)
    if _UUID.fullmatch(run_id):
        return Rendezvous(("run", run_id), single_pod=single_pod)
    host = environment.get("MASTER_ADDR", "")
    if not host:
        # The job gets its master's address from its own code or from a file, so we cannot see it.
        spans_nodes = number(environment, "SLURM_STEP_NUM_TASKS") not in (None, 1)
        return Rendezvous(("step",)) if spans_nodes else _of_same_program(worker)
    # Containers on different machines often have the same private address.
    local = single_pod or is_loopback(host)
    master_port = environment.get("MASTER_PORT")
    return Rendezvous(("" if local else host.lower(), master_port, run_id), local, single_pod)


def _mpi(worker: Worker) -> Rendezvous | None:
    environment = worker.environment
    # Open MPI 4's namespace is only a 16-bit hash, so mpirun's own address goes with it.
    key = (environment.get("PMIX_NAMESPACE"), environment.get("OMPI_MCA_orte_hnp_uri"))
    if any(key):
        return Rendezvous(("pmix", *key))
    # MPICH and Intel MPI give mpiexec's address only to their proxy on each node.
    for ancestor in worker.ancestors:
        if ancestor.stat.name == "hydra_pmi_proxy":
            arguments = read_arguments(ancestor)
            if address := commands.option(arguments, "--control-port"):
                return Rendezvous(("hydra", address), local=is_loopback(address.rpartition(":")[0]))
    return None


def _of_same_program(worker: Worker) -> Rendezvous:
    """The fallback: ranks on one machine are one job if they have the same program and world size."""
    return Rendezvous(("program", commands.program(worker.root.arguments), worker.world_size), local=True)
