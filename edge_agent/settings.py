"""The agent's settings."""

import socket
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from edge_agent.captures.settings import CaptureSettings
from edge_agent.collector import Roots
from edge_agent.discovery.scope import Scope
from edge_agent.kubernetes.settings import KubernetesSettings
from rankwatch._internal.net.grpc_channel import Endpoint

# Enough for some hours of batches from a node with eight ranks.
DEFAULT_SPOOL_BYTES = 256_000_000
# The uprobes' share of a rank's time. It leaves room for the probe within a total of 1%.
DEFAULT_BUDGET_RATIO = 0.004


@dataclass(frozen=True)
class AgentSettings:
    """The flags of `rankwatch agent`."""

    gateway: Endpoint
    data_dir: Path
    node: str = field(default_factory=socket.gethostname)
    cluster: str = ""
    only_tree: int | None = None
    scope: Scope = field(default_factory=Scope)
    roots: Roots = field(default_factory=Roots)
    disabled_collectors: Collection[str] = ()
    dcgm_url: str = ""
    budget_ratio: float = DEFAULT_BUDGET_RATIO
    spool_bytes: int = DEFAULT_SPOOL_BYTES
    kubernetes: KubernetesSettings | None = None
    captures: CaptureSettings = field(default_factory=CaptureSettings)

    @property
    def detach_switch(self) -> Path:
        """While this file exists, nothing is attached to any job, and the GPUs are released."""
        return self.data_dir / "detach"
