"""The kinds of anomaly. Each is defined here once, with all that depends on the kind alone."""

from enum import Enum, StrEnum, auto
from typing import NamedTuple


class Method(Enum):
    """How an automatic capture looks for the root cause."""

    # Profile a culprit and a healthy peer, and compare them.
    COMPARE_RANKS = auto()
    STACK_DUMP = auto()
    MEMORY = auto()
    NETWORK = auto()


class Traits(NamedTuple):
    """How the engine and the console treat one kind. The defaults suit a kind that needs nothing special."""

    # None if the record already names the cause, so that no capture is needed.
    diagnosis: Method | None = None
    # The verdict uses the times of operations, so its record names the timing and what that cannot show.
    uses_timing: bool = False
    # Device times can find it in a job whose host times cannot.
    found_by_device_times: bool = False
    # It can count against a node in `rankwatch nodes`.
    may_be_hardware_fault: bool = False
    # A high cost makes it critical, which pages someone.
    critical_when_costly: bool = True
    # Each finding is a new event, which is published at once.
    is_event: bool = False
    # Its incident is about the job and not about some ranks: it goes on when other ranks are at fault, and
    # each finding is published at once.
    follows_the_job: bool = False


class Kind(StrEnum):
    """What is wrong."""

    _traits: Traits

    def __new__(cls, name: str, traits: Traits = Traits()) -> "Kind":  # noqa: B008
        kind = str.__new__(cls, name)
        kind._value_, kind._traits = name, traits
        return kind

    STRAGGLER = (
        "straggler",
        Traits(
            Method.COMPARE_RANKS, uses_timing=True, found_by_device_times=True, may_be_hardware_fault=True
        ),
    )
    # It is not urgent, so its cost alone never makes it critical.
    IMBALANCE = "imbalance", Traits(Method.COMPARE_RANKS, uses_timing=True, critical_when_costly=False)
    SLOWDOWN = "slowdown", Traits(Method.COMPARE_RANKS, uses_timing=True)
    HANG = "hang", Traits(Method.STACK_DUMP, uses_timing=True, may_be_hardware_fault=True)
    MEMORY_GROWTH = "memory_growth", Traits(Method.MEMORY)
    GPU_FAULT = "gpu_fault", Traits(may_be_hardware_fault=True, is_event=True)
    NETWORK_FAULT = (
        "network_fault",
        Traits(Method.NETWORK, uses_timing=True, found_by_device_times=True, may_be_hardware_fault=True),
    )
    CRASH = "crash", Traits(may_be_hardware_fault=True, follows_the_job=True)
    DIVERGENCE = "divergence"


_TRAITS = {str(kind): kind._traits for kind in Kind}


def traits(kind: str) -> Traits:
    """Return the traits of a kind, or the defaults for a kind from a newer release."""
    return _TRAITS.get(kind, Traits())
