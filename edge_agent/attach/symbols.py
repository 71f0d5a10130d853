"""Finds the addresses of a mapped file's exported symbols. The file is the job's, so reads are limited."""

import io
from collections.abc import Sequence

from elftools.elf.elffile import ELFFile

# A Python with an old-style hash table of 100,000 symbols needs half as many reads.
_MAX_READS = 300_000
_MAX_BYTES = 16 << 20
_END_OF_USER_SPACE = 1 << 57


class _BoundedReader(io.FileIO):
    """Limits the reads, in case a table claims to be huge or a hash chain is a loop."""

    _reads = _bytes = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self._reads += 1
        self._bytes += _MAX_BYTES + 1 if size is None or size < 0 else size
        if self._reads > _MAX_READS or self._bytes > _MAX_BYTES:
            raise ValueError("its tables are too large")
        return super().read(size)


def addresses(descriptor: int, start: int, names: Sequence[str]) -> dict[str, int]:
    """Look up names in a file that is mapped at `start`, and close the file. A broken file has no symbols."""
    with _BoundedReader(descriptor) as file:
        try:
            return _look_up(ELFFile(file), start, names)
        except Exception:  # The parser raises errors of many kinds on what is no sound ELF file.
            return {}


def _look_up(elf: ELFFile, start: int, names: Sequence[str]) -> dict[str, int]:
    # A hash table finds a symbol without parsing the thousands of others.
    table = elf.get_section_by_name(".gnu.hash") or elf.get_section_by_name(".hash")
    first = next(elf.iter_segments("PT_LOAD"), None)
    if table is None or first is None or elf.elfclass != 64:
        return {}
    base = start - (first["p_vaddr"] - first["p_offset"])
    found = {name: table.get_symbol(name) for name in names}  # type: ignore[attr-defined]
    defined = {name: base + s["st_value"] for name, s in found.items() if s and s["st_shndx"] != "SHN_UNDEF"}
    return {name: address for name, address in defined.items() if 0 < address < _END_OF_USER_SPACE}
