"""torch's structures by the compiler, from a wheel's own headers, which the probes never read."""

import re
import subprocess
from pathlib import Path

from edge_agent.ebpf.plan import Field
from tests.edge_agent.ebpf.nccl_truth import PACKAGES
from tests.timed_gpu import build

_GROUP = "c10d::ProcessGroupNCCL"
_WORK, _OPTIONS, _STATUS = f"{_GROUP}::WorkNCCL", f"{_GROUP}::Options", "c10d::ProcessGroupStatus"
# Each field is the first of its expressions. The others are what the probes take to lie next to it.
BASE_CLASSES = {
    Field.GROUP_RANK: ["offsetof(c10d::Backend, rank_)", "offsetof(c10d::Backend, size_) - 4"],
    Field.GROUP_NAME: ["offsetof(c10d::Backend, pg_uid_)"],
    Field.WORK_OP: ["offsetof(c10d::Work, opType_)"],
    Field.TENSOR_NUMEL: ["offsetof(c10::TensorImpl, numel_)", "offsetof(c10::TensorImpl, data_type_) - 8"],
}
PROCESS_GROUP_NCCL = {
    Field.TORCH_COUNTERS: [f"offsetof({_GROUP}, seqCollective_)", f"offsetof({_GROUP}, seqP2P_) - 8"],
    Field.TORCH_STATUS: [
        f"offsetof({_GROUP}, pgStatus_) + offsetof({_STATUS}, lastEnqueuedSeq)",
        f"offsetof({_GROUP}, pgStatus_) + offsetof({_STATUS}, lastStartedSeq) - 8",
    ],
    Field.TORCH_WORKS: [f"offsetof({_GROUP}, workMetaList_)"],
    Field.TORCH_WORKS_LOCK: [f"offsetof({_GROUP}, workMetaListMutex_)"],
    Field.TORCH_OPTIONS: [f"offsetof({_GROUP}, options_)"],
    Field.TORCH_OPTIONS_RANKS: [f"offsetof({_OPTIONS}, global_ranks_in_group)"],
    Field.TORCH_OPTIONS_COLOR: [f"offsetof({_OPTIONS}, split_color)"],
    Field.TORCH_WORK_SEQ: [f"offsetof({_WORK}, seq_)"],
    Field.TORCH_WORK_IS_P2P: [f"offsetof({_WORK}, isP2P_)"],
    Field.TORCH_WORK_TIMED: [f"offsetof({_WORK}, timingEnabled_)"],
    Field.TORCH_WORK_NUMEL: [f"offsetof({_WORK}, numelIn_)", f"offsetof({_WORK}, numelOut_) - 8"],
    Field.TORCH_WORK_OUTPUTS: [f"offsetof({_WORK}, outputs_)"],
}
_GROUP2, _WORK2 = "c10d::nccl2::ProcessGroupNCCL", "c10d::nccl2::WorkNCCL"
_QUEUES2 = "c10d::nccl2::WorkNCCLQueue"
NCCL2 = {
    Field.NCCL2_COUNTER: [f"offsetof({_GROUP2}, sequence_number_)"],
    Field.NCCL2_QUEUES: [f"offsetof({_GROUP2}, workq_) + offsetof({_QUEUES2}, stream_work_queues_)"],
    Field.NCCL2_QUEUES_LOCK: [f"offsetof({_QUEUES2}, work_queues_mutex_)"],
    Field.NCCL2_WORK_STATE: [f"offsetof({_WORK2}, state_) + offsetof({_WORK2}::State, comm)"],
    Field.NCCL2_STATE_SEQ: [f"offsetof({_WORK2}::State, seq)"],
    Field.NCCL2_STATE_STATUS: [f"offsetof({_WORK2}::State, workStatus)"],
}


def offsets(packages, header, fields):
    """Return the offset of each field in the torch and NCCL that are installed in that folder."""
    lines = [f'asm("# field {field} %c0" :: "i"({each}));' for field, all_ in fields.items() for each in all_]
    source = f"#include <torch/csrc/distributed/c10d/{header}>\nvoid fields() {{ {' '.join(lines)} }}"
    folders = [packages / "torch/include", packages / "torch/include/torch/csrc/api/include"]
    folders += [packages / "nvidia/nccl/include", PACKAGES / "nvidia/cu13/include"]
    folders += [PACKAGES / "triton/backends/nvidia/include"]
    command = ["c++", "-std=c++20", "-w", "-fno-access-control", "-DUSE_C10D_NCCL", "-DUSE_DISTRIBUTED"]
    command += ["-include", Path(build.__file__).parent / "native/short_floats.h"]
    command += [*(f"-I{folder}" for folder in folders), "-S", "-o-", "-xc++", "-"]
    assembly = subprocess.run(command, input=source, stdout=subprocess.PIPE, text=True, check=True).stdout
    found = {
        (Field(int(field)), int(offset)) for field, offset in re.findall(r"# field (\d+) (\d+)", assembly)
    }
    assert len(found) == len(fields), f"neighbours have moved: {sorted(found)}"
    return dict(found)
