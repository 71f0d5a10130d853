import io
import json
import re
import shutil
import struct
import subprocess
import sys

import pytest

from edge_agent.ebpf.dataflow import Value, trace
from edge_agent.ebpf.elf import Library
from edge_agent.ebpf.libraries import mapped_libraries, open_library
from edge_agent.ebpf.plan import Field, Site
from edge_agent.ebpf.planner import plan_for
from edge_agent.ebpf.toolchain import plan_library
from tests.edge_agent.collectors.ticks import need_root
from tests.edge_agent.ebpf.nccl_truth import CUDART, NCCL, PACKAGES, truth

TORCH = PACKAGES / "torch/lib/libtorch_cpu.so"


def member(offset):
    return Value(Value(0, offset))


def arm(*words):
    return struct.pack(f"<{len(words)}I", *words)


@pytest.mark.parametrize(
    ("machine", "code", "returned"),
    [
        # endbr64; mov eax, [rdi + 0xd4]; ret
        ("EM_X86_64", bytes.fromhex("f30f1efa 8b87d4000000 c3"), {member(0xD4)}),
        # mov rbx, rdi; call; mov rax, [rbx + 8]; ret
        ("EM_X86_64", bytes.fromhex("4889fb e800100000 488b4308 c3"), {member(8)}),
        # call; mov rax, [rdi + 8]; ret. The call may have changed rdi.
        ("EM_X86_64", bytes.fromhex("e800100000 488b4708 c3"), {Value(Value("unknown", 8))}),
        # mov eax, [rdi + 8]; shr eax, 1; ret
        ("EM_X86_64", bytes.fromhex("8b4708 d1e8 c3"), {Value("unknown")}),
        # test esi, esi; je +4; mov eax, [rdi + 8]; ret; mov eax, [rdi + 16]; ret
        ("EM_X86_64", bytes.fromhex("85f6 7404 8b4708 c3 8b4710 c3"), {member(8), member(16)}),
        # add rdi, 8; jmp back
        ("EM_X86_64", bytes.fromhex("4883c708 ebfa"), set()),
        # ldrb w0, [x0, #0x84]; ret
        ("EM_AARCH64", arm(0x39421000, 0xD65F03C0), {member(0x84)}),
        # add x19, x0, #0x120, lsl #12; bl; ldr w0, [x19, #0x6dc]; ret
        ("EM_AARCH64", arm(0x91448013, 0x94000100, 0xB946DE60, 0xD65F03C0), {member(0x1206DC)}),
        # bl; ldr x0, [x0, #8]; ret
        ("EM_AARCH64", arm(0x94000100, 0xF9400400, 0xD65F03C0), {Value(Value("unknown", 8))}),
    ],
)
def test_arguments_are_followed_and_what_is_not_understood_is_unknown(machine, code, returned):
    assert trace(machine, code).returned == returned


def plan_with(monkeypatch, library, kind, symbol, code):
    """Plan a real library in which one function has other code, or with `None` is missing."""
    function = Library.function

    def changed(self, pattern):
        found = function(self, pattern)
        return (code and found._replace(code=code)) if re.search(symbol, pattern) else found

    monkeypatch.setattr(Library, "function", changed)
    with library.open("rb") as file:
        return plan_for(file, kind)


@pytest.mark.parametrize(
    ("symbol", "code", "field", "note"),
    [
        ("nextTag", bytes.fromhex("31c0 c3"), Field.GLOO_COUNTER, "gloo sequence numbers"),
        (
            "AsyncWork9getFuture",
            bytes.fromhex("488b8700100000 c3"),
            Field.WORK_OUTPUTS,
            "sizes of collectives",
        ),
        ("retrieveOpType", None, Field.WORK_OP, "kinds of collective"),
    ],
)
def test_an_unknown_layout_turns_off_one_field_and_says_so(monkeypatch, symbol, code, field, note):
    plan = plan_with(monkeypatch, TORCH, "torch", symbol, code)
    assert plan.notes == [f"{note} are off: the layout is unknown"]
    assert {each for each in Field if not each.name.startswith(("NCCL", "TORCH"))} - plan.offsets.keys() == {
        field
    }


def test_with_an_unknown_group_layout_only_the_marks_are_left(monkeypatch):
    plan = plan_with(monkeypatch, TORCH, "torch", "BackendC1", b"\xc3")
    assert {probe.site for probe in plan.probes} == {Site.BACKWARD, Site.GRADIENTS_QUEUED}
    assert plan.notes == ["gloo operations are off: the layout is unknown"]


def test_a_start_is_never_probed_without_its_end(monkeypatch):
    plan = plan_with(monkeypatch, TORCH, "torch", "finishWorkGloo", None)
    assert Site.GLOO_ENQUEUE not in {probe.site for probe in plan.probes}
    assert Site.GLOO_SEND in {probe.site for probe in plan.probes}


