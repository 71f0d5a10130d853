"""Findings about costly GPU or CPU work: one hot operator, FP32 precision, or memory-bound kernels."""

import re

import numpy as np

from profile_analysis.findings.finding import Finding, time_finding, time_share
from profile_analysis.model.calls import pick
from profile_analysis.model.trace import Work
from profile_analysis.per_rank.kernels import DENSE, Kernel
from profile_analysis.per_rank.rank import RankProfile
from profile_analysis.per_rank.roofline import TF32_KERNEL, peaks_of
from profile_analysis.support.kernel_names import short_name
from rankwatch._internal.formatting import counted

# A share of the GPU's busy time. In a balanced model, only matrix products come near it.
_HOT_RATIO = 0.3
# Matrix products with good shapes reach half of the data sheet's rate or more.
_POOR_EFFICIENCY = 0.25
_GOOD_EFFICIENCY = 0.6
# The cautious speed-up for an unknown GPU: half precision is at most twice as fast as TF32.
_HALF_SPEEDUP = 2.0
# Every model spends up to a third of its time in normalisations, activations and the optimizer.
_STREAMING_RATIO = 0.4

_FP32_KERNEL = r"sgemm|scudnn|tf32|tensorop_s1688|f32f32_f32|<float\b|^Cijk_\w+?_S_?B_"
_LOW_PRECISION = r"(?i)half|fp16|bf16|f16|bfloat|fp8|fp4|e4m3|int8|h884|h1688|hgemm"
_LAYOUT_KERNEL = r"(?i)n[chw]{3}ton[chw]{3}|transpose|permute|direct_copy_kernel|CatArrayBatchedCopy"
# These operators only wait for the GPU or for other ranks. Other findings report those waits.
_WAITING_OPERATOR = (
    r"^aten::(item|_local_scalar_dense|is_nonzero)$|c10d|^record_param_comms$|wait_tensor|(?i:synchronize)"
    r"|^(nccl|gloo|mpi|ucc|symm_mem):|^_?AsyncCollectiveTensor|^_?(AllReduce|AllGather|ReduceScatter|AlltoAll)"
)
_HOT_ADVICE = {
    r"(?i)softmax|bmm": "If this is attention, use torch.nn.functional.scaled_dot_product_attention, which "
    "never stores the scores.",
    r"(?i)index|gather|scatter|embedding": "Sort or deduplicate the indices, and batch small lookups into "
    "one (EmbeddingBag).",
    r"(?i)copy|contiguous|\bcat\b": "Avoid the copies: keep one dtype and layout throughout, and write into "
    "a preallocated tensor.",
    r"(?i)norm": "Use a fused normalisation, and channels_last for convolutional models.",
    DENSE: "Pad its dimensions to multiples of 8, or better 64, so that the tensor cores' fast kernels "
    "apply.",
}
_FUSE_ADVICE = "Fuse it with its neighbours (torch.compile), call it on less data, or write a kernel for it."


def _work_name(kernel: Kernel) -> str:
    """Return the kernel's operator, or its own name if no operator launched it, as in a CUDA graph."""
    return kernel.operator or short_name(kernel.name)


def hot_operator(profile: RankProfile) -> list[Finding]:
    if profile.activity.on_gpu:
        by_name: dict[str, tuple[float, int, float]] = {}
        for kernel in profile.kernels:
            name = _work_name(kernel)
            avoidable_us = kernel.total_us * (kernel.bound != "network")
            if re.search(DENSE, kernel.name):
                poor = kernel.efficiency_ratio is not None and kernel.efficiency_ratio < _POOR_EFFICIENCY
                avoidable_us *= 1 - (kernel.efficiency_ratio or 0) / _GOOD_EFFICIENCY if poor else 0
            total_us, calls, gain_us = by_name.get(name, (0.0, 0, 0.0))
            by_name[name] = total_us + kernel.total_us, calls + kernel.count, gain_us + avoidable_us
    else:
        # One long call, as at start-up, does not make an operator hot.
        costs = profile.steps.host_costs
        usual = np.median(costs.time_us, axis=0) * len(profile.steps) if len(profile.steps) else []
        usual_us = dict(zip(costs.names, usual, strict=False))
        by_name = {
            op.name: (op.self_us, op.count, min(op.self_us, usual_us.get(op.name, np.inf)))
            for op in profile.operators
            if not re.search(f"{DENSE}|linear|^autograd::", op.name)
        }
    findings = []
    for name, (total_us, calls, gain_us) in by_name.items():
        is_hot = total_us >= _HOT_RATIO * (profile.activity.gpu_busy.total or profile.window.total)
        if not is_hot or re.search(_WAITING_OPERATOR, name):
            continue
        summary = f"{name} alone takes {time_share(profile, total_us)}, in {counted(calls, 'call')}."
        advice = [text for pattern, text in _HOT_ADVICE.items() if re.search(pattern, name)]
        evidence = {"name": name, "total_us": total_us, "calls": calls}
        findings += time_finding(profile, "hot_operator", gain_us, summary, evidence, [*advice, _FUSE_ADVICE])
    return findings


