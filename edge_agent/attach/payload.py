"""The Python text that a target is made to run."""

from collections.abc import Sequence
from pathlib import Path

from edge_agent import probe
from edge_agent.attach import bootstrap

# The main thread runs this in `__main__`, wherever it happens to be. So it binds no name, raises nothing,
# takes no lock of the job's, and leaves all work to a new thread.
_HAND_OVER = """try:
    __import__("_thread").start_new_thread(exec, ({code!a}, {{"__name__": "_rankwatch_bootstrap"}}))
except Exception:
    pass
"""


def starting(sockets: Sequence[str], device_timing: bool) -> str:
    """Return the call that starts the probe."""
    folder, sources = Path(probe.__file__).parent, {}
    for path in folder.rglob("*.py"):
        name = ".".join([bootstrap.PACKAGE, *path.relative_to(folder).with_suffix("").parts])
        sources[name.removesuffix(".__init__")] = path.read_text(encoding="utf-8")
    return f"start({sources!a}, {list(sockets)!a}, {device_timing})"


def from_memory(call: str, address: int, length: int) -> bytes:
    """Return the C string that makes a call, and frees the mapping in which it lies."""
    return _hand_over(f"unmap({address}, {length})\n{call}").encode("ascii") + b"\0"


def from_file(call: str, path: str) -> str:
    """Return the script that makes a call, and deletes the file in which it lies."""
    return _hand_over(f"__import__('os').unlink({path!a})\n{call}")


def _hand_over(calls: str) -> str:
    return _HAND_OVER.format(code=Path(bootstrap.__file__).read_text(encoding="utf-8") + calls)
