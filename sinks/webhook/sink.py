"""Posts anomalies to a URL. Anyone who knows the URL can post to it, so no log or error shows it."""

import asyncio
import contextlib
import logging
import ssl
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import httpx
from prometheus_client import CollectorRegistry

from rankwatch._internal.addresses import Address
from rankwatch._internal.metrics import anomaly_response as metrics
from rankwatch._internal.security.secrets import Secret
from rankwatch.anomalies import Anomaly
from rankwatch.errors import RankwatchError
from sinks.base import Result
from sinks.webhook.notifications import NotificationFilter

_log = logging.getLogger(__name__)

_TIMEOUT_S = 10.0
_LONGEST_RETRY_AFTER_S = 60.0
_BUSY = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
# A 500 may be caused by this one message. Give it up after this long, so that it does not block the rest.
_RETRY_500_FOR_S = 900.0

Render = Callable[[Anomaly], dict[str, Any]]


@dataclass(repr=False)
class WebhookSink:
    """Posts one message for each notification, in order. After an `OSError` it goes on where it stopped."""

    _client: httpx.AsyncClient
    _url: Secret
    _render: Render
    _filter: NotificationFilter
    _registry: CollectorRegistry
    _clock: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        messages = metrics.WEBHOOK_MESSAGES.counter(self._registry)
        self._outcomes = {name: messages.labels(name) for name in ("delivered", "refused", "silenced")}
        self._retries = metrics.WEBHOOK_RETRIES.counter(self._registry)
        self._failing = metrics.WEBHOOK_FAILING.gauge(self._registry)
        self._not_before_s = 0.0
        self._first_500_s: float | None = None

    async def write(self, results: Sequence[Result]) -> None:
        for record in results:
            if not isinstance(record, Anomaly) or not self._filter.should_notify(record):
                continue
            if self._filter.is_silenced(record):
                self._outcomes["silenced"].inc()
                self._filter.mark_handled(record, sent=False)
                continue
            try:
                delivered = await self._deliver(record)
            except OSError:
                self._retries.inc()
                self._failing.set(1)
                raise
            self._first_500_s = None
            self._failing.set(not delivered)
            self._outcomes["delivered" if delivered else "refused"].inc()
            self._filter.mark_handled(record, sent=delivered)

    async def _deliver(self, record: Anomaly) -> bool:
        await asyncio.sleep(self._not_before_s - self._clock())
        answer = await self._post(record)
        if answer.is_success:
            return True
        status, now_s = answer.status_code, self._clock()
        retry_after = answer.headers.get("retry-after", "")
        if retry_after.isascii() and retry_after.isdigit():
            self._not_before_s = now_s + min(float(retry_after), _LONGEST_RETRY_AFTER_S)
        if status == HTTPStatus.INTERNAL_SERVER_ERROR:
            self._first_500_s = now_s if self._first_500_s is None else self._first_500_s
            again = now_s - self._first_500_s < _RETRY_500_FOR_S
        else:
            again = answer.is_server_error or status in _BUSY
        if again:
            raise ConnectionError(f"The webhook answered {status}")
        advice = "Check its URL and --webhook-format."
        _log.warning("The webhook refused anomaly %s with status %d. %s", record.id, status, advice)
        return False

    async def _post(self, record: Anomaly) -> httpx.Response:
        try:
            # Read each time, so that a replaced secret needs no restart.
            url = _read_url(self._url)
        except RankwatchError as error:
            raise ConnectionError(str(error).rstrip(".")) from None
        headers = {"Idempotency-Key": f"{record.id}-{record.revision}"}
        try:
            async with (
                asyncio.timeout(_TIMEOUT_S),
                # The answer's body is never read, so its size cannot matter.
                self._client.stream("POST", url, json=self._render(record), headers=headers) as answer,
            ):
                return answer
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            # The library's own message may hold the URL.
            untrusted = "CERTIFICATE_VERIFY_FAILED" in str(error)
            why = "its certificate is not trusted; see --webhook-ca" if untrusted else type(error).__name__
            raise ConnectionError(f"Cannot reach the webhook ({why})") from None


def _read_url(secret: Secret) -> httpx.URL:
    with contextlib.suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(secret.read_word())
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 1 << 16:
            return url
    raise RankwatchError(f"{secret.origin} must hold one URL that begins with https:// or http://.")


@contextlib.asynccontextmanager
async def webhook_sink(
    url: Secret,
    render: Render,
    notifications: NotificationFilter,
    tls: ssl.SSLContext,
    registry: CollectorRegistry,
) -> AsyncIterator[WebhookSink]:
    # At a lower level, httpx logs each request's URL.
    logging.getLogger("httpx").setLevel(logging.WARNING)
    # Most clusters reach the outside through HTTPS_PROXY, which cannot reach this machine's loopback.
    proxied = not Address(_read_url(url).host, 0).is_loopback
    headers = {"User-Agent": "rankwatch"}
    async with httpx.AsyncClient(verify=tls, trust_env=proxied, timeout=None, headers=headers) as client:
        yield WebhookSink(client, url, render, notifications, registry)
