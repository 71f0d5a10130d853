"""Start a job with the in-process probe."""

import errno
import os
import signal
from pathlib import Path
from typing import Annotated

import typer

from edge_agent.probe import startup
from rankwatch.errors import RankwatchError
from rankwatch_cli.options.groups import option
from rankwatch_cli.options.probe import AgentDataDir, DeviceTiming, agent_sockets

_MIN_HISTORY_PERIOD_S, _MAX_HISTORY_PERIOD_S = 0.5, 86_400

command = typer.Typer(add_completion=False)


# Every argument from the job's first word on belongs to the job, even a flag that `run` also has.
@command.command(context_settings={"allow_interspersed_args": False})
def run(
    job: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The job's usual command line.")],
    data_dir: AgentDataDir = None,
    device_timing: DeviceTiming = False,
    every_python: Annotated[
        bool, option("Also start it in processes that import neither torch nor JAX.", name="--every-python")
    ] = False,
    memory_history: Annotated[
        bool,
        option(
            "Keep which line allocated what, and save that now and then and when memory runs out. "
            "It slows Python code.",
            name="--memory-history",
        ),
    ] = False,
    memory_history_dir: Annotated[
        Path, option("Where to save it, for `rankwatch analyze DIR`.", "DIR")
    ] = Path("rankwatch-memory"),
    memory_history_every: Annotated[float, option("The longest time between two saves.", "SECONDS")] = 60,
    memory_history_frames: Annotated[
        int, option("Frames of each host stack. 0 records only the GPU.", "N", min=0, max=128)
    ] = 64,
) -> None:
    """Start a job with the in-process probe in each of its Python processes that imports torch or JAX."""
    history = None
    if memory_history:
        history = *_checked(memory_history_dir, memory_history_every), memory_history_frames
    environment = _inherited_environment() | startup.variables(
        agent_sockets(data_dir), device_timing, every_python or memory_history, history
    )
    # Python ignores these two, and a job would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        # The job becomes this process, so its signals, terminal and exit status need no passing on.
        os.execvpe(job[0], job, environment)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise RankwatchError(f"Cannot start `{job[0]}`: {reason}.") from error


def _checked(folder: Path, period_s: float) -> tuple[str, float]:
    if not _MIN_HISTORY_PERIOD_S <= period_s <= _MAX_HISTORY_PERIOD_S:
        raise RankwatchError(
            f"--memory-history-every takes {_MIN_HISTORY_PERIOD_S} to {_MAX_HISTORY_PERIOD_S:,} seconds, "
            f"not {period_s:g}."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    except OSError as error:
        raise RankwatchError(
            f"Cannot save the memory history in {folder}: {error.strerror}. "
            "Choose another --memory-history-dir."
        ) from error
    return str(folder.absolute()), period_s


def _inherited_environment() -> dict[str, str]:
    """Return the original environment, without the LC_CTYPE that Python adds in the C locale."""
    try:
        block = os.fsdecode(Path("/proc/self/environ").read_bytes())
    except OSError:
        return dict(os.environ)
    entries = (entry.partition("=") for entry in block.split("\0"))
    return {key: value for key, equals, value in entries if key and equals}
