"""The agent's three calls to the API server. They ask only for metadata, never a spec or an environment."""

import contextlib
import hashlib
import io
import socket
import ssl
import time
import urllib.parse
from collections.abc import Iterator
from http import HTTPStatus

import msgspec

from edge_agent.kubernetes.pods import KnownPod, Metadata
from edge_agent.kubernetes.settings import KubernetesSettings
from rankwatch._internal.addresses import Address
from rankwatch._internal.io.text import open_text
from rankwatch._internal.net import http_client
from rankwatch._internal.security.secrets import is_word

_TIMEOUT_S = 15
# The server ends a watch after this long, so a longer silence means a dead connection.
_WATCH_S = 240
# etcd stores no object over 1.5 MiB.
_MAX_EVENT_BYTES = 2 << 20
# The metadata of a node's 250 pods has about 1 MB.
_MAX_LIST_BYTES = 64 << 20
_MAX_TOKEN_BYTES = 64 << 10
_ADVICE: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "it does not know the token",
    HTTPStatus.FORBIDDEN: "the agent's account needs `list` and `watch` on pods, and `create` on events",
}


class ApiError(Exception):
    """The API server could not be reached, or refused a call."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class _Object(msgspec.Struct):
    metadata: Metadata = msgspec.field(default_factory=Metadata)
    # Set only in the object of an ERROR event.
    code: int = 0


class _List(msgspec.Struct):
    metadata: Metadata
    items: list[_Object] | None


class _Change(msgspec.Struct):
    type: str
    object: _Object


class Api:
    """One thread makes the calls. Any thread may call `close`."""

    def __init__(self, settings: KubernetesSettings, node: str) -> None:
        self._settings = settings
        self._node = node
        self._sockets: set[socket.socket] = set()
        self._closed = False

    def list_pods(self) -> tuple[list[Metadata], str]:
        """Return the node's pods, and the version from which to watch."""
        # Version 0 is served from the server's cache, which is indexed by node. Other versions scan etcd.
        with self._call(self._pods(resourceVersion="0"), "PartialObjectMetadataList") as response:
            listed = msgspec.json.decode(response.read(_MAX_LIST_BYTES), type=_List)
        return [item.metadata for item in listed.items or ()], listed.metadata.resource_version

    def watch_pods(self, version: str) -> Iterator[tuple[str, Metadata]]:
        """Yield each change after that version, until the server ends the watch."""
        path = self._pods(
            watch="true", allowWatchBookmarks="true", resourceVersion=version, timeoutSeconds=str(_WATCH_S)
        )
        with self._call(path, "PartialObjectMetadata", silence_s=_WATCH_S + _TIMEOUT_S) as response:
            while line := response.readline(_MAX_EVENT_BYTES):
                change = msgspec.json.decode(line, type=_Change)
                if change.type == "ERROR":
                    raise ApiError(f"the watch ended with status {change.object.code}", change.object.code)
                yield change.type, change.object.metadata

    def warn(self, uid: str, pod: KnownPod, message: str) -> None:
        """Put a warning among the pod's events, where `kubectl describe` shows it."""
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        # The same warning has the same name, so an agent that restarts does not repeat it.
        name = hashlib.blake2b(f"{uid} {message}".encode(), digest_size=12).hexdigest()
        subject = {"apiVersion": "v1", "kind": "Pod", "namespace": pod.namespace, "name": pod.name}
        event = {
            "metadata": {"name": f"rankwatch.{name}"},
            "involvedObject": subject | {"uid": uid},
            "type": "Warning",
            "reason": "MistypedAnnotation",
            "message": message,
            "source": {"component": "rankwatch-agent", "host": self._node},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            with self._call(f"/api/v1/namespaces/{pod.namespace}/events", body=msgspec.json.encode(event)):
                pass
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise

    def close(self) -> None:
        """Abort the running calls, and refuse new calls."""
        self._closed = True
        for each in list(self._sockets):
            with contextlib.suppress(OSError):
                # `SSLSocket.shutdown` would discard the TLS state while the other thread is reading.
                socket.socket.shutdown(each, socket.SHUT_RDWR)

    def _pods(self, **query: str) -> str:
        selector = f"spec.nodeName={self._node},status.phase!=Succeeded,status.phase!=Failed"
        return "/api/v1/pods?" + urllib.parse.urlencode({"fieldSelector": selector, **query})

    def _credentials(self) -> tuple[str, ssl.SSLContext]:
        """Read the token and the CA for each call, because the kubelet renews the token every hour."""
        folder = self._settings.credentials
        try:
            with (folder / "token").open("rb") as file:
                token = open_text(file.read(_MAX_TOKEN_BYTES)).read().strip()
            context = ssl.create_default_context(cafile=folder / "ca.crt")
        except OSError as error:
            raise ApiError(f"cannot use `token` and `ca.crt` in {folder}: {error.strerror}") from error
        if not (token and is_word(token)):
            raise ApiError(f"{folder / 'token'} holds no token")
        # Python 3.13 turns this check on, and the CA certificates of many running clusters fail it.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        return token, context

    @contextlib.contextmanager
    def _call(
        self, path: str, form: str = "", *, body: bytes | None = None, silence_s: float = _TIMEOUT_S
    ) -> Iterator[io.BufferedReader]:
        address = Address(self._settings.host, self._settings.port)
        token, context = self._credentials()
        headers = {
            "Authorization": f"Bearer {token}",
            "Accept": f"application/json;as={form};g=meta.k8s.io;v=v1" if form else "application/json",
            "Content-Type": "application/json",
            "User-Agent": "rankwatch-agent",
        }
        opened = contextlib.ExitStack()

        def note_socket(link: socket.socket) -> None:
            self._sockets.add(link)
            opened.callback(self._sockets.discard, link)
            if self._closed:
                link.close()
                raise ApiError("the agent is stopping")

        call = http_client.request(
            f"https://{address}{path}",
            _TIMEOUT_S,
            headers=headers,
            post=body,
            tls=context,
            body_timeout_s=silence_s,
            on_tls_socket=note_socket,
        )
        try:
            with opened, call as answer:
                if answer.status >= HTTPStatus.MULTIPLE_CHOICES:
                    advice = _ADVICE.get(answer.status, answer.reason)
                    raise ApiError(f"the API server answered {answer.status}: {advice}", answer.status)
                yield answer.body
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise ApiError(f"no usable answer from the API server at {address} ({error})") from error
