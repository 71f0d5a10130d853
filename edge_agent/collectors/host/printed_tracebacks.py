"""Describes an exception from the traceback that Python printed, as the probe does from the exception."""

import re
from typing import NamedTuple

from edge_agent.probe import wire
from edge_agent.probe.always_on.locations import own_line
from rankwatch.v1.anomaly_pb2 import Frame
from rankwatch.v1.events_pb2 import UncaughtException

# The error of a data loader's worker has the worker's traceback in its message, after "Original".
_START = re.compile(r"^(?:Original |Exception Group )?Traceback \(most recent call last\):\n", re.MULTILINE)
_GROUP_MARGIN = re.compile(r"^  [+|] ", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.+)", line (\d{1,9}), in (.+)', re.MULTILINE)
_TYPE = re.compile(r"^(\w[\w.<>()]*)(?:: |$)", re.MULTILINE)
_CAUSED_NEXT = "\n\nThe above exception was the direct cause of the following exception:\n\n"
# The probe finds these folders in the job's modules. Outside the job, only their names can tell.
_LIBRARY = re.compile(
    r"/lib(64)?/python3\.\d+t?/(?!(site|dist)-packages/)|-packages/torch/|/ray/(train|air|data|util|_private)/"
)
_MAX_CHAIN = 16
_STOP_REQUESTS = ("SystemExit", "KeyboardInterrupt", "CancelledError", "SignalException", "SIGTERMException")


class _Printed(NamedTuple):
    type: str
    message: str
    # Innermost frame first.
    stack: list[wire.Location]
    caused_next: bool


def describe(text: str, time_ns: int) -> UncaughtException | None:
    """Return None for a request to stop, an error in the clean-up after it, and text that is no traceback."""
    parts = _START.split(_GROUP_MARGIN.sub("", text))[-_MAX_CHAIN:]
    chain = [printed for part in parts if (printed := _parse(part))]
    if not chain or any(each.type.rpartition(".")[2] in _STOP_REQUESTS for each in chain):
        return None
    stack = [frame for each in chain[::-1] for frame in each.stack]
    error = chain.pop()
    while chain and chain[-1].caused_next and _is_wrapper(error):
        error = chain.pop()
        stack = error.stack + stack
    found = own_line([frame for frame in stack if not _LIBRARY.search(frame[0])] or stack)
    return UncaughtException(
        time_ns=time_ns,
        type=wire.as_text(error.type),
        message=wire.as_text(error.message),
        location=Frame(file=found[0], line=found[1], function=found[2]) if found else None,
    )


def _parse(text: str) -> _Printed | None:
    if not (kind := _TYPE.search(text)):
        return None
    stack = [(file, int(line), function) for file, line, function in _FRAME.findall(text, 0, kind.start())]
    message = text[kind.end() :].removesuffix(_CAUSED_NEXT).strip()
    return _Printed(kind[1], message, stack[::-1], text.endswith(_CAUSED_NEXT))


def _is_wrapper(error: _Printed) -> bool:
    """Torch's pipelining wraps any error in a RuntimeError, which says nothing about it."""
    return error.type == "RuntimeError" and bool(error.stack and _LIBRARY.search(error.stack[0][0]))
