"""The processes that `--watch` names, which are watched even without a framework or a GPU."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import NamedTuple

from edge_agent.discovery import commands
from rankwatch.errors import RankwatchError

_NAMED = re.compile(r"(\w[\w.-]{0,62})=(.*)", re.DOTALL)
# Their command lines repeat that of the program that they start.
_WRAPPERS = frozenset(
    ("sh", "bash", "dash", "zsh", "sudo", "su", "timeout", "tini", "dumb-init", "rankwatch")
)


class Watch(NamedTuple):
    """One value of `--watch`: a PID or a shell pattern, and the name to give its job."""

    target: str
    name: str = ""

    @classmethod
    def parse(cls, text: str) -> "Watch":
        named = _NAMED.fullmatch(text)
        watch = cls(named[2], named[1]) if named else cls(text)
        if not watch.target.strip("*? ") or watch.pid == 0:
            raise RankwatchError(
                f"--watch {text!r} names no particular process. Give a PID, or a pattern for a program or "
                "its command line, such as `api=*uvicorn app:main*`."
            )
        return watch

    @property
    def pid(self) -> int | None:
        return int(self.target) if re.fullmatch(r"[0-9]{1,10}", self.target) else None

    def matches(self, arguments: Sequence[str]) -> bool:
        """Return whether the pattern fits the executable's name, the script or module, or the whole line."""
        if self.pid or not arguments:
            return False
        program, line = commands.program(arguments), " ".join(arguments)
        # A line that quotes the pattern, stars and all, is the agent's own or that of whoever started it.
        if program in _WRAPPERS or ("*" in self.target and self.target in line):
            return False
        return any(
            fnmatchcase(text, self.target) for text in (PurePosixPath(arguments[0]).name, program, line)
        )
