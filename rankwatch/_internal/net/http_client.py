"""Makes one HTTP request. The response body is a file object, so that the caller can limit its size."""

import contextlib
import io
import logging
import socket
import ssl
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

_MAX_REDIRECTS = 10


class Answer(NamedTuple):
    """A response. `body` is never decompressed, so a limit on reading it is also a limit on memory."""

    status: int
    reason: str
    body: io.BufferedReader


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._rest or next(self._chunks, b"")
        size = min(len(chunk), len(buffer))
        buffer[:size], self._rest = chunk[:size], chunk[size:]
        return size


def preload() -> None:
    """Import httpx and its transport now. Otherwise the first request spends 0.1 s of CPU on that."""
    import httpx

    httpx.HTTPTransport(verify=False).close()


@contextlib.contextmanager
def request(
    url: str,
    timeout_s: float,
    *,
    headers: Mapping[str, str] | None = None,
    post: bytes | None = None,
    tls: ssl.SSLContext | None = None,
    body_timeout_s: float | None = None,
    on_tls_socket: Callable[[socket.socket], None] = lambda _: None,
    is_download: bool = False,
) -> Iterator[Answer]:
    """Yield the answer to a GET or a POST. Raises `OSError`, or `ValueError` for a bad address.

    The timeouts apply to each wait, not to the whole request. Without `tls`, it trusts the system's CAs.
    Only a download uses the environment's proxy and follows redirects.
    """
    # Most agents never make a request, and should not pay for the import.
    import httpx

    def trace(event: str, details: dict[str, Any]) -> None:
        if event == "connection.start_tls.complete":
            on_tls_socket(details["return_value"].get_extra_info("socket"))

    # httpx logs every request at INFO.
    logging.getLogger("httpx").setLevel(logging.WARNING)
    headers = {"Accept-Encoding": "identity", **(headers or {})}
    try:
        for _ in range(_MAX_REDIRECTS + 1):
            target = httpx.URL(url)
            # Without TLS there is nothing to verify, and loading the system's authorities takes 20 ms.
            verify = (tls or ssl.create_default_context()) if target.scheme == "https" else False
            proxy = _proxy_for(target.scheme, target.netloc.decode()) if is_download else None
            with (
                httpx.Client(verify=verify, proxy=proxy, trust_env=False, timeout=timeout_s) as client,
                client.stream(
                    "POST" if post else "GET", url, content=post, headers=headers, extensions={"trace": trace}
                ) as response,
            ):
                if not (is_download and response.next_request):
                    response.request.extensions["timeout"]["read"] = body_timeout_s or timeout_s
                    body: io.BufferedReader = io.BufferedReader(_Chunks(response.iter_raw()))
                    yield Answer(response.status_code, response.reason_phrase, body)
                    return
                url = str(response.next_request.url)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise OSError(str(error) or type(error).__name__) from error
    raise OSError(f"it redirects more than {_MAX_REDIRECTS} times")


def _proxy_for(scheme: str, host: str) -> str | None:
    """Return the environment's proxy. httpx's own lookup fails on a SOCKS `all_proxy`, even if unused."""
    proxy = None if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get(scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy
