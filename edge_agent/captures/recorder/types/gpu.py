"""The type `gpu`: the utilisation, clocks, power and memory of a process's GPUs, from NVML."""

from edge_agent.captures.recorder.counters import UNHEALTHY, Counters
from edge_agent.captures.recorder.outcomes import TypeOutcome
from edge_agent.captures.recorder.types.base import TypeRecorder
from edge_agent.collectors.gpu.nvml import NvmlCollector
from edge_agent.probe.capture_wire import FAILED, OK, SKIPPED

_FILE = "gpu.json"


class _GpuCounters(Counters):
    collectors = (NvmlCollector,)
    own_series = ("gpu_memory_used_bytes",)

    def has_answered(self) -> bool:
        return "not answered yet" not in self.health("nvml").detail


class GpuRecorder(TypeRecorder):
    """The counters sample all the time, so this class only cuts out the window."""

    name = "gpu"
    disturbs = False
    counters_class = _GpuCounters

    def save(self) -> TypeOutcome:
        run, health = self.run, self.counters.health("nvml")
        # NVML's PIDs mean nothing inside some containers.
        is_listed = any(each.startswith(("GPU", "MIG")) for each in self.counters.devices_of(run.process.ref))
        contents = self.counters.contents(run, all_devices=not is_listed)
        if not contents:
            state = FAILED if health.state in UNHEALTHY else SKIPPED
            return TypeOutcome(self.name, state, f"No GPU could be read: {health.detail or run.early_stop}.")
        run.files.write(_FILE, contents)
        notes = [health.detail and f"Some figures are missing: {health.detail}."]
        if not is_listed:
            notes.append("The driver does not list this process, so all of the node's GPUs were sampled.")
        return TypeOutcome(self.name, OK, " ".join(filter(None, notes)), (_FILE,))
