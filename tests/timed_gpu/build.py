"""Compile the stand-in libraries, once for each version of their source and of torch."""

import fcntl
import hashlib
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.metadata import distribution, distributions
from pathlib import Path

_SOURCE = Path(__file__).parent / "native"
_CACHE = Path.home() / ".cache" / "rankwatch" / "timed-gpu"
_COMPILE = ["c++", "-std=c++20", "-O2", "-fPIC", "-Wall", "-Wextra", "-Werror"]
_COMPILE += ["-include", _SOURCE / "short_floats.h"]

# The folders are those of NVIDIA's wheels. torch looks for them on sys.path, and would load the real
# libraries beside these if it found those first.
DRIVER = "libcuda.so.1"
RUNTIME = "nvidia/cu13/lib/libcudart.so.13"
BLAS = "libtimedblas.so"
CUPTI = "libtimedcupti.so"
NCCL = "nvidia/nccl/lib/libnccl.so.2"
_UNITS = {
    DRIVER: ["node", "device", "capture", "memory", "telemetry", "driver"],
    RUNTIME: ["runtime_device", "runtime_graphs", "runtime_kernels", "runtime_memory", "runtime_streams"],
    BLAS: ["blas"],
    CUPTI: ["cupti"],
    NCCL: ["communicator", "messages", "nccl_calls", "nccl_setup"],
}
# These replace a library whole, so they must define all that torch imports from it.
_PREFIXES = {RUNTIME: r"(?:__)?cuda[A-Z]", NCCL: r"nccl[A-Z]"}


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"Cannot build the timed GPU: {command[0]} said\n{done.stderr}")
    return done.stdout


def _write_missing(path, prefix, packages):
    """Write a weak definition of each function that torch imports, which ends the process with its name."""
    imported = _run("nm", "-D", "--undefined-only", *(packages / "torch" / "lib").glob("*.so"))
    names = sorted(set(re.findall(rf" U ({prefix}\w+)", imported)))
    path.write_text(
        "#include <stdio.h>\n#include <stdlib.h>\n"
        + "".join(
            f"__attribute__((weak)) void {name}(void) "
            f'{{ fputs("Timed GPU: {name} is not implemented\\n", stderr); abort(); }}\n'
            for name in names
        )
    )


def _build(folder, packages):
    # NVIDIA's wheel lacks the crt/ headers, which Triton's has.
    headers = ["nvidia/cu13/include", "nvidia/nccl/include", "triton/backends/nvidia/include"]
    includes = [f"-isystem{packages / name}" for name in headers]

    def compile_unit(unit):
        _run(*_COMPILE, *includes, "-c", _SOURCE / f"{unit}.cpp", "-o", folder / f"{unit}.o")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(compile_unit, [unit for units in _UNITS.values() for unit in units]))
    for library, units in _UNITS.items():
        path = folder / library
        path.parent.mkdir(parents=True, exist_ok=True)
        inputs = [folder / f"{unit}.o" for unit in units]
        if library != DRIVER:
            inputs.append(folder / DRIVER)
        if library in _PREFIXES:
            _write_missing(folder / "missing.c", _PREFIXES[library], packages)
            inputs += ["-xc", folder / "missing.c"]
        if library == RUNTIME:
            inputs.append("-Wl,--default-symver")
        _run("c++", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, *inputs)
    shutil.copytree(folder / "nvidia", folder / "stripped" / "nvidia")
    _run("strip", folder / "stripped" / NCCL)


@cache
def built(packages=None):
    """The folder of the libraries. Its `stripped` folder has an NCCL without a symbol table.

    They are for the torch in the folder `packages`, or else for this interpreter's.
    """
    [torch] = distributions(name="torch", path=[str(packages)]) if packages else [distribution("torch")]
    sources = b"".join(path.read_bytes() for path in [*sorted(_SOURCE.iterdir()), Path(__file__)])
    folder = _CACHE / hashlib.sha256(torch.version.encode() + sources).hexdigest()[:16]
    _CACHE.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            _build(folder, Path(torch.locate_file("")))
            (folder / "complete").touch()
    return folder
