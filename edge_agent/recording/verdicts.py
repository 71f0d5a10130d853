"""Saving what each type has recorded, and saying how it went."""

from dataclasses import dataclass, field, replace

from edge_agent.probe.capture_wire import CPU, FAILED, GPU, GPU_KERNEL, MEMORY, NETWORK, OK, PARTIAL, SKIPPED
from edge_agent.recording import collectives
from edge_agent.recording.counters import Counters
from edge_agent.recording.cpu import CpuRecording
from edge_agent.recording.files import Files
from edge_agent.recording.inside import FILES, Inside
from edge_agent.recording.outcomes import TypeOutcome
from edge_agent.recording.subjects import Subject
from rankwatch.errors import RankwatchError
from rankwatch.v1.events_pb2 import COLLECTOR_STATE_DEGRADED, COLLECTOR_STATE_FAILED

_GPU_FILE, _NETWORK_FILE = "gpu.json", "network.json"


@dataclass
class Course:
    """What has become of one process's capture."""

    subject: Subject
    files: Files
    is_python: bool = False
    has_torch: bool = False
    inside: Inside | None = None
    # Why there is no such process, why its probe cannot be used, and why the capture was cut short.
    absence: str = ""
    probe_problem: str = ""
    cut: str = ""
    notes: list[str] = field(default_factory=list)
    # The window of all types but `memory`, in Unix time, and whether a cut came only after it.
    start_ns: int = 0
    end_ns: int = 0
    is_whole: bool = False


def verdict(kind: str, course: Course, cpu: CpuRecording | None, counters: Counters) -> TypeOutcome:
    """Write a type's remaining files, and return its outcome."""
    if course.absence:
        return TypeOutcome(kind, FAILED, course.absence)
    if kind in (CPU, GPU_KERNEL, MEMORY) and not course.is_python:
        return TypeOutcome(kind, SKIPPED, f"PID {course.subject.pid} is not a Python process.")
    try:
        if kind == GPU:
            outcome = _gpu(course, counters)
        elif kind == NETWORK:
            outcome = _network(course, counters)
        elif cpu and kind == CPU:
            outcome = cpu.save(course.files)
        else:
            outcome = _from_probe(kind, course)
            if cpu and kind == GPU_KERNEL and outcome.files and not cpu.is_asked_for:
                outcome = _with_samples(outcome, cpu.save(course.files))
    except RankwatchError as error:
        return TypeOutcome(kind, FAILED, str(error))
    if outcome.state == OK and course.cut and (kind == MEMORY or not course.is_whole):
        return replace(outcome, state=PARTIAL, message=f"{course.cut} {outcome.message}".strip())
    return outcome


def _from_probe(kind: str, course: Course) -> TypeOutcome:
    inside = course.inside
    if kind == GPU_KERNEL and not course.has_torch:
        return TypeOutcome(kind, SKIPPED, "The process has not imported torch.")
    if inside is None:
        return TypeOutcome(kind, FAILED, course.probe_problem)
    files = tuple(name for name in FILES[kind] if name in course.files.names)
    state, message = inside.remark(kind) or (OK, "")
    if kind in inside.refusals:
        state, message = FAILED, inside.refusals[kind]
    if files:
        return TypeOutcome(kind, PARTIAL if state == FAILED else state, message, files)
    if state in (FAILED, SKIPPED):
        return TypeOutcome(kind, state, message)
    if reason := course.probe_problem or course.cut:
        return TypeOutcome(kind, FAILED, reason)
    if kind == GPU_KERNEL and not inside.saw_operators:
        return TypeOutcome(kind, SKIPPED, "It ran no operator of torch in that time: it is idle, or hangs.")
    return TypeOutcome(kind, FAILED, "The probe sent no file.")


def _with_samples(trace: TypeOutcome, samples: TypeOutcome) -> TypeOutcome:
    note = samples.message if samples.files else f"It has no Python stacks: {samples.message}"
    return replace(trace, message=f"{trace.message} {note}".strip(), files=trace.files + samples.files)


def _gpu(course: Course, counters: Counters) -> TypeOutcome:
    health = counters.health("nvml")
    contents = counters.contents(course.subject, GPU, course.start_ns, course.end_ns)
    if not contents:
        state = FAILED if health.state in (COLLECTOR_STATE_FAILED, COLLECTOR_STATE_DEGRADED) else SKIPPED
        return TypeOutcome(GPU, state, f"No GPU could be read: {health.detail or course.cut}.")
    course.files.write(_GPU_FILE, contents)
    notes = [health.detail and f"Some figures are missing: {health.detail}."]
    if not counters.uses_gpu(course.subject):
        notes.append("The driver does not list this process, so all of the node's GPUs were sampled.")
    return TypeOutcome(GPU, OK, " ".join(filter(None, notes)), (_GPU_FILE,))


def _network(course: Course, counters: Counters) -> TypeOutcome:
    inside, state, notes = course.inside, OK, []
    parts = {
        _NETWORK_FILE: counters.contents(course.subject, NETWORK, course.start_ns, course.end_ns),
        collectives.FILE: inside.collectives.contents(course.start_ns, course.end_ns) if inside else b"",
    }
    if not parts[collectives.FILE] and course.is_python and course.has_torch:
        state = PARTIAL if course.probe_problem and not course.cut else OK
        notes.append(f"No collectives were seen. {course.probe_problem * (state == PARTIAL)}".strip())
    if inside and inside.collectives.dropped:
        state = PARTIAL
        notes.append(f"{inside.collectives.dropped:,} events were too many to keep.")
    for health in map(counters.health, ("tcp", "infiniband")):
        if health.state in (COLLECTOR_STATE_FAILED, COLLECTOR_STATE_DEGRADED):
            notes.append(f"Some counters are missing: {health.detail}.")
    files = tuple(name for name, contents in parts.items() if contents)
    for name in files:
        course.files.write(name, parts[name])
    if not files:
        return TypeOutcome(NETWORK, FAILED if course.cut else SKIPPED, course.cut or "It uses no network.")
    return TypeOutcome(NETWORK, state, " ".join(notes), files)
