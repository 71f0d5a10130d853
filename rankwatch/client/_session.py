"""Calls to a console's API: the token, errors and paging."""

import contextlib
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, Self

import httpx

from rankwatch._internal.net.console_api import Api, problem_in
from rankwatch.errors import RankwatchError

_CONNECT_TIMEOUT_S = 10.0


class ApiError(RankwatchError):
    """The API refused a call. `code` is the HTTP status in words, such as `not_found`."""

    def __init__(self, message: str, status: int, code: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class UnreachableError(RankwatchError):
    """No rankwatch API answered. Trying again may work."""


class ApiSession:
    """One connection. Use it in a `with` block, or call `close`."""

    def __init__(self, api: Api, timeout_s: float) -> None:
        self._api = api
        timeout = httpx.Timeout(timeout_s, connect=_CONNECT_TIMEOUT_S)
        self._http = httpx.Client(**api.client_options(), timeout=timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    @property
    def url(self) -> str:
        """The address of the console's pages."""
        return self._api.url

    def request(
        self, method: str, route: str, *, json: Any = None, params: Mapping[str, Any] | None = None
    ) -> Any:
        """Call any route under `/api/v1/`, and return its JSON, or None if it has no body."""
        with self._call(method, route, json=json, params=_query(params or {})) as answer:
            return self._json(answer)

    def pages(self, route: str, **filters: Any) -> Iterator[dict[str, Any]]:
        """Yield each entry of a list, fetching its pages as they are needed."""
        params: Any = _query(filters)
        while params is not None:
            with self._call("GET", route, params=params) as answer:
                document = self._json(answer)
            try:
                entries = list(document[route.rpartition("/")[2]])
            except (KeyError, TypeError) as error:
                raise self._unreachable("its answer holds no such list") from error
            yield from entries
            # Use only the link's query, so that the token is never sent to another host.
            following = answer.links.get("next")
            params = httpx.URL(following["url"]).params if following and entries else None

    @contextlib.contextmanager
    def _call(self, method: str, route: str, **parts: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, f"api/v1/{route}", headers=self._api.headers(), **parts) as answer:
                if not answer.is_success:
                    answer.read()
                    code, message = problem_in(answer)
                    raise ApiError(message, answer.status_code, code) if code else self._unreachable(message)
                yield answer
        except (httpx.HTTPError, UnicodeError) as error:
            raise self._unreachable(str(error) or type(error).__name__) from error

    def _json(self, answer: httpx.Response) -> Any:
        try:
            return answer.json() if answer.read() else None
        except (ValueError, RecursionError) as error:
            raise self._unreachable("its answer is not JSON") from error

    def _unreachable(self, reason: str) -> UnreachableError:
        advice = "Start `rankwatch up`, or name it or a console with --http"
        if "CERTIFICATE_VERIFY_FAILED" in reason:
            advice = "Give the authority that signed its certificate with --tls-ca"
        elif "SSL" in reason:
            advice = "If it serves no TLS, connect without"
        elif not self._api.tls and ("disconnected" in reason or "reset" in reason):
            advice = "If it serves TLS, pass --tls or --tls-ca"
        return UnreachableError(f"No rankwatch API answers at {self._api} ({reason.rstrip('.')}). {advice}.")


def _query(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value.isoformat() if isinstance(value, datetime) else value
        for name, value in values.items()
        if value is not None
    }
