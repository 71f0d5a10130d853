"""How much one batch, stream, job and partition may hold. See `docs/reference/limits.md`."""

from rankwatch.errors import FormatError

# In one batch. A node has some dozens of ranks at most, each in some dozens of groups.
MAX_PROCESSES = 1024
MAX_MEMBERSHIPS = 16_384
# Eight GPUs in seven MIG instances each, and their NICs, fit several times over.
MAX_DEVICES = 256
MAX_DEVICE_EVENTS = 1024
MAX_COLLECTORS = 64
MAX_UNWATCHED = 64
# An exception's message, a file's path, or the reason why a process is not watched.
MAX_TEXT_LENGTH = 1024
# On one job or process. Kubernetes' longest label key fits, and so does any value that the agent reads.
MAX_LABELS = 32
MAX_LABEL_KEY_LENGTH = 320
MAX_LABEL_VALUE_LENGTH = 4096

# On one stream. An agent sends a few messages a second; the rest is room for emptying its spool.
MAX_MESSAGES_PER_S = 2500
MAX_BYTES_PER_S = 32 << 20
BURST_S = 4.0
# Each upload counts as one message towards the rate limit.
MAX_UPLOADS_PER_MESSAGE = 64

# In one job. Nodes are counted over its whole life, and groups and memberships since its last restart.
MAX_NODES_PER_JOB = 1 << 16
MAX_GROUPS_PER_JOB = 1 << 17
MAX_MEMBERSHIPS_PER_JOB = 1 << 20

# In one partition of the events topic, or in one `up`.
MAX_JOBS_PER_PARTITION = 2048
MAX_NODES_PER_PARTITION = 1 << 15


class LimitError(FormatError):
    """The input is well formed, but exceeds a limit."""

    def __init__(self, limit: str, message: str) -> None:
        super().__init__(message)
        # The metric label under which the error is counted.
        self.limit = limit


def check_limit(limit: str, holder: str, found: int, most: int, unit: str = "") -> None:
    """Raise `LimitError` if `found` exceeds `most`. The unit defaults to the limit's name."""
    if found > most:
        raise LimitError(limit, f"{holder} has {found:,} {unit or limit} and the limit is {most:,}")
