"""Compiles `uprobes.c` with BCC and prints the programs as JSON.

It runs as a separate process, because LLVM keeps over 100 MB once it has run, and can abort its process.
"""

import importlib.util
import json
import os
import platform
import sys
import tempfile
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from edge_agent.ebpf.plan import Field, Site, source_digest

_FOLDER = Path(__file__).parent
# BCC's headers include these, and use nothing of them beyond `kernel_types.h`.
_HEADERS = (
    "linux/kconfig.h",
    "linux/version.h",
    "linux/types.h",
    "linux/log2.h",
    "asm/page.h",
    "uapi/linux/bpf.h",
    "uapi/linux/if_packet.h",
    "linux/bpf_common.h",
)
# Where distributions put BCC's bindings, which are plain Python and suit any virtual environment.
_SYSTEM_FOLDERS = ("python3/dist-packages", "python3*/site-packages")


def _import_bcc() -> Any:
    folders = [str(folder) for pattern in _SYSTEM_FOLDERS for folder in Path("/usr/lib").glob(pattern)]
    for spec in (PathFinder.find_spec("bcc", [folder]) for folder in (*folders, *sys.path)):
        # PyPI's `bcc` is an unrelated package.
        if spec and spec.loader and spec.origin and Path(spec.origin).with_name("libbcc.py").exists():
            sys.modules["bcc"] = module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module
    sys.exit("BCC is not installed: install the distribution's python3-bpfcc or python3-bcc")


def main() -> None:
    """Print each site's instructions, and the descriptors by which they name the two maps."""
    bcc = _import_bcc()
    flags = [f"-DSITE_{site.name}={site.value}" for site in Site]
    flags += [f"-DFIELD_{field.name}={field.value}" for field in Field]
    flags += [f"-DFIELDS={len(Field)}", f"-DARCH_{platform.machine().upper()}"]
    with tempfile.TemporaryDirectory() as tree:
        for name in _HEADERS:
            header = Path(tree, "include", name)
            header.parent.mkdir(parents=True, exist_ok=True)
            header.write_text(f'#include "{_FOLDER / "kernel_types.h"}"\n')
        os.environ["BCC_KERNEL_SOURCE"] = tree
        compiled = bcc.BPF(text=(_FOLDER / "uprobes.c").read_bytes(), cflags=flags)
    programs = {site.name: compiled.dump_func(site.name.lower()).hex() for site in Site}
    maps = {name: bcc.lib.bpf_table_fd(compiled.module, name.encode()) for name in ("layouts", "events")}
    print(json.dumps({"digest": source_digest(), "programs": programs, "maps": maps}))


if __name__ == "__main__":
    main()
