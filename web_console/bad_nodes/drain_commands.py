"""The command that takes a node out of service. rankwatch only shows it, and never runs it."""

import re
import shlex
from collections.abc import Collection
from typing import Literal

from pydantic import BaseModel

# Slurm reads commas, brackets and spaces as a list of hosts, and ALL as every node.
_ONE_SLURM_NODE = re.compile(r"(?!all$)[^\s,\[\]]+", re.IGNORECASE)


class Command(BaseModel):
    """A line for a POSIX shell."""

    scheduler: Literal["kubernetes", "slurm"]
    command: str


def drain_commands(node: str, labels: Collection[str], reason: str) -> list[Command]:
    """Return the command for the scheduler that the jobs' labels show. If they show none, return both."""
    # A terminal acts on a pasted control character even inside quotes, so give no command for such a name.
    if not node.isprintable():
        return []
    in_kubernetes, in_slurm = "namespace" in labels or "pod" in labels, "slurm_job_id" in labels
    commands = []
    if in_kubernetes or not in_slurm:
        words = ["kubectl", "cordon", *["--"] * node.startswith("-"), node]
        commands.append(Command(scheduler="kubernetes", command=shlex.join(words)))
    if (in_slurm or not in_kubernetes) and _ONE_SLURM_NODE.fullmatch(node):
        line = f"scontrol update NodeName={shlex.quote(node)} State=DRAIN Reason={shlex.quote(reason)}"
        commands.append(Command(scheduler="slurm", command=line))
    return commands
