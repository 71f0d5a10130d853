import io
import json
import re
import shutil
import struct
import subprocess
import sys

import pytest

from edge_agent.collector import Roots
from edge_agent.ebpf import toolchain
from edge_agent.ebpf.disassembly.dataflow import Value, trace
from edge_agent.ebpf.disassembly.elf import Library
from edge_agent.ebpf.disassembly.planner import plan_for
from edge_agent.ebpf.libraries import mapped_libraries, open_library
from edge_agent.ebpf.plan import Field, Site
from edge_agent.ebpf.toolchain import plan_library
from tests.edge_agent.collectors.ticks import need_root
from tests.edge_agent.ebpf.nccl_truth import CUDART, NCCL, PACKAGES, truth
from tests.edge_agent.ebpf.watching import need_uprobes
from tests.frameworks.packages import installed

TORCH = PACKAGES / "torch/lib/libtorch_cpu.so"
TORCH_CUDA = TORCH.with_name("libtorch_cuda.so")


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
        # push rbx; sub rsp, 16; mov [rsp + 8], rdi; call; mov rax, [rsp + 8]; mov rax, [rax + 8]; ret
        ("EM_X86_64", bytes.fromhex("53 4883ec10 48897c2408 e800100000 488b442408 488b4008 c3"), {member(8)}),
        # mov [rsp - 8], rdi; movaps [rsp - 16], xmm0; mov rax, [rsp - 8]; ret
        ("EM_X86_64", bytes.fromhex("48897c24f8 0f294424f0 488b4424f8 c3"), {Value("unknown")}),
        # push rbx; mov rax, [rsp + 24]; ret. That is the eighth argument.
        ("EM_X86_64", bytes.fromhex("53 488b442418 c3"), {Value(7)}),
        # add rdi, 8; jmp back
        ("EM_X86_64", bytes.fromhex("4883c708 ebfa"), set()),
        # ldrb w0, [x0, #0x84]; ret
        ("EM_AARCH64", arm(0x39421000, 0xD65F03C0), {member(0x84)}),
        # add x19, x0, #0x120, lsl #12; bl; ldr w0, [x19, #0x6dc]; ret
        ("EM_AARCH64", arm(0x91448013, 0x94000100, 0xB946DE60, 0xD65F03C0), {member(0x1206DC)}),
        # bl; ldr x0, [x0, #8]; ret
        ("EM_AARCH64", arm(0x94000100, 0xF9400400, 0xD65F03C0), {Value(Value("unknown", 8))}),
        # and w0, w7, #0xff; ret
        ("EM_AARCH64", arm(0x12001CE0, 0xD65F03C0), {Value(7)}),
        # and w0, w7, #0xf0; ret
        ("EM_AARCH64", arm(0x121C0CE0, 0xD65F03C0), {Value("unknown")}),
    ],
)
def test_arguments_are_followed_and_what_is_not_understood_is_unknown(machine, code, returned):
    assert trace(machine, code).returned == returned


def plan_with(monkeypatch, library, kind, symbol, code):
    """Plan a real library in which one function has other code, or with `None` is missing."""
    function = Library.function

    def changed(self, pattern):
        found = function(self, pattern)
        return (code and found._replace(code=code)) if found and re.search(symbol, pattern) else found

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
    assert {
        each for each in Field if not each.name.startswith(("NCCL", "TORCH", "XLA"))
    } - plan.offsets.keys() == {field}


@pytest.mark.parametrize(
    ("symbol", "note", "lost"),
    [
        ("waitForPendingWorks", "ends of NCCL operations are off", Field.TORCH_STATUS),
        ("startedGPUExecution", "starts of NCCL operations are off", Field.TORCH_WORK_TIMED),
        ("8WorkNCCL6result", "sizes of NCCL collectives are off", Field.TORCH_WORK_NUMEL),
        ("groupRanks", "names of split groups are off", Field.TORCH_OPTIONS),
        ("getSequencenumber", "ProcessGroupNCCL is not read", Field.TORCH_COUNTERS),
    ],
)
def test_what_is_unknown_of_process_group_nccl_is_turned_off_with_a_note(monkeypatch, symbol, note, lost):
    plan = plan_with(monkeypatch, TORCH_CUDA, "torch_cuda", symbol, b"\xc3")
    assert plan.notes[0].startswith(note)
    assert lost not in plan.offsets
    assert (Site.TORCH_ENQUEUE in {uprobe.site for uprobe in plan.uprobes}) == (lost != Field.TORCH_COUNTERS)


def test_programs_compiled_ahead_are_used_unless_they_are_of_other_source(monkeypatch, tmp_path):
    compiled = need_uprobes().instructions
    saved = tmp_path / "compiled.json"
    saved.write_bytes(subprocess.check_output([sys.executable, "-m", "edge_agent.ebpf.compiler"]))
    monkeypatch.setattr(toolchain, "_COMPILED", saved)
    monkeypatch.setattr(sys, "executable", "/bin/false")
    assert toolchain.compile_programs(Roots()).instructions == compiled
    monkeypatch.setattr(toolchain, "source_digest", lambda: "another")
    with pytest.raises(toolchain.UnavailableError, match="compiler ended"):
        toolchain.compile_programs(Roots())


