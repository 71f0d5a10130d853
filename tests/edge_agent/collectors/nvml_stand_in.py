"""GPUs for a machine without any: the real pynvml loads a C library that serves recorded values.

    gpus = StandIn(tmp_path, [recorded_capture(data)] * 2)
    subprocess.Popen([..., "agent"], env=os.environ | gpus.environment)   # or gpus.load(monkeypatch)
    gpus.set_processes(1, {pid: 2 << 30})
    gpus.overheat(1)

`set` changes any value at any time; nvml_stand_in.c names the keys.
"""

import csv
import ctypes
import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

MIB = 1 << 20
NOT_AVAILABLE = (1 << 64) - 1
GPU_IS_LOST = 15
SW_THERMAL_SLOWDOWN = 0x20

# Key: the column of `nvidia-smi --query-gpu`, the place in `nvidia-smi -q -x`, and the unit.
_SOURCES = {
    "total_bytes": ("memory.total [MiB]", "fb_memory_usage/total", MIB),
    "used_bytes": ("memory.used [MiB]", "fb_memory_usage/used", MIB),
    "free_bytes": ("memory.free [MiB]", "fb_memory_usage/free", MIB),
    "busy_percent": ("utilization.gpu [%]", "utilization/gpu_util", 1),
    "memory_busy_percent": ("utilization.memory [%]", "utilization/memory_util", 1),
    "celsius": ("temperature.gpu", "temperature/gpu_temp", 1),
    "power_mw": ("power.draw [W]", "*/power_draw", 1000),
    "power_limit_mw": ("enforced.power.limit [W]", "*/enforced_power_limit", 1000),
    "sm_mhz": ("clocks.current.sm [MHz]", "clocks/sm_clock", 1),
    "memory_mhz": ("clocks.current.memory [MHz]", "clocks/mem_clock", 1),
    "max_sm_mhz": ("clocks.max.sm [MHz]", "max_clocks/sm_clock", 1),
    "ecc_corrected": ("ecc.errors.corrected.volatile.total", "ecc_errors/volatile/dram_correctable", 1),
    "ecc_uncorrected": ("ecc.errors.uncorrected.volatile.total", "ecc_errors/volatile/dram_uncorrectable", 1),
}


def _values(text_of):
    found = {key: re.match(r"[\d.]+", text_of(source) or "") for key, source in _SOURCES.items()}
    return {key: round(float(match[0]) * _SOURCES[key][2]) for key, match in found.items() if match}


def recorded_capture(data, model="h100"):
    """A GPU under load, from nvidia_smi_captures: `h100`, `h200-mig` or `rtx-2080`."""
    (path,) = (data / "nvidia_smi_captures").glob(f"*{model}*")
    text = path.read_text()
    table = text.partition("# load :: query-gpu")[2].splitlines()[3:5]
    (row,) = csv.DictReader(table, skipinitialspace=True)
    screen = text.partition("# load :: nvidia-smi (default table)")[2].partition("# load ::")[0]
    instances = [
        {"instance_id": instance, "used_bytes": int(used) * MIB, "total_bytes": int(total) * MIB}
        | {"free_bytes": (int(total) - int(used)) * MIB}
        for instance, used, total in re.findall(r"\|  0 +(\d+) +\d+ +\d+  \| +(\d+)MiB / (\d+)MiB", screen)
    ]
    return _values(lambda source: row[source[0]]) | {
        "name": row["name"],
        "reasons": int(row["clocks_event_reasons.active"], 16),
        "mig": int(row["mig.mode.current"] == "Enabled"),
        "instances": instances,
    }


def recorded_xml(path):
    """A GPU from a file of nvidia_smi_xml."""
    gpu = ElementTree.parse(path).find("gpu")
    return _values(lambda source: gpu.findtext(source[1])) | {"name": gpu.findtext("product_name")}


class StandIn:
    """A driver with the given GPUs, none of which has a process yet."""

    def __init__(self, folder, gpus):
        self._folder = Path(folder) / "nvml"
        self._folder.mkdir(parents=True)
        self._library = self._folder / "libnvidia-ml.so.1"
        source = Path(__file__).with_suffix(".c")
        compile_it = [
            "cc",
            "-shared",
            "-fPIC",
            f"-Wl,-soname,{self._library.name}",
            "-o",
            self._library,
            source,
        ]
        subprocess.run(compile_it, check=True)
        self.environment = {"LD_LIBRARY_PATH": str(self._folder), "NVML_STAND_IN": str(self._folder)}
        (self._folder / "xids").touch()
        self.set("", count=len(gpus))
        for index, recorded in enumerate(gpus):
            values = dict(recorded)
            for number, instance in enumerate(values.pop("instances", ())):
                device = self.instance(index, number)
                self.set(
                    device, uuid=self.uuid(device), name=f"{values['name']} MIG", processes="", **instance
                )
            self.set(index, uuid=self.uuid(index), processes="", **values)

    @staticmethod
    def instance(gpu, number):
        """The device number of a MIG instance."""
        return 100 * (gpu + 1) + number

    @staticmethod
    def uuid(device):
        """The recordings' UUIDs are masked, so each device gets its own."""
        return f"{'GPU' if device < 100 else 'MIG'}-{device:08x}-0000-0000-0000-000000000000"

    def load(self, monkeypatch):
        """Serve this process. Once the test is over, the library answers that there is no driver."""
        monkeypatch.setenv("NVML_STAND_IN", str(self._folder))
        ctypes.CDLL(str(self._library))

    def set(self, device, **values):
        """Change values of a device, or with "" of the node. None makes one unsupported."""
        folder = self._folder / str(device)
        folder.mkdir(exist_ok=True)
        for key, value in values.items():
            if value is None:
                (folder / key).unlink(missing_ok=True)
            else:
                (folder / "next").write_text(str(value))
                (folder / "next").replace(folder / key)

    def get(self, device, key):
        return (self._folder / str(device) / key).read_text()

    def set_processes(self, device, bytes_by_pid):
        self.set(device, processes=" ".join(f"{pid} {used}" for pid, used in bytes_by_pid.items()))

    def overheat(self, gpu):
        self.set(gpu, reasons=SW_THERMAL_SLOWDOWN, sm_mhz=1110, celsius=89)

    def raise_xid(self, gpu, code, instance_id=0xFFFF_FFFF):
        with (self._folder / "xids").open("a") as events:
            events.write(f"{gpu} {code} {instance_id}\n")

    def lose(self, gpu):
        self.set(gpu, error=f"error {GPU_IS_LOST}")
