"""Recording deep profiles of this node's processes. It needs no agent and no server."""

from edge_agent.captures.recorder.node_capture import record
from edge_agent.captures.recorder.outcomes import Outcome, Progress, TypeOutcome
from edge_agent.captures.recorder.plan import TYPES, Plan
from edge_agent.captures.recorder.processes import ProcessRef, find_processes
from edge_agent.captures.recorder.stacks.collapsed import StackFrame, write_stacks
from edge_agent.captures.recorder.stacks.dumps import Dump, Thread, dump_stacks
from edge_agent.captures.recorder.stacks.sampling import StackSampler
from edge_agent.captures.recorder.starts import Start, latest

__all__ = [
    "TYPES",
    "Dump",
    "Outcome",
    "Plan",
    "ProcessRef",
    "Progress",
    "StackFrame",
    "StackSampler",
    "Start",
    "Thread",
    "TypeOutcome",
    "dump_stacks",
    "find_processes",
    "latest",
    "record",
    "write_stacks",
]