def test_a_planner_that_fails_is_called_the_planner(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    plan = plan_library(subprocess.DEVNULL, "torch")
    assert plan.notes == ["it could not be analysed (the planner ended with status 1)"]


def test_with_an_unknown_group_layout_only_the_marks_are_left(monkeypatch):
    plan = plan_with(monkeypatch, TORCH, "torch", "BackendC1", b"\xc3")
    assert {uprobe.site for uprobe in plan.uprobes} == {Site.BACKWARD, Site.GRADIENTS_QUEUED}
    assert plan.notes == ["gloo operations are off: the layout is unknown"]


def test_a_start_is_never_probed_without_its_end(monkeypatch):
    plan = plan_with(monkeypatch, TORCH, "torch", "finishWorkGloo", None)
    assert Site.GLOO_ENQUEUE not in {uprobe.site for uprobe in plan.uprobes}
    assert Site.GLOO_SEND in {uprobe.site for uprobe in plan.uprobes}


def test_nccl_without_its_counters_keeps_its_operations(monkeypatch):
    plan = plan_with(monkeypatch, NCCL, "nccl", "StartTaskEvents", None)
    assert list(plan.offsets) == [Field.NCCL_RANK, Field.NCCL_DEVICE]
    assert Site.NCCL_ALL_REDUCE in {uprobe.site for uprobe in plan.uprobes}
    assert "NCCL 2.26" in plan.notes[0]


def test_nccl_built_without_nvtx_is_probed(monkeypatch):
    plan = plan_with(monkeypatch, NCCL, "nccl", "ncclCommAbort", b"\xc3")
    assert (plan.notes, plan.offsets[Field.NCCL_COUNTERS]) == ([], truth()["ncclComm.seqNumber"])


def test_nccl_whose_hash_may_have_moved_is_not_probed(monkeypatch):
    plan = plan_with(monkeypatch, NCCL, "nccl", "ncclCommAbort|PluginInit", b"\xc3")
    assert (plan.uprobes, plan.notes) == ([], ["NCCL operations are off: the layout is unknown"])


@pytest.mark.parametrize("length", [0, 3, 100, 5000, 200_000])
def test_a_broken_file_gives_a_note_and_no_probe(tmp_path, length):
    broken = tmp_path / "libcudart.so"
    broken.write_bytes(CUDART.read_bytes()[:length])
    with broken.open("rb") as file:
        plan = plan_library(file.fileno(), "cuda")
    assert plan.notes
    assert not plan.uprobes


def test_a_jobs_library_is_read_without_root():
    need_root()
    code = "import os, runpy; runpy.run_module('edge_agent.ebpf.disassembly.planner', None, '__main__')\n"
    code += "print(os.getuid())"
    with CUDART.open("rb") as library:
        output = subprocess.check_output([sys.executable, "-c", code, "cuda"], stdin=library, text=True)
    plan, user = output.splitlines()
    assert len(json.loads(plan)["uprobes"]) == 2
    assert user == "65534"


def test_libraries_are_recognised_by_name_once_each():
    paths = [
        "/opt/my env/libtorch_cpu.so (deleted)",
        "/x/libnccl.so.2.27.3",
        "/x/libcudart-9335f6a2.so.12",
        "/x/libtorch_hip.so",
        "/x/librccl.so.1",
        "/x/libamdhip64.so.6.4.60400",
        "/x/libnccl-net.so",
        "/x/libtorch_cuda_linalg.so",
    ]
    lines = [f"00{n}0000-00{n}1000 r-xp 00001000 fe:00 {n}   {path}" for n, path in enumerate(paths, 1)]
    lines += [lines[1], "0090000-0091000 r--p 00000000 fe:00 99   /data/libnccl.so"]
    found = mapped_libraries("\n".join(lines).encode())
    assert [(each.kind, each.path, each.addresses) for each in found] == [
        ("torch", "/opt/my env/libtorch_cpu.so", "10000-11000"),
        ("nccl", paths[1], "20000-21000"),
        ("cuda", paths[2], "30000-31000"),
        ("torch_cuda", paths[3], "40000-41000"),
        ("nccl", paths[4], "50000-51000"),
        ("hip", paths[5], "60000-61000"),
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


@pytest.mark.parametrize(
    ("symbol", "code", "note"),
    [
        ("GetNextLaunchId", None, "they need jaxlib 0.8+, not stripped"),
        ("GetRendezvousKey", b"\xc3", "the layout is unknown"),
    ],
)
def test_a_jaxlib_that_is_not_understood_is_not_probed(monkeypatch, symbol, code, note):
    plan = plan_with(monkeypatch, installed("jax") / "jaxlib/libjax_common.so", "jax", symbol, code)
    assert (plan.uprobes, plan.notes) == ([], [f"JAX's collectives on CPUs are off: {note}"])
