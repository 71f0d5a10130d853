"""Finds the libraries that a process has loaded, as that process sees them."""

import os
import re
from contextlib import suppress
from typing import NamedTuple

from edge_agent.discovery.job_files import open_job_file, open_regular

# The group names are the planner's kinds. Wheels add a hash to the libraries that they bundle.
_KINDS = re.compile(
    r"(?P<torch>libtorch_cpu)\.so"
    r"|(?P<torch_cuda>libtorch_(?:cuda(?:_cpp|_cu)?|hip))\.so"
    r"|(?P<nccl>lib[nr]ccl(?:-[0-9a-f]{8})?)\.so[.\d]*"
    r"|(?P<cuda>libcudart(?:-[0-9a-f]{8})?)\.so[.\d]*"
    r"|(?P<hip>libamdhip64(?:-[0-9a-f]{8})?)\.so[.\d]*"
    r"|(?P<jax>libjax_common|xla_extension)\.so"
)
_CODE_MAPPING = re.compile(
    rb"^(\w+)-(\w+) ..x. \w+ (\S+) (\d+) +(/.*/(?:lib[tncraj]|xla_).*?)(?: \(deleted\))?$", re.MULTILINE
)


class Mapped(NamedTuple):
    """A library in a process."""

    kind: str
    # In the process's own mount namespace.
    path: str
    device: bytes
    inode: int
    addresses: str

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def code(self) -> range:
        """The addresses of its code."""
        return range(*(int(edge, 16) for edge in self.addresses.split("-")))


def mapped_libraries(maps: bytes) -> list[Mapped]:
    """Return the libraries that can take uprobes, given the contents of /proc/PID/maps."""
    found: dict[tuple[bytes, bytes], Mapped] = {}
    for start, end, device, inode, raw_path in _CODE_MAPPING.findall(maps):
        path = os.fsdecode(raw_path)
        if (match := _KINDS.fullmatch(path.rpartition("/")[2])) and match.lastgroup:
            addresses = f"{int(start, 16):x}-{int(end, 16):x}"
            found.setdefault((device, inode), Mapped(match.lastgroup, path, device, int(inode), addresses))
    return list(found.values())


def open_library(process_folder: str, library: Mapped) -> int:
    """Open the exact file that is mapped, even if it has since been replaced or deleted. Raises `OSError`."""
    with suppress(OSError):
        return open_regular(f"{process_folder}/map_files/{library.addresses}")
    descriptor = open_job_file(f"{process_folder}/root", library.path)
    if os.fstat(descriptor).st_ino != library.inode:
        os.close(descriptor)
        raise OSError(0, "another file has taken its place")
    return descriptor
