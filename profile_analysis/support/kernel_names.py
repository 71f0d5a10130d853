"""Short names for kernels."""

import re

_NAME_WIDTH = 70
_FUNCTOR = re.compile(
    r"\b(?!gpu_kernel|[AB]?(?:Un|Bin)aryFunctor)(\w*Functor\w*|\w+_kernel_(?:cuda|impl)|cutlass_\w+|\w+Ops)\b"
)


def short_name(name: str) -> str:
    """Return a kernel's name without C++ templates and arguments, except the functor that identifies it."""
    if name.startswith(("void ", "nccl")) or ("::" in name and name.endswith(")")):
        bare = name[:2000].removeprefix("void ").replace("(anonymous namespace)::", "")
        head = re.split(r"[<(]", bare, maxsplit=1)[0]
        detail = _FUNCTOR.search(bare, len(head))
        name = (head.rpartition("::")[2] + (f"<{detail[1]}>" if detail else "")) or name
    return name if len(name) <= _NAME_WIDTH else name[: _NAME_WIDTH - 1] + "…"
