"""Works out from a library's code where to put uprobes, and the offsets of the members that they read.

It runs as a separate process, with the library as its standard input, so that a malformed file cannot harm
the agent and the disassembler stays out of the agent's memory.
"""

import dataclasses
import json
import os
import resource
import sys
from contextlib import suppress
from typing import BinaryIO

from elftools.common.exceptions import ELFError

from edge_agent.ebpf.disassembly.dataflow import MACHINES, Facts, Value, members, only, trace
from edge_agent.ebpf.disassembly.elf import Function, Library
from edge_agent.ebpf.disassembly.process_group_layout import (
    NCCL2,
    NCCL2_ENQUEUE,
    PROCESS_GROUP,
    WORK_ENQUEUE,
    derive,
    derive_nccl2,
)
from edge_agent.ebpf.plan import Field, Plan, Site, Uprobe

_GLOO = "_ZN4c10d16ProcessGroupGloo"
_CONST_GLOO = "_ZNK4c10d16ProcessGroupGloo"
_COLLECTIVES = [
    (Site.GLOO_ENQUEUE, _GLOO + r"7enqueueEN3c1013intrusive_ptr\w+"),
    (Site.GLOO_FINISH, _GLOO + "9AsyncWork14finishWorkGlooEv"),
]
_POINT_TO_POINT = [
    (Site.GLOO_SEND, _GLOO + r"4sendERSt6vectorIN2at6Tensor\w+EEii"),
    (Site.GLOO_RECV, _GLOO + r"4recvERSt6vectorIN2at6Tensor\w+EEii"),
    (Site.GLOO_RECV_ANY, _GLOO + r"13recvAnysourceERSt6vectorIN2at6Tensor\w+EEi"),
    (Site.GLOO_WORK, _GLOO + r"8SendWorkC1\w+"),
    (Site.GLOO_WORK, _GLOO + r"8RecvWorkC1\w+"),
    (Site.GLOO_WAIT, _GLOO + r"8SendWork4wait\w+"),
    (Site.GLOO_WAIT, _GLOO + r"8RecvWork4wait\w+"),
    (Site.GLOO_WAITED, "_ZN4c10d4Work14finishAndThrowENSt15__exception_ptr13exception_ptrE"),
]
# In releases whose sends have a future, a wait ends in `Work::finish`. Collectives hit that uprobe too.
_SEND_FUTURE = _GLOO + "8SendWork15getFutureResultEv"
_WAITED_WITH_FUTURE = (Site.GLOO_WAITED, "_ZN4c10d4Work6finishENSt15__exception_ptr13exception_ptrE")
_BACKWARD = (Site.BACKWARD, r"_ZN5torch8autograd6Engine7executeE\w+")
_GRADIENTS_QUEUED = (Site.GRADIENTS_QUEUED, "_ZN4c10d7Reducer17finalize_backwardEv")
_GRAPH_LAUNCH = (Site.GRAPH_LAUNCH, "_ZN2at4cuda9CUDAGraph6replayEv")
_TORCH_CALLS = [
    (Site.TORCH_ENQUEUE, WORK_ENQUEUE),
    (Site.TORCH_SEND, PROCESS_GROUP + r"4sendERSt6vectorIN2at6Tensor\w+EEii"),
    (Site.TORCH_RECV, PROCESS_GROUP + r"4recvERSt6vectorIN2at6Tensor\w+EEii"),
    (Site.TORCH_BARRIER, PROCESS_GROUP + "7barrierERKNS_14BarrierOptionsE"),
]
_RECORD_START = r"8WorkNCCL11recordStartESt17basic_string_view\w+N3c108ArrayRefIN2at6TensorEEE"
_NCCL2_CALLS = [
    (Site.NCCL2_ENQUEUE, NCCL2_ENQUEUE),
    (Site.NCCL2_BEGIN, NCCL2 + _RECORD_START),
    (Site.NCCL2_SEND, NCCL2 + r"16ProcessGroupNCCL4sendERSt6vectorIN2at6Tensor\w+EEii"),
    (Site.NCCL2_RECV, NCCL2 + r"16ProcessGroupNCCL4recvERSt6vectorIN2at6Tensor\w+EEii"),
]
_TORCH_ESSENTIALS = (Field.TORCH_COUNTERS, Field.TORCH_WORK_SEQ, Field.TORCH_WORK_IS_P2P)
# A feature works only if the offsets of all its fields were found.
_TORCH_FEATURES = {
    "ends of NCCL operations": (Field.TORCH_STATUS, Field.TORCH_WORKS),
    "starts of NCCL operations": (Field.TORCH_WORK_TIMED, Field.TORCH_WORKS_LOCK),
    "sizes of NCCL collectives": (Field.TORCH_WORK_NUMEL, Field.TORCH_WORK_OUTPUTS),
    "names of split groups": (Field.TORCH_OPTIONS, Field.TORCH_OPTIONS_RANKS, Field.TORCH_OPTIONS_COLOR),
}
_NCCL = {
    Site.NCCL_GROUP_START: "ncclGroupStart",
    Site.NCCL_GROUP_END: "ncclGroupEnd",
    Site.NCCL_ALL_REDUCE: "ncclAllReduce",
    Site.NCCL_ALL_GATHER: "ncclAllGather",
    Site.NCCL_REDUCE_SCATTER: "ncclReduceScatter",
    Site.NCCL_ALL_TO_ALL: "ncclAlltoAll",
    Site.NCCL_BROADCAST: "ncclBroadcast",
    Site.NCCL_BCAST: "ncclBcast",
    Site.NCCL_REDUCE: "ncclReduce",
    Site.NCCL_GATHER: "ncclGather",
    Site.NCCL_SCATTER: "ncclScatter",
    Site.NCCL_SEND: "ncclSend",
    Site.NCCL_RECV: "ncclRecv",
}
_XLA_THUNK = "_ZN3xla3cpu15CollectiveThunk"
_XLA_FINISH = _XLA_THUNK + r"14ToExecuteEventE\w+"
_XLA_EXECUTE = "7ExecuteERKNS0_5Thunk13ExecuteParamsE"
# The parameter types are spelled out, so that a release with other arguments is not probed.
_XLA_CALLS = [
    (Site.XLA_FINISH, _XLA_FINISH),
    (
        Site.XLA_GROUP,
        "_ZN3xla3cpu19AcquireCommunicatorEPNS0_14CpuCollectivesERKNS0_12CpuCliqueKeyE"
        "N3tsl3gtl7IntTypeINS_11RankId_tag_E[il]EE",
    ),
    (Site.XLA_LAUNCH, _XLA_THUNK + r"23ExecuteWithCommunicatorEPKNS0_5Thunk23CollectiveExecuteParamsE\w+"),
    (Site.XLA_ALL_REDUCE, "_ZN3xla3cpu14AllReduceThunk" + _XLA_EXECUTE),
    (Site.XLA_ALL_GATHER, "_ZN3xla3cpu14AllGatherThunk" + _XLA_EXECUTE),
    (Site.XLA_REDUCE_SCATTER, "_ZN3xla3cpu18ReduceScatterThunk" + _XLA_EXECUTE),
    (Site.XLA_ALL_TO_ALL, "_ZN3xla3cpu13AllToAllThunk" + _XLA_EXECUTE),
    (Site.XLA_PERMUTE, "_ZN3xla3cpu22CollectivePermuteThunk" + _XLA_EXECUTE),
]
_XLA_CLIENT = "_ZN3xla43DistributedRuntimeCoordinationServiceClient"
_XLA_CLIENT_CALLS = [
    (Site.XLA_CONNECT, _XLA_CLIENT + "7ConnectEv"),
    (Site.XLA_SHUTDOWN, _XLA_CLIENT + "8ShutdownEv"),
]
# Its symbol ends in the type of a device's id: int or long.
_XLA_RANK_OF_DEVICE = _XLA_THUNK + r"19RankInGlobalDevicesE\w+GlobalDeviceId_tag_E{}EE"
_XLA_DEVICE_BYTES = {"i": 4, "l": 8}

