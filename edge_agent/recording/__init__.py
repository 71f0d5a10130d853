"""Recording deep profiles of this node's processes. It needs no agent and no server."""

from edge_agent.recording.collapsed import Frame, write_stacks
from edge_agent.recording.dumps import Dump, Thread, dump_stacks
from edge_agent.recording.outcomes import Outcome, Progress, TypeOutcome
from edge_agent.recording.plan import TYPES, Plan
from edge_agent.recording.recorder import record
from edge_agent.recording.sampling import StackSampler
from edge_agent.recording.starts import Start, latest
from edge_agent.recording.subjects import Subject, find_subjects

__all__ = [
    "TYPES",
    "Dump",
    "Frame",
    "Outcome",
    "Plan",
    "Progress",
    "StackSampler",
    "Start",
    "Subject",
    "Thread",
    "TypeOutcome",
    "dump_stacks",
    "find_subjects",
    "latest",
    "record",
    "write_stacks",
]
