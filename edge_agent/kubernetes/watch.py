"""Keeps the list of this node's pods up to date, on a thread that no tick waits for."""

import contextlib
import logging
import random
import threading
import time
from collections.abc import Mapping
from http import HTTPStatus

import msgspec

from edge_agent.collector import Health
from edge_agent.kubernetes.api import Api, ApiError
from edge_agent.kubernetes.pods import KnownPod, known_pod
from edge_agent.kubernetes.settings import KubernetesSettings
from rankwatch._internal.io.atomic_write import atomic_write
from rankwatch._internal.versions import check_version
from rankwatch.errors import FormatError

_FORMAT_VERSION = 1
_FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 30.0
# Every batch carries the health's detail, so it must be short.
_MAX_DETAIL_LENGTH = 400

_log = logging.getLogger(__name__)


class _Version(msgspec.Struct):
    format_version: int


class _Cache(_Version):
    pods: dict[str, KnownPod]


class PodWatch:
    """During an outage, the pods stay as they were last seen."""

    def __init__(self, settings: KubernetesSettings, node: str) -> None:
        self.annotated_only = settings.annotated_only
        self._cache_file = settings.cache_file
        self._node = node
        self._api = Api(settings, node)
        # By UID. Each change replaces the whole dict, so readers need no lock and can detect a change.
        self.pods: Mapping[str, KnownPod] = self._load_cache()
        self._warned: set[tuple[str, str]] = set()
        self._listed = False
        self._problem = ""
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kubernetes", daemon=True)
        self._thread.start()

    def health(self) -> Health:
        """Return `failed` while the API server gives no pods, and `degraded` for a mistyped annotation."""
        pods = self.pods
        if self._problem:
            return Health.failed(self._problem)
        if self._listed and not pods:
            detail = f"no pod is on a node named {self._node}: --node must be its name in Kubernetes"
            return Health.failed(detail)
        mistakes = [
            f"pod {pod.namespace}/{pod.name}: {text}" for pod in pods.values() for text in pod.mistakes
        ]
        if not mistakes:
            return Health()
        more = f" (and {len(mistakes) - 1} more)" if len(mistakes) > 1 else ""
        return Health.degraded(mistakes[0][:_MAX_DETAIL_LENGTH] + more)

    def close(self) -> None:
        self._stop.set()
        self._api.close()
        self._thread.join(1)

    def _run(self) -> None:
        pause_s = _FIRST_PAUSE_S
        while not self._stop.is_set():
            started_s = time.monotonic()
            try:
                self._list_and_watch()
            except ApiError as error:
                # 410 Gone is routine: the server no longer has the version from which the watch would resume.
                if error.status != HTTPStatus.GONE:
                    self._problem = str(error)[:_MAX_DETAIL_LENGTH]
            except Exception as error:
                _log.exception("the watch of pods failed")
                self._problem = f"{type(error).__name__}: {error}"[:_MAX_DETAIL_LENGTH]
            lasted = time.monotonic() - started_s > _LONGEST_PAUSE_S * 2
            pause_s = _FIRST_PAUSE_S if lasted else min(2 * pause_s, _LONGEST_PAUSE_S)
            # Add jitter, because thousands of agents lose the server at the same instant.
            self._stop.wait(pause_s * random.uniform(0.5, 1))

    def _list_and_watch(self) -> None:
        listed, version = self._api.list_pods()
        self._publish({each.uid: known_pod(each) for each in listed})
        del listed
        self._listed, self._problem = True, ""
        while not self._stop.is_set():
            for change, metadata in self._api.watch_pods(version):
                version = metadata.resource_version
                if change == "DELETED":
                    self._publish({uid: pod for uid, pod in self.pods.items() if uid != metadata.uid})
                elif change != "BOOKMARK":
                    self._publish({**self.pods, metadata.uid: known_pod(metadata)})
            self._stop.wait(_FIRST_PAUSE_S)

    def _publish(self, pods: dict[str, KnownPod]) -> None:
        if pods != self.pods:
            self.pods = pods
            self._save_cache(pods)
        mistakes = {(uid, text) for uid, pod in pods.items() for text in pod.mistakes}
        for uid, text in sorted(mistakes - self._warned):
            _log.warning("pod %s/%s: %s", pods[uid].namespace, pods[uid].name, text)
            try:
                self._api.warn(uid, pods[uid], text)
            except ApiError as error:
                _log.warning("could not add this warning to the pod's events: %s", error)
        self._warned = mistakes

    def _load_cache(self) -> dict[str, KnownPod]:
        try:
            content = self._cache_file.read_bytes()
            found = msgspec.json.decode(content, type=_Version).format_version
            check_version(f"file {self._cache_file}", found, _FORMAT_VERSION)
            return msgspec.json.decode(content, type=_Cache).pods
        except FileNotFoundError:
            return {}
        except (OSError, FormatError, UnicodeError, msgspec.DecodeError) as error:
            _log.warning("%s is not used: %s", self._cache_file, error)
            return {}

    def _save_cache(self, pods: dict[str, KnownPod]) -> None:
        path = self._cache_file
        with contextlib.suppress(OSError), atomic_write(path.parent, "", path.name, mode=0o600) as file:
            file.write(msgspec.json.encode(_Cache(_FORMAT_VERSION, pods)))