def test_nccl_without_its_counters_keeps_its_operations(monkeypatch):
    plan = plan_with(monkeypatch, NCCL, "nccl", "StartTaskEvents", None)
    assert list(plan.offsets) == [Field.NCCL_RANK]
    assert Site.NCCL_ALL_REDUCE in {probe.site for probe in plan.probes}
    assert "NCCL 2.26" in plan.notes[0]


def test_nccl_built_without_nvtx_is_probed(monkeypatch):
    plan = plan_with(monkeypatch, NCCL, "nccl", "ncclCommAbort", b"\xc3")
    assert (plan.notes, plan.offsets[Field.NCCL_COUNTERS]) == ([], truth()["ncclComm.seqNumber"])


def test_nccl_whose_hash_may_have_moved_is_not_probed(monkeypatch):
    plan = plan_with(monkeypatch, NCCL, "nccl", "ncclCommAbort|PluginInit", b"\xc3")
    assert (plan.probes, plan.notes) == ([], ["NCCL operations are off: the layout is unknown"])


@pytest.mark.parametrize("length", [0, 3, 100, 5000, 200_000])
def test_a_broken_file_gives_a_note_and_no_probe(tmp_path, length):
    broken = tmp_path / "libcudart.so"
    broken.write_bytes(CUDART.read_bytes()[:length])
    with broken.open("rb") as file:
        plan = plan_library(file.fileno(), "cuda")
    assert plan.notes
    assert not plan.probes


def test_a_jobs_library_is_read_without_root():
    need_root()
    code = "import os, runpy; runpy.run_module('edge_agent.ebpf.planner', None, '__main__')\n"
    code += "print(os.getuid())"
    with CUDART.open("rb") as library:
        output = subprocess.check_output([sys.executable, "-c", code, "cuda"], stdin=library, text=True)
    plan, user = output.splitlines()
    assert len(json.loads(plan)["probes"]) == 2
    assert user == "65534"


def test_libraries_are_recognised_by_name_once_each():
    paths = [
        "/opt/my env/libtorch_cpu.so (deleted)",
        "/x/libnccl.so.2.27.3",
        "/x/libcudart-9335f6a2.so.12",
        "/x/libnccl-net.so",
        "/x/libtorch_cuda_linalg.so",
    ]
    lines = [f"00{n}0000-00{n}1000 r-xp 00001000 fe:00 {n}   {path}" for n, path in enumerate(paths, 1)]
    lines += [lines[1], "0090000-0091000 r--p 00000000 fe:00 9   /data/libnccl.so"]
    found = mapped_libraries("\n".join(lines).encode())
    assert [(each.kind, each.path, each.addresses) for each in found] == [
        ("torch", "/opt/my env/libtorch_cpu.so", "10000-11000"),
        ("nccl", paths[1], "20000-21000"),
        ("cuda", paths[2], "30000-31000"),
    ]


def test_another_file_at_the_librarys_path_is_not_taken_for_it(tmp_path):
    library = shutil.copy(CUDART, tmp_path)
    inode = (tmp_path / CUDART.name).stat().st_ino
    [right, replaced] = (
        mapped_libraries(f"1000-2000 r-xp 0 fe:00 {number} {library}".encode())[0]
        for number in (inode, inode + 1)
    )
    with io.FileIO(open_library("/proc/self", right)) as file:
        assert file.read(4) == b"\x7fELF"
    with pytest.raises(OSError, match="another file"):
        open_library("/proc/self", replaced)


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("platform", "package", "library", "kind", "missing"),
    [
        ("aarch64", "torch==2.8.0", "torch/lib/libtorch_cpu.so", "torch", 0),
        ("aarch64", "nvidia-nccl-cu13==2.29.7", "nvidia/nccl/lib/libnccl.so.2", "nccl", 0),
        # This release has NCCL linked in.
        ("x86_64", "torch==1.13.1", "torch/lib/libtorch_cuda_cpp.so", "torch_cuda", 1),
        ("x86_64", "nvidia-nccl-cu12==2.21.5", "nvidia/nccl/lib/libnccl.so.2", "nccl", 1),
        ("x86_64", "nvidia-nccl-cu12==2.27.3", "nvidia/nccl/lib/libnccl.so.2", "nccl", 0),
    ],
)
def test_other_builds_are_understood(tmp_path, platform, package, library, kind, missing):
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path]
    subprocess.run([*install, "--python-platform", f"{platform}-manylinux_2_28", package], check=True)
    with (tmp_path / library).open("rb") as file:
        plan = plan_for(file, kind)
    assert len(plan.notes) == missing
    assert len(plan.probes) >= 7
    if kind == "nccl":
        known = truth(tmp_path / library)
        assert plan.offsets[Field.NCCL_RANK] == known["ncclComm.rank"] == known["ncclComm.commHash"] + 8
        assert plan.offsets.get(Field.NCCL_COUNTERS) == known.get("ncclComm.seqNumber")
