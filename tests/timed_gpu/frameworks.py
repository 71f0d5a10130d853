"""Megatron-Core and DeepSpeed, for jobs on the timed GPU.

They are kept out of the tests' own environment, where Transformers and Lightning would import them.
"""

import fcntl
import hashlib
import subprocess
import sys
from pathlib import Path

# With what they import that the tests' environment lacks.
_PACKAGES = (
    *("megatron-core==0.16.1", "deepspeed==0.20.4"),
    *("einops==0.8.2", "hjson==3.1.0", "msgpack==1.2.4", "ninja==1.13.2", "py-cpuinfo==9.0.0"),
)
_CACHE = Path.home() / ".cache" / "rankwatch" / "frameworks"

# By name, the script and its arguments.
FRAMEWORK_LAYOUTS = {
    "megatron_tensor": ("megatron_core", "--tensor-size", 2),
    "megatron_data": ("megatron_core", "--tensor-size", 1),
    "zero2": ("deepspeed_zero", "--stage", 2),
    "zero3": ("deepspeed_zero", "--stage", 3),
}


def installed():
    """Return a folder for PYTHONPATH. The first call fills it from the package index."""
    folder = _CACHE / hashlib.sha256(repr((sys.version, _PACKAGES)).encode()).hexdigest()[:16]
    _CACHE.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps"]
            subprocess.run([*install, "--target", folder, *_PACKAGES], check=True)
            (folder / "complete").touch()
    return folder
