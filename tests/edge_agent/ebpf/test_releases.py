"""The plans for other releases, against what does not depend on the planner. It downloads their wheels."""

import subprocess
import sys
from importlib.metadata import distributions

import pytest

from edge_agent.ebpf.disassembly.planner import plan_for
from edge_agent.ebpf.plan import NCCL2_SITES, TORCH_SITES, XLA_SITES, Field, Site
from tests.edge_agent.ebpf import torch_truth
from tests.edge_agent.ebpf.nccl_truth import truth
from tests.edge_agent.ebpf.releases import LONG
from tests.edge_agent.ebpf.test_nccl import ALL_REDUCE, caller

pytestmark = LONG

NCCL = "nvidia/nccl/lib/libnccl.so.2"


def install(folder, package, platform="x86_64", *flags):
    command = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps", "--target", folder]
    subprocess.run([*command, "--python-platform", f"{platform}-manylinux_2_28", *flags, package], check=True)


def plan_of(library, kind):
    with library.open("rb") as file:
        return plan_for(file, kind)


def check_nccl(library, plan):
    known = truth(library)
    assert plan.offsets[Field.NCCL_RANK] == known["ncclComm.rank"] == known["ncclComm.commHash"] + 8
    assert plan.offsets.get(Field.NCCL_COUNTERS) == known.get("ncclComm.seqNumber")
    assert plan.offsets[Field.NCCL_DEVICE] == known["ncclComm.cudaDev"]


@pytest.fixture(scope="module", params=["2.7.1", "2.11.0", "2.13.0", "2.16.0"])
def packages(request, tmp_path_factory):
    """A folder with a release of torch, and the NCCL that it asks for."""
    folder = tmp_path_factory.mktemp("wheels")
    install(folder, f"torch=={request.param}")
    [torch] = distributions(path=[str(folder)])
    [nccl] = (each.partition(";")[0] for each in torch.requires if each.startswith("nvidia-nccl"))
    install(folder, nccl)
    return folder


def test_torchs_offsets_are_those_of_its_headers(packages):
    base, cuda = (
        plan_of(packages / f"torch/lib/libtorch_{name}.so", kind)
        for name, kind in (("cpu", "torch"), ("cuda", "torch_cuda"))
    )
    assert base.notes == cuda.notes == []
    assert all(uprobe.emulated for uprobe in base.uprobes + cuda.uprobes)
    header, fields, sites = "ProcessGroupNCCL.hpp", torch_truth.PROCESS_GROUP_NCCL, TORCH_SITES
    if (packages / "torch/include/torch/csrc/distributed/c10d/nccl2").exists():
        header, fields, sites = "nccl2/ProcessGroupNCCL.hpp", torch_truth.NCCL2, NCCL2_SITES
    assert {uprobe.site for uprobe in cuda.uprobes} == sites | {Site.GRAPH_LAUNCH}
    derived = cuda.offsets | {field: base.offsets[field] for field in torch_truth.BASE_CLASSES}
    assert derived == torch_truth.offsets(packages, header, torch_truth.BASE_CLASSES | fields)


def test_nccls_offsets_are_those_of_its_debugging_information_and_its_numbers_are_read(packages):
    plan = plan_of(packages / NCCL, "nccl")
    assert plan.notes == []
    check_nccl(packages / NCCL, plan)
    with caller(packages / NCCL) as watcher:
        rows = watcher.run(f"{ALL_REDUCE}; launched(comm, 'AllReduce'); {ALL_REDUCE}")
    assert [row.seq for row in rows] == [1000, 1001]


@pytest.mark.parametrize(
    ("platform", "package", "library", "kind", "missing"),
    [
        ("aarch64", "torch==2.8.0", "torch/lib/libtorch_cpu.so", "torch", 0),
        ("aarch64", "nvidia-nccl-cu13==2.29.7", NCCL, "nccl", 0),
        # This release has NCCL linked in, and a ProcessGroupNCCL with one counter.
        ("x86_64", "torch==1.13.1", "torch/lib/libtorch_cuda_cpp.so", "torch_cuda", 2),
        ("x86_64", "nvidia-nccl-cu12==2.21.5", NCCL, "nccl", 1),
        ("x86_64", "nvidia-nccl-cu12==2.27.3", NCCL, "nccl", 0),
    ],
)
def test_other_builds_are_understood(tmp_path, platform, package, library, kind, missing):
    install(tmp_path, package, platform)
    plan = plan_of(tmp_path / library, kind)
    assert len(plan.notes) == missing
    assert len(plan.uprobes) >= 7
    if kind == "nccl":
        check_nccl(tmp_path / library, plan)


def test_process_group_nccl_is_understood_on_aarch64(tmp_path):
    install(tmp_path, "torch==2.13.0", "aarch64")
    plan = plan_of(tmp_path / "torch/lib/libtorch_cuda.so", "torch_cuda")
    assert (plan.notes, plan.offsets.keys()) == ([], torch_truth.PROCESS_GROUP_NCCL.keys())


@pytest.mark.parametrize(
    ("release", "platform", "probed"),
    [("0.7.2", "x86_64", False), ("0.10.2", "aarch64", True), ("0.12.2", "x86_64", True)],
)
def test_a_jaxlib_gets_all_of_its_uprobes_or_a_message(tmp_path, release, platform, probed):
    install(tmp_path, f"jaxlib=={release}", platform, "--python-version", "3.12")
    plan = plan_of(tmp_path / "jaxlib/libjax_common.so", "jax")
    assert {uprobe.site for uprobe in plan.uprobes} == (XLA_SITES if probed else set())
    assert len(plan.notes) == (not probed)
