"""The type `gpu_kernel`: a trace of PyTorch's operators and the GPU's kernels."""

from dataclasses import replace

from edge_agent.captures.recorder.outcomes import TypeOutcome
from edge_agent.captures.recorder.types.base import ProbeRecorder
from edge_agent.captures.recorder.types.cpu import CpuRecorder
from edge_agent.probe.capture_wire import CALLS_FILE, GPU_KERNEL, SKIPPED, STEPS_FILE, TRACE_FILE

_OPERATOR = b'"cpu_op"'


class KernelRecorder(ProbeRecorder):
    """The probe's `ProfilerStage` makes the trace. Its Python stacks come from samples."""

    name = GPU_KERNEL
    probe_files = TRACE_FILE, STEPS_FILE, CALLS_FILE
    has_own_window = False
    _saw_operators = False
    _tail = b""
    # Its own sampler, if the capture has no type `cpu`.
    _stacks: CpuRecorder | None = None

    def wants_probe(self) -> bool:
        return self.run.process.has_torch

    def start(self) -> None:
        run = self.run
        if run.session and run.process.has_torch and CpuRecorder.name not in run.plan.types:
            self._stacks = CpuRecorder(run, self.counters)
            self._stacks.start()

    def stop(self) -> None:
        if self._stacks:
            self._stacks.stop()

    def receive_part(self, name: str, data: bytes, is_last: bool) -> None:
        if name == TRACE_FILE:
            self._saw_operators = self._saw_operators or _OPERATOR in self._tail + data
            self._tail = data[-len(_OPERATOR) :]
            if is_last and not self._saw_operators:
                self.run.files.discard()
                return
        super().receive_part(name, data, is_last)

    def save(self) -> TypeOutcome:
        if not self.run.process.has_torch:
            return TypeOutcome(self.name, SKIPPED, "The process has not imported torch.")
        trace = super().save()
        if not trace.files or CpuRecorder.name in self.run.plan.types:
            return trace
        # If no sampler was started, a new one returns the outcome that says so.
        samples = (self._stacks or CpuRecorder(self.run, self.counters)).save()
        note = samples.message if samples.files else f"It has no Python stacks: {samples.message}"
        return replace(trace, message=f"{trace.message} {note}".strip(), files=trace.files + samples.files)

    def without_file(self) -> TypeOutcome:
        if self._saw_operators:
            return super().without_file()
        return TypeOutcome(self.name, SKIPPED, "It ran no torch operator in that time: it is idle or hangs.")
