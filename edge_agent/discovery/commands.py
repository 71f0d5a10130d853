"""What a command line or a process title says about a process."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

_INTERPRETER = re.compile(r"(python|pypy)[\d.]*[a-z]?")
# -c or -m, which may follow other one-letter options and be joined to its value.
_CODE_OPTION = re.compile(r"-[bBdEiIOPqRsSuvx]*([cm])(.*)", re.DOTALL)
_LAUNCHERS = frozenset(
    (
        *("torchrun", "torch.distributed.run", "torch.distributed.launch"),
        *("deepspeed", "ds", "deepspeed.launcher.runner", "deepspeed.launcher.launch"),
        *("accelerate", "accelerate-launch", "accelerate.commands.launch", "horovodrun", "colossalai"),
    )
)
# Examples: VLLM::Worker_PP1_TP0, sglang::scheduler_ATTN_CP1_TP3. Other server processes have no such suffix.
_WORKER_TITLE = re.compile(
    r"\w+::(?:worker|scheduler)(?:_[a-z_]+\d+)*|\S*worker(?:_[a-z]p\d+)+", re.IGNORECASE
)
_POSITION = re.compile(r"_([A-Z_]+)(\d+)")
# Far above any worker's title. A job chooses its own, and a huge one would stall the match or overflow `int`.
_MAX_TITLE_LENGTH = 256


def program(arguments: Sequence[str]) -> str:
    """Return the script or module that an interpreter runs, or else the executable."""
    if not arguments:
        return ""
    executable = PurePosixPath(arguments[0].partition(" ")[0]).name
    if not _INTERPRETER.fullmatch(executable):
        return executable
    rest = iter(arguments[1:])
    for argument in rest:
        if code := _CODE_OPTION.fullmatch(argument):
            return (code[2] or next(rest, executable)) if code[1] == "m" else executable
        if argument == "-":
            break
        if argument in ("-W", "-X"):
            next(rest, None)
        elif not argument.startswith("-"):
            return PurePosixPath(argument).name
    return executable


def is_launcher(arguments: Sequence[str]) -> bool:
    """Recognise a launcher by name. It loads torch and may inherit a rank before it has any workers."""
    return program(arguments) in _LAUNCHERS


def is_spawned(arguments: Sequence[str]) -> bool:
    """Return whether multiprocessing started the process."""
    return "--multiprocessing-fork" in arguments


def title_position(arguments: Sequence[str]) -> tuple[int, ...] | None:
    """Return the sort key of a server's worker, or None if the title is not a worker's."""
    title = arguments[0].strip() if arguments else ""
    if len(title) > _MAX_TITLE_LENGTH or not _WORKER_TITLE.fullmatch(title):
        return None
    positions = dict(_POSITION.findall(title))
    return tuple(int(positions.get(axis, 0)) for axis in ("DP", "PP", "PCP", "TP"))


def option(arguments: Sequence[str], name: str) -> str:
    """Return an option's value, or an empty string. Launchers accept both `--a-b` and `--a_b`."""
    for index, argument in enumerate(arguments):
        key, equals, value = argument.partition("=")
        if key.replace("_", "-") == name:
            return value if equals else "".join(arguments[index + 1 : index + 2])
    return ""
