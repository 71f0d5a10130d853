"""Reads the needed variables of a job's environment, and the rank that a launcher set there."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from edge_agent.discovery.job_files import read_job_file
from edge_agent.discovery.procfs import read_text
from rankwatch._internal.model.batches import MAX_RANKS

KEPT_KEYS = frozenset(
    (
        *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT"),
        *("TORCHELASTIC_RUN_ID", "PET_RDZV_BACKEND", "PET_RDZV_ENDPOINT", "PET_NODE_RANK"),
        *("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_MCA_orte_hnp_uri", "PMIX_NAMESPACE"),
        *("PMI_RANK", "PMI_SIZE", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
        *("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
        *("SLURM_JOB_NAME", "SLURM_JOB_PARTITION", "SLURM_JOB_ACCOUNT"),
        *("KUBERNETES_SERVICE_HOST", "HOSTNAME", "POD_NAME", "POD_NAMESPACE", "JOB_COMPLETION_INDEX"),
        *("JAX_PROCESS_ID", "JAX_NUM_PROCESSES", "JAX_NUM_CPU_DEVICES", "XLA_FLAGS"),
        *("NCCL_IB_HCA", "NCCL_INSPECTOR_ENABLE"),
    )
)

# This is PATH_MAX. No kept value needs to be longer.
_MAX_VALUE_LENGTH = 4096

# Innermost launcher first: srun may start mpirun's daemons or torchrun, and their workers inherit from it.
_RANK_KEYS = (
    ("torch", "RANK", "WORLD_SIZE"),
    ("mpi", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("mpi", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("mpi", "PMI_RANK", "PMI_SIZE"),
    ("slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


class AssignedRank(NamedTuple):
    """The rank that a launcher gave a process. Its children inherit it, even if they are not ranks."""

    launcher: str
    rank: int
    world_size: int
    # Separates equal ranks of two jobs, when one job was started from the other.
    port: str


class Place(NamedTuple):
    """A rank, and the size of its job. The size is zero when unknown."""

    rank: int
    size: int

    @classmethod
    def checked(cls, rank: int, size: int) -> "Place | None":
        """Return the place, or None if there can be no such place."""
        return cls(rank, size) if 0 <= rank < (size or MAX_RANKS) <= MAX_RANKS else None


def read_environment(folder: str) -> dict[str, str] | None:
    """Return the kept keys of the environment that a process started with, or None if a title replaced it."""
    block = read_text(f"{folder}/environ")
    if block and "=" not in block:
        return None
    return kept_variables(block.split("\0"))


def kept_variables(entries: Iterable[str]) -> dict[str, str]:
    """Return the kept keys among entries of the form KEY=VALUE."""
    pairs = (entry.partition("=") for entry in entries)
    return {key: value[:_MAX_VALUE_LENGTH] for key, _, value in pairs if key in KEPT_KEYS and value}


def read_nccl_conf(folder: str) -> dict[str, str]:
    """Return NCCL's kept keys in the /etc/nccl.conf that a process sees. Its environment overrides them.

    Lines are parsed as NCCL parses them: nothing is trimmed, and the first line for a key wins. The user's
    own file is not read, because a home folder on a hung network mount would stop discovery.
    """
    entries = (line.partition("=") for line in read_job_file(f"{folder}/root", "/etc/nccl.conf").split("\n"))
    return {
        key: value[:_MAX_VALUE_LENGTH]
        for key, _, value in reversed(list(entries))
        if key in KEPT_KEYS and key.startswith("NCCL_") and value
    }


def number(environment: Mapping[str, str], key: str) -> int | None:
    """Return a rank or a count, or None if the key holds no such number."""
    try:
        value = int(environment.get(key, ""))
    except ValueError:
        return None
    return value if 0 <= value <= MAX_RANKS else None


def assigned_rank(environment: Mapping[str, str]) -> AssignedRank | None:
    """Return the rank that the environment states, or None if it states no valid rank."""
    for launcher, rank_key, size_key in _RANK_KEYS:
        rank, size = number(environment, rank_key), number(environment, size_key)
        # A Slurm step of one task may be a shell, in which any number of unrelated programs run.
        if rank is not None and size is not None and rank < size and (launcher == "torch" or size > 1):
            return AssignedRank(launcher, rank, size, environment.get("MASTER_PORT", ""))
    return None
