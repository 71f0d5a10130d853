"""An InfluxDB server's address, and how to log in to it."""

import base64
import re
import ssl
import urllib.parse
from dataclasses import dataclass

from rankwatch._internal.security.secrets import Secret
from rankwatch.errors import RankwatchError

DATABASE = "rankwatch"
# As long as the anomaly topic keeps its records.
RETENTION_DAYS = 30


@dataclass(frozen=True)
class InfluxServer:
    """The credentials show the version: a token with an organisation is 2.x, and a token alone is 3.x."""

    url: str
    database: str = DATABASE
    # Zero keeps points for ever.
    retention_days: int = RETENTION_DAYS
    tls: ssl.SSLContext | None = None
    user: str = ""
    password: Secret | None = None
    org: str = ""
    token: Secret | None = None

    def __post_init__(self) -> None:
        try:
            parts = urllib.parse.urlsplit(self.url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable or re.search(r"[@?#\s]", self.url):
            raise RankwatchError("--influx must be a URL with no password, such as http://127.0.0.1:8086.")
        if self.tls and parts.scheme != "https":
            raise RankwatchError("--influx-ca needs an --influx that begins with https://.")
        if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,63}", self.database, re.ASCII):
            raise RankwatchError("--influx-database must be up to 64 letters, digits, dashes or underscores.")
        if bool(self.user) != bool(self.password):
            raise RankwatchError(
                "--influx-user goes with --influx-password-file or RANKWATCH_INFLUX_PASSWORD."
            )
        if self.user and self.token:
            raise RankwatchError("Give InfluxDB a user and a password (1.x) or a token (2.x, 3.x), not both.")
        if self.org and not self.token:
            raise RankwatchError("--influx-org goes with --influx-token-file or RANKWATCH_INFLUX_TOKEN.")
        self._authorization()

    @property
    def release(self) -> int:
        """The major version of InfluxDB, which decides the API to use."""
        return 1 if not self.token else 2 if self.org else 3

    def headers(self) -> dict[str, str]:
        """Return the credentials as they are now: a secret's file may be replaced at any time."""
        try:
            value = self._authorization()
        except RankwatchError as error:
            raise PermissionError(str(error).rstrip(".")) from error
        return {"Authorization": value} if value else {}

    def _authorization(self) -> str:
        if self.token:
            return f"{'Token' if self.org else 'Bearer'} {self.token.read_word()}"
        if self.password:
            return "Basic " + base64.b64encode(f"{self.user}:{self.password.read()}".encode()).decode()
        return ""
