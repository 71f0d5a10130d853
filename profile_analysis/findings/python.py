"""Findings from Python stack samples: time under the GIL, in serialisation, in I/O, or waiting for data."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from profile_analysis.findings.finding import Finding
from profile_analysis.model.frames import Stack, code_location, user_line
from profile_analysis.model.samples import SampledStack, Samples, is_helper_thread
from profile_analysis.model.thread_time import ThreadTime, heaviest
from profile_analysis.model.waits import Wait, wait_of, worker_idles
from rankwatch._internal.formatting import duration_us

# Eager PyTorch holds the GIL for up to half of the time while it dispatches, and drops it inside operators.
_MIN_GIL_RATIO = 0.7
# Samples are coarse, and not all of them are on the critical path.
_MIN_SAMPLED_RATIO = 0.25
# This is 50 samples at py-spy's default rate. With fewer, a share can be wrong by over 7 points.
_MIN_SAMPLED_S = 0.5


class _Category(NamedTuple):
    name: str
    files: str
    advice: str


_BLOCKING_IO = "blocking I/O"
_CATEGORIES = (
    _Category(
        "serialisation",
        r"_?pickle\.py|json/|yaml/|copy\.py|serialization\.py|reduction\.py|protobuf/|cloudpickle/",
        "Serialise less: pass tensors through shared memory, use msgspec, orjson or safetensors, and save "
        "checkpoints in the background.",
    ),
    _Category(
        "decoding and preprocessing",
        r"PIL/|cv2/|torchvision/transforms/|tokenization_|image_processing|image_transforms|librosa/|decord/",
        "Decode and preprocess in data loader workers, ahead of time, or in batches on the GPU.",
    ),
    _Category(
        _BLOCKING_IO,
        r"socket\.py|ssl\.py|http/client|urllib3?/|requests/|botocore/|fsspec/|shutil\.py|tarfile\.py|zipfile|gzip\.py",
        "Overlap I/O with compute: prefetch on threads or with asyncio, and read in larger pieces.",
    ),
)
_FILE_PATTERNS = {kind: re.compile(f"(^|/)({kind.files})") for kind in _CATEGORIES}
MORE_WORKERS = (
    "The workers cannot keep up: raise num_workers and prefetch_factor if cores are free, and check the "
    "storage."
)
_GENERAL_ADVICE = (
    "Replace Python loops over elements with tensor or NumPy operations.",
    "Move the work to other processes, ahead of the step that needs it: threads share one GIL.",
)


def _category(stack: Stack) -> _Category | None:
    return next(
        (kind for frame in stack for kind in _CATEGORIES if _FILE_PATTERNS[kind].search(frame.file)), None
    )


def specific_advice(stack: Stack) -> list[str]:
    """Return the advice for the library that this stack is in, if it is a known one."""
    return [kind.advice] if (kind := _category(stack)) else []


def advice_for(stack: Stack) -> list[str]:
    """Return advice for time spent computing on the host in this stack."""
    return [*specific_advice(stack), *_GENERAL_ADVICE]


def is_blocking_io(stack: Stack) -> bool:
    return (kind := _category(stack)) is not None and kind.name == _BLOCKING_IO


def _heaviest(seconds: dict[SampledStack, float]) -> Stack:
    by_stack: defaultdict[Stack, float] = defaultdict(float)
    for sampled, weight in seconds.items():
        by_stack[sampled.stack] += weight
    return heaviest(by_stack)[0]


def workers_sentence(seconds: dict[Stack, float]) -> tuple[str, Stack]:
    """Return a sentence on where data-loader workers spend their time, and that stack. It may be empty."""
    busy = {stack: each for stack, each in seconds.items() if not worker_idles(stack)}
    total = sum(seconds.values())
    if sum(busy.values()) <= total / 2:
        return " Its workers are mostly idle." * bool(total), ()
    stack, spent = heaviest(busy)
    return f" Its workers spend {spent / total:.0%} of their time in {user_line(stack)}.", stack


def loader_wait(samples: Samples) -> list[Finding]:
    main = ThreadTime.of_main([samples])
    waited_s = sum(seconds for stack, seconds in main.seconds.items() if wait_of(stack) == Wait.LOADER)
    if main.total_s < _MIN_SAMPLED_S or (ratio := waited_s / main.total_s) < _MIN_SAMPLED_RATIO:
        return []
    sentence, stack = workers_sentence(ThreadTime.of_workers([samples]).seconds)
    summary = f"The training loop waits for the data loader for {ratio:.0%} of the time.{sentence}"
    waited_us = waited_s * 1e6
    evidence = {"waited_us": waited_us, "stack": stack}
    advice = [f"Make {user_line(stack)} faster, or do its work ahead of time."] * bool(stack) + [MORE_WORKERS]
    return [Finding("input_starvation", summary, evidence, advice, ratio, waited_us, None, [samples.path])]


def sampled_findings(samples: Samples) -> list[Finding]:
    if samples.instant or samples.total_s < _MIN_SAMPLED_S:
        return []
    findings, explained = [], None
    if samples.gil_seconds and (ratio := samples.gil_ratio) and ratio >= _MIN_GIL_RATIO:
        stack = _heaviest(samples.gil_seconds)
        held_us, explained = ratio * samples.elapsed_s * 1e6, _category(stack)
        summary = f"Python holds the GIL for {ratio:.0%} of the time, most of all in {code_location(stack)}."
        evidence = {"gil_held_ratio": ratio, "stack": stack}
        findings.append(Finding("gil_bound", summary, evidence, advice_for(stack), ratio, held_us))
    by_category: defaultdict[_Category, dict[SampledStack, float]] = defaultdict(dict)
    # Helper threads wait on sockets most of the time, which delays nothing.
    helpers = {sampled[:2] for sampled in samples.seconds if is_helper_thread(sampled.frames)}
    for sampled, seconds in samples.seconds.items():
        if not (kind := _category(sampled.stack)) or kind == explained:
            continue
        if kind.name != _BLOCKING_IO:
            by_category[kind][sampled] = samples.working_seconds[sampled]
        elif sampled[:2] not in helpers:
            by_category[kind][sampled] = seconds
    for kind, stacks in by_category.items():
        spent_us, ratio = sum(stacks.values()) * 1e6, min(sum(stacks.values()) / samples.elapsed_s, 1.0)
        if ratio >= _MIN_SAMPLED_RATIO:
            stack = _heaviest(stacks)
            summary = (
                f"{ratio:.0%} of the time ({duration_us(spent_us)}) goes to {kind.name}, called from "
                f"{user_line(stack)}."
            )
            evidence = {"name": kind.name, "sampled_us": spent_us, "stack": stack}
            findings.append(Finding("cpu_bound", summary, evidence, [kind.advice], ratio, spent_us))
    return [replace(finding, files=[samples.path]) for finding in findings]
