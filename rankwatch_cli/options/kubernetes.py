"""The flags that let an agent ask the Kubernetes API server about its node's pods."""

import os
import urllib.parse
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from edge_agent.kubernetes.settings import SERVICE_ACCOUNT, KubernetesSettings
from rankwatch.errors import RankwatchError
from rankwatch_cli.options.groups import options_in

_HTTPS_PORT = 443

_option = options_in("Kubernetes")


@dataclass(frozen=True)
class KubernetesOptions:
    """Without `--kubernetes` or `--kubernetes-api`, no API server is ever asked."""

    kubernetes: Annotated[
        bool,
        _option("Watch this node's pods, at the in-cluster API server.", name="--kubernetes"),
    ] = False
    kubernetes_api: Annotated[str | None, _option("Watch them at this API server.", "URL")] = None
    kubernetes_credentials: Annotated[
        Path, _option("The folder with `token` and `ca.crt` for the API server.", "DIR")
    ] = SERVICE_ACCOUNT
    annotated_only: Annotated[
        bool,
        _option("Watch only pods with rankwatch.io/profiling-enabled set to true.", name="--annotated-only"),
    ] = False

    def settings(self, data_dir: Path) -> KubernetesSettings | None:
        """Return the settings for watching pods, or None if that is turned off."""
        if not (self.kubernetes or self.kubernetes_api):
            if self.annotated_only:
                raise RankwatchError("--annotated-only needs --kubernetes or --kubernetes-api.")
            return None
        host, port = _parse(self.kubernetes_api or _in_cluster_url())
        for name in ("token", "ca.crt"):
            if not os.access(self.kubernetes_credentials / name, os.R_OK):
                raise RankwatchError(
                    f"Cannot read {self.kubernetes_credentials / name}. Mount a service account's token, "
                    "or name its folder with --kubernetes-credentials."
                )
        cache_file = data_dir / "pods.json"
        return KubernetesSettings(host, port, self.kubernetes_credentials, cache_file, self.annotated_only)


def _in_cluster_url() -> str:
    if not (host := os.environ.get("KUBERNETES_SERVICE_HOST")):
        raise RankwatchError("--kubernetes works only in a pod. Elsewhere, give --kubernetes-api URL.")
    return f"https://{f'[{host}]' if ':' in host else host}:{os.environ.get('KUBERNETES_SERVICE_PORT', '')}"


def _parse(url: str) -> tuple[str, int]:
    try:
        parts = urllib.parse.urlsplit(url)
        if parts.scheme == "https" and parts.hostname and "@" not in url and parts.path in ("", "/"):
            return parts.hostname, parts.port or _HTTPS_PORT
    except ValueError:
        pass
    raise RankwatchError(
        "--kubernetes-api must be a URL such as https://HOST:6443, with no path or password."
    )