def fp32_compute(profile: RankProfile) -> list[Finding]:
    trace, gpu = profile.trace, profile.trace.gpu
    takes_float = np.array([inputs.types[:1] == ("float",) for inputs in trace.inputs], bool)
    float_input = pick(takes_float[trace.host_inputs], trace.gpu_operator, False)
    fp32 = trace.named(_FP32_KERNEL)[gpu.name] | float_input
    dense = (gpu.work == Work.COMPUTE) & trace.named(DENSE)[gpu.name]
    fp32 &= dense & ~trace.named(_LOW_PRECISION)[gpu.name]
    fp32_us = gpu.cover(fp32).total
    if not fp32_us:
        return []
    plain_us = gpu.cover(fp32 & ~trace.named(TF32_KERNEL)[gpu.name]).total
    speedup = _HALF_SPEEDUP
    if peaks := peaks_of(trace.gpu_name):
        speedup = fp32_us * peaks.half / (plain_us * peaks.fp32 + (fp32_us - plain_us) * peaks.tf32)
    summary = f"Matrix products and convolutions run in FP32 for {time_share(profile, fp32_us)}."
    advice = [
        "Run the forward pass under torch.autocast, in bfloat16, or in float16 with a GradScaler on V100 "
        "and T4; check that the loss still converges."
    ]
    if plain_us > fp32_us / 2 and not re.search("V100|T4", trace.gpu_name):
        advice.append("With no change of types, allow TF32: torch.set_float32_matmul_precision('high').")
    evidence = {"fp32_us": fp32_us, "half_precision_speedup": speedup}
    return time_finding(profile, "fp32_compute", fp32_us * (1 - 1 / speedup), summary, evidence, advice)


def memory_bound(profile: RankProfile) -> list[Finding]:
    hot = {finding.evidence["name"] for finding in hot_operator(profile)}
    kernels = [kernel for kernel in profile.kernels if _work_name(kernel) not in hot]
    layout_us = sum(kernel.total_us for kernel in kernels if re.search(_LAYOUT_KERNEL, kernel.name))
    streaming = [kernel for kernel in kernels if (kernel.bound, kernel.bound_basis) == ("memory", "kind")]
    streaming_us = sum(kernel.total_us for kernel in streaming)
    names = [short_name(kernel.name) for kernel in streaming[:3]]
    evidence = {"layout_us": layout_us, "memory_bound_us": streaming_us, "kernels": names}
    advice = [
        "Keep one layout: channels_last for convolutional models, and no permute followed by contiguous in "
        "the loop.",
        "Fuse chains of elementwise operators with torch.compile, so that each tensor is read once.",
        "Store activations in bfloat16, which halves the traffic.",
    ]
    if streaming_us >= _STREAMING_RATIO * profile.window.total:
        lost_us, what = streaming_us, "Kernels that memory bandwidth limits"
    else:
        lost_us, what = layout_us, "Kernels that only change the layout or type of tensors"
    summary = f"{what} take {time_share(profile, lost_us)}."
    return time_finding(profile, "memory_bound", lost_us, summary, evidence, advice)


RULES = (hot_operator, fp32_compute, memory_bound)
