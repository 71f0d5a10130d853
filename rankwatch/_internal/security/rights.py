"""The rights, and the tokens that carry them."""

import hashlib
import logging
import time
from enum import StrEnum
from typing import NamedTuple

from rankwatch._internal.security.secrets import Secret, is_word
from rankwatch.errors import RankwatchError

_log = logging.getLogger(__name__)

# 96 bits in base64 cannot be guessed, so failed attempts need no rate limit.
MIN_TOKEN_LENGTH = 16
# How soon a change to the tokens file takes effect.
_REREAD_S = 5.0


class Right(StrEnum):
    """What a caller may do. No right implies another."""

    # Pages, the API, downloads and /metrics.
    READ = "read"
    # Order, upload, mark and delete captures.
    CAPTURE = "capture"
    SILENCE = "silence"
    # Send batches and capture files, and receive orders.
    AGENT = "agent"
    # Send traces and metrics. Jobs hold this one, so it must allow nothing else.
    OTLP = "otlp"


class Caller(NamedTuple):
    """A caller's rights, and the name that is recorded for what the caller does."""

    name: str
    rights: frozenset[Right]


class Tokens:
    """The known tokens, from lines of `NAME RIGHT[,RIGHT…] TOKEN`."""

    def __init__(self, source: Secret) -> None:
        self._source = source
        self._callers = self._parse()
        self._read_s = time.monotonic()

    def __bool__(self) -> bool:
        return bool(self._callers)

    def find(self, token: str) -> Caller | None:
        """Return the caller who holds a token, or None if it is unknown."""
        if self._callers and time.monotonic() > self._read_s + _REREAD_S:
            self._read_s = time.monotonic()
            try:
                self._callers = self._parse()
            except RankwatchError as error:
                _log.warning("%s The tokens stay as they were.", error)
        return self._callers.get(_digest(token))

    def _parse(self) -> dict[bytes, Caller]:
        callers: dict[bytes, Caller] = {}
        text = self._source.read_text()
        for number, line in enumerate(text.splitlines(), 1):
            words = line.split()
            if not words or words[0].startswith("#"):
                continue
            # No message quotes the line: any word of it may be the token.
            where = f"{self._source.origin}, line {number}"
            if len(words) < 3:
                raise RankwatchError(f"{where}: write a name, rights joined by commas, and a token.")
            name, *listed, token = words
            rights = set(",".join(listed).lower().split(",")) - {""}
            if not rights or not rights <= set(Right):
                raise RankwatchError(f"{where}: the rights are {', '.join(Right)}.")
            if len(token) < MIN_TOKEN_LENGTH or not is_word(token):
                raise RankwatchError(
                    f"{where}: a token has at least {MIN_TOKEN_LENGTH} ASCII characters. "
                    "Make one with `openssl rand -hex 24`."
                )
            if _digest(token) in callers:
                raise RankwatchError(f"{where}: an earlier line has the same token.")
            callers[_digest(token)] = Caller(name, frozenset(map(Right, rights)))
        if text and not callers:
            raise RankwatchError(f"{self._source.origin} lists no token.")
        return callers


def _digest(token: str) -> bytes:
    # Tokens are looked up by digest, so the time of a lookup reveals nothing about them.
    return hashlib.sha256(token.encode(errors="replace")).digest()
