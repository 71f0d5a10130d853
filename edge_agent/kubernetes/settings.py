"""Settings for reaching the Kubernetes API server."""

from dataclasses import dataclass
from pathlib import Path

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


@dataclass(frozen=True)
class KubernetesSettings:
    """The `--kubernetes` flags of `rankwatch agent`."""

    host: str
    port: int
    # Holds `token` and `ca.crt`.
    credentials: Path
    # Caches the pods, so that an agent that starts during an outage names jobs as the other agents do.
    cache_file: Path
    annotated_only: bool = False
