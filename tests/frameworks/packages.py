"""Frameworks that are installed beside the tests' environment, each in a cached folder of its own.

Transformers and Lightning import some of them when they can, which would change every other test.
"""

import fcntl
import hashlib
import subprocess
import sys
from pathlib import Path

# Each with what it imports that the tests' environment lacks. A package that the environment has must not
# be listed: PYTHONPATH comes first, so it would replace that one.
PACKAGES = {
    "deepspeed": (
        *("megatron-core==0.16.1", "deepspeed==0.20.4"),
        *("einops==0.8.2", "hjson==3.1.0", "msgpack==1.2.4", "ninja==1.13.2", "py-cpuinfo==9.0.0"),
    ),
    "jax": ("jax==0.10.2", "jaxlib==0.10.2", "ml-dtypes==0.7.0", "opt-einsum==3.4.0", "scipy==1.17.1"),
    "ray": (
        *("ray==2.61.0", "msgpack==1.2.4", "pandas==3.1.2", "pyarrow==27.0.0", "tensorboardx==2.6.5"),
        *("jsonschema==4.26.0", "jsonschema-specifications==2025.9.1"),
        *("referencing==0.37.0", "rpds-py==2026.9.1"),
    ),
}
_CACHE = Path.home() / ".cache" / "rankwatch" / "frameworks"


def installed(name):
    """Return the folder for PYTHONPATH of one of PACKAGES. The first call fills it from the package index."""
    packages = PACKAGES[name]
    folder = _CACHE / hashlib.sha256(repr((sys.version, packages)).encode()).hexdigest()[:16]
    _CACHE.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps"]
            subprocess.run([*install, "--target", folder, *packages], check=True)
            (folder / "complete").touch()
    return folder
