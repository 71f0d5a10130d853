"""Whether the other checks can run here, and what NVML gives."""

import json
import os
import platform
import re
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest

from edge_agent.ebpf.libraries import mapped_libraries
from edge_agent.ebpf.plan import Field
from edge_agent.ebpf.toolchain import plan_library
from tests.edge_agent.ebpf.watching import need_uprobes
from tests.gpu_checks.rig import note

MIB = 1 << 20
# For a column of `nvidia-smi --query-gpu`: our sample, its unit, and how far two readings may differ.
SMI_COLUMNS = {
    "memory.total": ("gpu_memory_limit_bytes", MIB, 1),
    "memory.used": ("gpu_memory_bytes", MIB, 64),
    "utilization.gpu": ("gpu_utilization_ratio", 0.01, 30),
    "temperature.gpu": ("gpu_temperature_celsius", 1, 10),
    "power.draw": ("gpu_power_watts", 1, 200),
    "enforced.power.limit": ("gpu_power_limit_watts", 1, 1),
    "clocks.sm": ("gpu_sm_clock_hz", 1e6, 400),
    "clocks.max.sm": ("gpu_max_sm_clock_hz", 1e6, 1),
    "clocks.mem": ("gpu_memory_clock_hz", 1e6, 400),
}


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_exchange_data_through_nccl(rig, ranks):
    with rig.job("exchange", ranks=ranks) as job:
        for rank in range(ranks):
            assert job.wait(rank) == 0, job.log(rank)
            tens = [10 * each for each in range(ranks)]
            assert json.loads(re.search(r"^got (.*)", job.log(rank), re.MULTILINE)[1]) == {
                "sum": [sum(tens)],
                "broadcast": [tens[-1]],
                "gathered": tens,
                "scattered": [sum(tens) + ranks * rank],
                "transposed": [each + rank for each in tens],
                "received": [tens[rank - 1]],
                "pair_sum": [tens[rank] + tens[rank ^ 1]],
            }


@pytest.fixture(scope="module")
def busy_job(rig):
    with rig.job("ddp", "--step-s", 1, "--width", 4096, ranks=1) as job:
        job.wait_for_steps(3)
        yield job


def test_doctor_finds_nothing_broken_and_the_libraries_can_be_probed(rig, busy_job):
    packages = {
        f"{each.name} {each.version}" for each in distributions() if re.match("torch$|.*nccl", each.name)
    }
    note(f"Linux {platform.release()}, Python {platform.python_version()}, {', '.join(sorted(packages))}")
    doctor = rig.rankwatch("doctor", "--only-tree", busy_job.tree(0), "--data-dir", rig.folder / "data")
    for check in doctor["checks"]:
        note(f"doctor: {check['name']} {check['state']}. {check['detail']}")
    states = {check["name"]: check["state"] for check in doctor["checks"]}
    assert states["nvml"] in ("ok", "degraded")
    offsets, turned_off = {}, []
    for library in mapped_libraries(Path(f"/proc/{busy_job.pid(0)}/maps").read_bytes()):
        with Path(library.path).open("rb") as file:
            plan = plan_library(file.fileno(), library.kind)
        stepped = sum(not uprobe.emulated for uprobe in plan.uprobes)
        note(f"{library.name}: {len(plan.uprobes)} probes, {stepped} single-stepped. {'; '.join(plan.notes)}")
        offsets |= plan.offsets
        turned_off += plan.notes
    assert not turned_off
    assert Field.NCCL_RANK in offsets
    need_uprobes()
    assert states["uprobes"] == "ok"


def test_nvml_under_load_agrees_with_nvidia_smi(rig, busy_job):
    command = [sys.executable, "-m", "tests.gpu_checks.read_nvml"]
    read = json.loads(subprocess.check_output(command, env=os.environ | rig.environment))
    (rig.folder / "nvml.json").write_text(json.dumps(read, indent=1))
    slowest = sorted(read["call_ms"].items(), key=lambda call: -call[1])[:5]
    note("slowest calls: " + ", ".join(f"{name} {ms:.2f} ms" for name, ms in slowest))
    pid = str(busy_job.pid(0))
    # In a container that hides the host's PIDs, the job's memory is listed under another number.
    uuid, device = max(
        read["devices"].items(),
        key=lambda item: (pid in item[1]["processes"], item[1]["samples"].get("gpu_utilization_ratio", 0)),
    )
    samples = device["samples"]
    note(
        f"{device['model']}: the job's process is {'listed' if pid in device['processes'] else 'not listed'}"
    )
    note(", ".join(f"{name} {value:g}" for name, value in samples.items()))
    assert samples["gpu_utilization_ratio"] > 0
    assert samples["gpu_memory_bytes"] > 512 * MIB
    assert 0 < samples["gpu_temperature_celsius"] < 120
    if rig.real:
        (rig.folder / "nvidia-smi.txt").write_bytes(subprocess.check_output(["nvidia-smi", "-q"]))
        query = f"--query-gpu={','.join(SMI_COLUMNS)}", "--format=csv,noheader,nounits"
        cells = subprocess.check_output(["nvidia-smi", "-i", uuid, *query], text=True).split(",")
        shown = {
            column: float(cell) for column, cell in zip(SMI_COLUMNS, cells, strict=True) if "[" not in cell
        }
        note(f"nvidia-smi: {shown}")
        for column, value in shown.items():
            name, unit, tolerance = SMI_COLUMNS[column]
            assert samples[name] / unit == pytest.approx(value, abs=tolerance), column
