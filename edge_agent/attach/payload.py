"""The Python code that `attach` makes a target run."""

from collections.abc import Sequence
from pathlib import Path

from edge_agent import probe
from edge_agent.attach import bootstrap

# The main thread runs this in `__main__`, at any point of the job. So the code binds no name, raises nothing,
# takes none of the job's locks, and leaves all work to a new thread.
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
    """Return a C string of code that frees its own memory mapping and then makes the call."""
    return _hand_over(f"unmap({address}, {length})\n{call}").encode("ascii") + b"\0"


def from_file(call: str, path: str) -> str:
    """Return a script that deletes its own file and then makes the call."""
    return _hand_over(f"__import__('os').unlink({path!a})\n{call}")


def _hand_over(calls: str) -> str:
    return _HAND_OVER.format(code=Path(bootstrap.__file__).read_text(encoding="utf-8") + calls)
