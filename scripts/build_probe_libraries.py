"""Build the probe's native/ into its binaries.py: `python -m scripts.build_probe_libraries`.

The result is committed, so installing rankwatch needs no compiler. It is Python text because the probe
travels into a job as text. `--check` only tells whether it is current, and needs no compiler either.
"""

import base64
import hashlib
import subprocess
import sys
import tempfile
import textwrap
import zlib
from pathlib import Path

PROBE = Path(__file__).parent.parent / "edge_agent/probe"
OUTPUT = PROBE / "native/binaries.py"
MACHINES = "x86_64", "aarch64"
# Zig's clang and linker build for both machines anywhere, and the same bytes each time.
ZIG = sys.executable, "-m", "uv", "tool", "run", "--from", "ziglang==0.17.0", "python-zig"
FLAGS = "-O2", "-g0", "-fPIC", "-ffreestanding", "-fno-stack-protector", "-fvisibility=hidden"
WARNINGS = "-Wall", "-Wextra", "-Werror"
SOURCES = sorted(PROBE.glob("native/*.c*"))


def digest() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in [Path(__file__), *SOURCES])).hexdigest()[:16]


def build(source: Path, machine: str, folder: Path) -> bytes:
    def zig(*arguments: object) -> None:
        subprocess.run([*ZIG, *map(str, arguments)], check=True, cwd=folder)

    compiler = "cc", "-target", f"{machine}-linux-gnu", "-mcpu=baseline", *FLAGS, *WARNINGS, "-c"
    zig(*compiler, source, "-o", "code.o")
    needed = []
    if source.suffix == ".cpp":
        # An empty library of that name, so that the loader looks for its symbols in the job's real one.
        (folder / "empty.c").touch()
        zig(*compiler, "empty.c", "-o", "empty.o")
        zig("ld.lld", "-shared", "-soname", "libstdc++.so.6", "empty.o", "-o", "needed.so")
        needed = ["needed.so"]
    name = f"rankwatch_{source.stem}.{digest()}.so"
    options = "-shared", "-s", "-Bsymbolic", "--eh-frame-hdr", "-z", "now", "-z", "noexecstack"
    zig("ld.lld", *options, "-soname", name, "code.o", *needed, "-o", "library.so")
    return (folder / "library.so").read_bytes()


def main() -> None:
    if "--check" in sys.argv:
        is_current = f'DIGEST = "{digest()}"' in OUTPUT.read_text()
        sys.exit(0 if is_current else f"{OUTPUT} is out of date: run python -m scripts.build_probe_libraries")
    lines = [
        '"""Generated from native/ by `python -m scripts.build_probe_libraries`: zlib, then Base64."""\n',
        f'DIGEST = "{digest()}"',
        "LIBRARIES = {",
    ]
    with tempfile.TemporaryDirectory() as folder:
        for source in SOURCES:
            for machine in MACHINES:
                text = base64.b64encode(zlib.compress(build(source, machine, Path(folder)), 9)).decode()
                rows = (f'        "{row}"' for row in textwrap.wrap(text, 100))
                lines += [f'    ("{source.stem}", "{machine}"): (', *rows, "    ),"]
    OUTPUT.write_text("\n".join([*lines, "}\n"]))


if __name__ == "__main__":
    main()
