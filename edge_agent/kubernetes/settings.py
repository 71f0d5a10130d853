"""Where the API server is."""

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
    # Keeps the pods, so that an agent which starts during an outage names jobs as the others do.
    cache_file: Path
    annotated_only: bool = False