_ENDBR64 = bytes.fromhex("f30f1efa")
_VECTOR_BYTES, _POINTER_BYTES = 24, 8
# An ncclBcast this short only calls ncclBroadcast, whose uprobe sees it.
_FORWARDER_BYTES = 256
# The largest real library takes some 40 MB.
_MAX_HEAP_BYTES = 1 << 30
_NOBODY = 65534


class _Planner:
    def __init__(self, library: Library) -> None:
        self._library = library
        self.plan = Plan()

    def _facts(self, pattern: str) -> Facts:
        function = self._library.function(pattern)
        return trace(self._library.machine, function.code) if function else Facts()

    def _getter(self, pattern: str) -> int:
        return only(members(self._facts(pattern).returned))

    def _add_uprobe(self, site: Site, function: Function) -> None:
        machine = self._library.machine
        # The kernel emulates a push. Before the first one, an endbr64 changes no register.
        start = len(_ENDBR64) if function.code.startswith(_ENDBR64) else 0
        opcode = function.code[start : start + 2].removeprefix(b"\x41")[:1]
        emulated = machine == "EM_X86_64" and b"\x50" <= opcode <= b"\x57"
        # `workEnqueue` may return before its first push, if the group was shut down. Its uprobe needs only
        # two arguments, so it can go on a later push.
        pushes = trace(machine, function.code).early_pushes if site == Site.TORCH_ENQUEUE else ()
        if pushes:
            start, emulated = min(pushes), True
        self.plan.uprobes.append(Uprobe(site, function.file_offset + (start if emulated else 0), emulated))

    def _add_uprobes(self, symbols: list[tuple[Site, str]], what: str) -> bool:
        """Add uprobes on all of the functions, or on none."""
        found = [(site, each) for site, pattern in symbols if (each := self._library.function(pattern))]
        if len(found) < len(symbols):
            self.plan.notes.append(f"{what} are off: a function that they need is missing")
            return False
        for site, function in found:
            self._add_uprobe(site, function)
        return True

    def _set(self, field: Field, offset: int, what: str) -> None:
        if offset:
            self.plan.offsets[field] = offset
        else:
            self.plan.notes.append(f"{what} are off: the layout is unknown")

    def torch(self) -> None:
        self._add_uprobes([_BACKWARD], "marks of backward passes")
        constructor = self._facts("_ZN4c10d7BackendC1Eii")
        self._add_uprobes([_GRADIENTS_QUEUED], "DDP's step marks")
        stores = {(address.offset, value) for address, value in constructor.stored if address.origin == 0}
        rank = only(offset for offset, value in stores if value == Value(1))
        # After the rank come the size, the debug level, padding and the name.
        name = rank + 16
        known = (rank + 4, Value(2)) in stores and any(offset == name for offset, _ in stores)
        self._set(Field.GROUP_RANK, rank if known else 0, "gloo operations")
        if Field.GROUP_RANK not in self.plan.offsets:
            return
        self.plan.offsets[Field.GROUP_NAME] = name
        self._add_uprobes(_COLLECTIVES, "gloo collectives")
        also = [_WAITED_WITH_FUTURE] if self._library.function(_SEND_FUTURE) else []
        self._add_uprobes(_POINT_TO_POINT + also, "gloo sends and receives")
        self._set(Field.GLOO_COUNTER, self._getter(_GLOO + "7nextTagEv"), "gloo sequence numbers")
        self._set(Field.WORK_OP, self._getter("_ZNK?4c10d4Work14retrieveOpTypeEv"), "kinds of collective")
        source = self._getter(_CONST_GLOO + "8RecvWork10sourceRankEv")
        self._set(Field.WORK_SOURCE, source, "peers of receives from any source")
        self._sizes()

    def _sizes(self) -> None:
        numel = self._getter("_ZNK5torch4lazy13LTCTensorImpl12numel_customEv")
        self._set(Field.TENSOR_NUMEL, numel, "payload sizes")
        # `result` reads both ends of a work's vector of outputs. The work's future follows that vector.
        ends, futures = (
            {address for address in self._facts(_GLOO + name).loaded if isinstance(address.origin, int)}
            for name in ("9AsyncWork6resultEv", "9AsyncWork9getFutureEv")
        )
        outputs = only(
            offset
            for origin, offset in ends
            if Value(origin, offset + _POINTER_BYTES) in ends
            and Value(origin, offset + _VECTOR_BYTES) in futures
        )
        self._set(Field.WORK_OUTPUTS, outputs, "sizes of collectives")

    def torch_cuda(self) -> None:
        self._add_uprobes([_GRAPH_LAUNCH], "marks of graph launches")
        # Some releases have both ProcessGroupNCCL and c10d::nccl2, so always try both.
        if not any([self._process_group(), self._nccl2()]):
            self.plan.notes.append(
                "ProcessGroupNCCL is not read: it is missing or its layout is unknown, so numbers come "
                "from NCCL itself and ends of operations are not seen"
            )
        if self._library.function(_NCCL[Site.NCCL_ALL_REDUCE]):
            self.nccl()

    def _process_group(self) -> bool:
        offsets = derive(self._facts)
        known = all(offsets[field] for field in _TORCH_ESSENTIALS)
        if not (known and self._add_uprobes(_TORCH_CALLS, "operations of ProcessGroupNCCL")):
            return False
        self.plan.offsets |= {field: offsets[field] for field in _TORCH_ESSENTIALS}
        for what, fields in _TORCH_FEATURES.items():
            if all(offsets[field] for field in fields):
                self.plan.offsets |= {field: offsets[field] for field in fields}
            else:
                self.plan.notes.append(f"{what} are off: the layout is unknown")
        return True

    def _nccl2(self) -> bool:
        offsets = derive_nccl2(self._facts)
        if not (all(offsets.values()) and self._add_uprobes(_NCCL2_CALLS, "operations of ProcessGroupNCCL2")):
            return False
        self.plan.offsets |= offsets
        return True

    def _nccl_counters(self) -> set[int]:
        """Return the offsets that NCCL increments for each collective: atomically, or in 2.26 plainly."""
        facts = self._facts(r"_Z27ncclProfilerStartTaskEvents\w+")
        raised = facts.atomic
        # Releases before 2.26, which lack this function, count only while a profiler plugin is loaded.
        if not raised and self._library.function(r"_Z30ncclProfilerStartKernelChEvent\w+"):
            raised = {address for address, value in facts.stored if value == Value(address, 1)}
        return {address.offset for address in raised}

    def _nccl_member(self, getter: str) -> int:
        return only(members(value for address, value in self._facts(getter).stored if address == Value(1)))

    def nccl(self) -> None:
        rank = self._nccl_member("ncclCommUserRank")
        known = rank % 8 == 0 and self._nccl_member("ncclCommCount") == rank + 4
        updates = self._nccl_counters()
        counters = only(updates)
        if updates:
            # These releases read the hash for NVTX and for a plugin. Use that to confirm its offset.
            readers = ("ncclCommAbort", r"_Z22ncclProfilerPluginInit\w+")
            known &= any(Value(0, rank - 8) in self._facts(reader).loaded for reader in readers)
        self._set(Field.NCCL_RANK, rank if known else 0, "NCCL operations")
        if Field.NCCL_RANK not in self.plan.offsets:
            return
        if counters > rank:
            self.plan.offsets[Field.NCCL_COUNTERS] = counters
        else:
            self.plan.notes.append("NCCL sequence numbers are off: they need NCCL 2.26+, not stripped")
        if self._library.function("ncclCommCuDevice"):
            device = self._nccl_member("ncclCommCuDevice")
            self._set(Field.NCCL_DEVICE, device, "distinctions between the GPUs of one process")
        for site, symbol in _NCCL.items():
            # Older releases lack some of the collectives.
            function = self._library.function(symbol)
            if function and not (site == Site.NCCL_BCAST and len(function.code) < _FORWARDER_BYTES):
                self._add_uprobe(site, function)
            # Newer releases have a variant of each, with one more argument at the end.
            if function := self._library.function(symbol + "Config"):
                self._add_uprobe(site, function)

    def _launch_id_comes_first(self) -> bool:
        """Confirm that a collective's parameters start with the launch's id, as the key made of them does."""
        facts = self._facts(_XLA_THUNK + r"16GetRendezvousKeyE\w+")
        # On x86-64 the first argument is the address of the result.
        parameters = Value(2 if self._library.machine == "EM_X86_64" else 1)
        # The id is either copied to the key, which follows a status, or passed to the key's constructor.
        copies = {value for place, value in facts.stored if place.offset == _POINTER_BYTES}
        return Value(parameters) in copies or (1, parameters) in facts.passed

    def jax(self) -> None:
        what = "JAX's collectives on CPUs"
        needed = ("_ZN3jax18PyLoadedExecutable15GetNextLaunchIdEv", _XLA_FINISH)
        if not all(map(self._library.function, needed)):
            self.plan.notes.append(f"{what} are off: they need jaxlib 0.8+, not stripped")
            return
        widths = _XLA_DEVICE_BYTES.items()
        width = only(
            size for code, size in widths if self._library.function(_XLA_RANK_OF_DEVICE.format(code))
        )
        known = width and self._launch_id_comes_first()
        self._set(Field.XLA_DEVICES, self._getter("_ZNK3xla9CliqueKey7devicesEv") if known else 0, what)
        if Field.XLA_DEVICES in self.plan.offsets:
            self.plan.offsets[Field.XLA_DEVICE_BYTES] = width
            # Without the client's calls, a rank that leaves early is still reported, as a hang.
            has_client = all(self._library.function(pattern) for _, pattern in _XLA_CLIENT_CALLS)
            self._add_uprobes(_XLA_CALLS + _XLA_CLIENT_CALLS * has_client, what)

    def runtime(self, prefix: str) -> None:
        calls = [(Site.CUDA_MALLOC, f"{prefix}Malloc"), (Site.CUDA_FREE, f"{prefix}Free")]
        self._add_uprobes(calls, f"{prefix.upper()} allocation rates")


def plan_for(file: BinaryIO, kind: str) -> Plan:
    """Return the plan for a library of one of the kinds in `libraries.py`."""
    try:
        library = Library(file)
    except (ELFError, ValueError, IndexError) as error:
        return Plan(notes=[f"it cannot be read as ELF ({error})"])
    if library.machine not in MACHINES:
        return Plan(notes=["it is built for neither x86-64 nor aarch64"])
    planner = _Planner(library)
    if kind == "torch":
        planner.torch()
    elif kind == "torch_cuda":
        planner.torch_cuda()
    elif kind == "nccl":
        planner.nccl()
    elif kind == "jax":
        planner.jax()
    else:
        planner.runtime(kind)
    return planner.plan


def _confine() -> None:
    """Give up root and limit the heap, because the job controls the file. Import nothing after this."""
    with suppress(ValueError):  # The limit is lower already.
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_HEAP_BYTES, _MAX_HEAP_BYTES))
    with suppress(OSError):  # Not root, or in a user namespace that has no other user.
        os.setgroups([])
        os.setgid(_NOBODY)
        os.setuid(_NOBODY)


if __name__ == "__main__":
    _confine()
    print(json.dumps(dataclasses.asdict(plan_for(sys.stdin.buffer, sys.argv[1]))))
