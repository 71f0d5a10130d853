"""Secrets come from a file or the environment, never from a command line, and are never shown."""

import os
from dataclasses import dataclass
from pathlib import Path

from rankwatch._internal.io.text import read_small_file
from rankwatch.errors import RankwatchError


def variable_of(flag: str) -> str:
    """Return the environment variable of a flag or a secret, such as `data-dir`."""
    return "RANKWATCH_" + flag.upper().replace("-", "_")


@dataclass(frozen=True)
class Secret:
    """Where a secret is: in the file given with `--NAME-file`, or else in `RANKWATCH_NAME`."""

    name: str
    file: Path | None = None

    @property
    def origin(self) -> str:
        """The flag or variable that it comes from, for error messages."""
        return f"--{self.name}-file {self.file}" if self.file else variable_of(self.name)

    def read(self) -> str:
        """Return the current value, which is empty if none is given."""
        return self.read_text().strip()

    def read_text(self) -> str:
        """Return the value without stripping white space."""
        if self.file is None:
            return os.environ.get(variable_of(self.name), "")
        text = read_small_file(self.file, self.origin)
        if not text.strip():
            raise RankwatchError(f"{self.origin} is empty.")
        return text

    def read_word(self) -> str:
        """Return a value for a header. It is checked here, because a library's error would reveal it."""
        value = self.read()
        if not is_word(value):
            raise RankwatchError(f"{self.origin} must be one word of printable ASCII.")
        return value


def is_word(text: str) -> bool:
    """Tell whether the text is one word that is valid in an HTTP or gRPC header."""
    return text.isascii() and text.isprintable() and " " not in text
