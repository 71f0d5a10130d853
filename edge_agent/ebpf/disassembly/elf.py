"""Finds the functions of a shared library by name."""

import mmap
import re
import struct
from typing import BinaryIO, NamedTuple

from elftools.elf.elffile import ELFFile

_SYMBOL = struct.Struct("<IBBHQQ")
_FUNCTION_TYPE = 2
# Longer than any function that is decoded.
_MAX_CODE_BYTES = 1 << 16


class Function(NamedTuple):
    """A function's place in the file, and its code."""

    file_offset: int
    code: bytes


class Library:
    """Searches the tables in place: parsing each of libtorch's half a million symbols takes a minute."""

    def __init__(self, file: BinaryIO) -> None:
        elf = ELFFile(file)
        self.machine: str = elf["e_machine"] if elf.elfclass == 64 and elf.little_endian else "another"
        self._data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        self._segments = [segment.header for segment in elf.iter_segments("PT_LOAD")]
        headers = [section.header for section in elf.iter_sections()]
        # Exported symbols first. A library that links NCCL in may keep its symbols local.
        self._tables = [
            (header, headers[header.sh_link])
            for kind in ("SHT_DYNSYM", "SHT_SYMTAB")
            for header in headers
            if header.sh_type == kind
        ]

    def function(self, pattern: str) -> Function | None:
        """Return the one function whose symbol matches, or None if there is none or several."""
        wanted = re.compile(pattern.encode() + b"\0")
        for symbols, strings in self._tables:
            start = strings.sh_offset
            # A name may be stored as the tail of a longer one.
            matches = wanted.finditer(self._data, start, start + strings.sh_size)
            names = {match.start() - start for match in matches}
            if not names:
                continue
            table = memoryview(self._data)[symbols.sh_offset : symbols.sh_offset + symbols.sh_size]
            found = {
                (address, size)
                for name, info, _, section, address, size in _SYMBOL.iter_unpack(table)
                if name in names and section and info & 0xF == _FUNCTION_TYPE
            }
            if found:
                return self._at(*found.pop()) if len(found) == 1 else None
        return None

    def _at(self, address: int, size: int) -> Function | None:
        for segment in self._segments:
            if segment.p_vaddr <= address < segment.p_vaddr + segment.p_filesz:
                offset = address - segment.p_vaddr + segment.p_offset
                return Function(offset, self._data[offset : offset + min(size, _MAX_CODE_BYTES)])
        return None
