"""Stack frames, and the formats in which profilers write them."""

import re
import sys
from functools import lru_cache
from typing import NamedTuple


class StackFrame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        if self.file in ("", "??"):
            return self.function
        return f"{self.function} ({self.file}:{self.line})" if self.line else f"{self.function} ({self.file})"


# Innermost first.
Stack = tuple[StackFrame, ...]

_TORCH_FRAME = re.compile(r"(.+?)\((\d{1,9})\): (.*)")
_PY_SPY_FRAME = re.compile(r"(.+) \(((?:[^()]|\([^()]*\))+?)(?::(\d{1,9}))?\)")
_INSTALLED = re.compile(r"^.*/(site-packages|dist-packages|lib/python[\d.]+)/")
# PyTorch and py-spy shorten a library's path to start at its package, so libraries are recognised by name.
_LIBRARIES = sys.stdlib_module_names - {"code", "profile", "test", "trace"} | {
    *("torch", "torchvision", "torchaudio", "torchrec", "triton", "numpy", "pandas", "PIL", "tqdm"),
    *("transformers", "accelerate", "datasets", "deepspeed", "lightning", "pytorch_lightning", "vllm", "ray"),
}
# The command line by which multiprocessing spawns a process.
_SPAWN = StackFrame("<string>", 1, "<module>")
# Files that `torch.compile` and `torch.fx` generate. Their names differ from rank to rank.
_GENERATED = re.compile(r"torchinductor_|/inductor_cache/|^<eval_with_key>|(^|/)c[a-z2-7]{51}\.py$")
_NATIVE = re.compile(r"\.(so[\d.]*|dylib|dll|pyd|c|cc|cpp|cu|h|hpp|rs|pyx|S)$|^\?\?$|^python[\d.]*$")


@lru_cache(maxsize=1 << 16)
def parse_frame(text: str) -> StackFrame:
    """Read PyTorch's `file(line): function` or py-spy's `function (file:line)`. Other text has no file."""
    if found := _TORCH_FRAME.fullmatch(text):
        return StackFrame(found[1], int(found[2]), found[3])
    if (found := _PY_SPY_FRAME.fullmatch(text)) and not found[2].isdigit():
        return StackFrame(found[2], int(found[3] or 0), found[1])
    return StackFrame("", 0, text)


def is_native(frame: StackFrame) -> bool:
    return bool(_NATIVE.search(frame.file))


def is_user_code(frame: StackFrame) -> bool:
    """Return whether the frame is in the user's Python code, and not in a library."""
    path = frame.file.replace("\\", "/")
    installed = _INSTALLED.match(path) or path.partition("/")[0].removesuffix(".py") in _LIBRARIES
    is_ours = "edge_agent/probe/" in path or path.startswith(("<frozen ", "<_rankwatch_probe"))
    generated = frame == _SPAWN or _GENERATED.search(path)
    return bool(path) and not (installed or is_ours or generated or is_native(frame))


def brief(frame: StackFrame) -> str:
    """Format a frame without the folder that its library is installed in."""
    return str(frame._replace(file=_INSTALLED.sub("", frame.file.replace("\\", "/"))))


@lru_cache(maxsize=1 << 16)
def portable(frame: StackFrame) -> StackFrame:
    """Return the frame without the parts that differ between nodes, such as its folder."""
    if _GENERATED.search(frame.file):
        return StackFrame("", 0, "compiled code")
    return frame._replace(file=frame.file.replace("\\", "/").rpartition("/")[2])


def user_line(stack: Stack) -> str:
    """Format the innermost frame of the user's code, or the innermost frame if the user has none."""
    callers = [frame for frame in stack if frame.file or not frame.function.startswith(("cuda", "hip"))]
    return (
        brief(next(filter(is_user_code, callers), callers[0])) if callers else "code with no recorded stack"
    )


def code_location(stack: Stack) -> str:
    """Format the innermost frame, followed by the user's line that called it if the two differ."""
    inner, own = brief(stack[0]), user_line(stack)
    return inner if inner == own else f"{inner}, under {own}"
