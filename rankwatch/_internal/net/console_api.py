"""Where a console's HTTP API is, and how to call it."""

import urllib.parse
from dataclasses import dataclass
from typing import Any

import httpx

from rankwatch._internal.addresses import Address
from rankwatch._internal.security.credentials import Credentials
from rankwatch.errors import RankwatchError

_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class Api:
    """A console's address and credentials. Methods raise `RankwatchError` for a bad token or TLS file."""

    address: Address
    tls: bool
    credentials: Credentials
    # The path prefix, if a reverse proxy serves the console under one.
    prefix: str = ""

    @classmethod
    def parse(cls, text: str, flag: str, credentials: Credentials) -> "Api":
        """Parse HOST:PORT or a URL."""
        text = text.strip().rstrip("/")
        if "://" not in text:
            return cls(Address.parse(text, flag).local, credentials.tls, credentials)
        try:
            url = urllib.parse.urlsplit(text)
            address = Address(url.hostname or "", url.port or _PORTS[url.scheme])
        except (ValueError, KeyError):
            raise RankwatchError(f"{flag} must be HOST:PORT, or a URL with http or https.") from None
        if not address.host or url.username or url.query:
            raise RankwatchError(f"{flag} must name a host, and hold no user, password or query.")
        if credentials.tls and url.scheme == "http":
            raise RankwatchError(f"{flag} begins with http://, yet TLS is asked for: write https://.")
        return cls(address.local, url.scheme == "https", credentials, url.path)

    def __str__(self) -> str:
        return str(self.address)

    @property
    def url(self) -> str:
        """The address of the pages."""
        return f"{'https' if self.tls else 'http'}://{self.address}{self.prefix}"

    def client_options(self) -> dict[str, Any]:
        """Return the keyword arguments for an httpx client, after checking that the token can be used."""
        self.headers()
        try:
            base_url = httpx.URL(self.url)
        except httpx.InvalidURL as error:
            raise RankwatchError(f"{self.address} does not name a host.") from error
        # Without TLS there is nothing to verify, and loading the system's authorities takes 20 ms.
        verify = self.credentials.ssl_context() if self.tls else False
        # A machine's http_proxy is meant for the internet, not for the cluster's own console.
        return {"base_url": base_url, "verify": verify, "trust_env": False}

    def headers(self) -> dict[str, str]:
        """Return the headers for a call. The token is read each time, so renewing it needs no restart."""
        return self.credentials.headers(self.address, tls=self.tls)


def problem_in(answer: httpx.Response) -> tuple[str, str]:
    """Return the code and the message of an error response. The code is empty if a proxy wrote it."""
    try:
        error = answer.json()["error"]
        return str(error["code"]), str(error["message"])
    except (ValueError, LookupError, TypeError):
        return "", f"{answer.url.netloc.decode()} answered {answer.status_code} {answer.reason_phrase}."
