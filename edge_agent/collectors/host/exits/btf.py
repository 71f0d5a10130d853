"""Finds where the running kernel keeps the fields of a structure, from its BTF type information."""

import struct
from pathlib import Path

# From linux/btf.h.
_MAGIC = 0xEB9F
_HEADER = struct.Struct("=H2x5I")
_RECORD = struct.Struct("=3I")
_STRUCT = 4
# By kind of type: the bytes that follow its record, and the bytes for each of its members.
_EXTRA_BYTES = {1: 4, 3: 12, 14: 4, 17: 4}
_MEMBER_BYTES = {4: 12, 5: 12, 6: 8, 13: 8, 15: 12, 19: 12}


def field_offsets(path: Path, structure: str, fields: tuple[str, ...]) -> tuple[int, ...]:
    """Return the offsets in bytes. Raises `OSError`, or `ValueError` if the file does not have them."""
    data = path.read_bytes()
    try:
        magic, header_bytes, types_at, types_bytes, names_at, _ = _HEADER.unpack_from(data)
        if magic != _MAGIC:
            raise ValueError("it is not BTF")

        def is_named(name_at: int, name: str) -> bool:
            return data.startswith(f"{name}\0".encode(), header_bytes + names_at + name_at)

        at = header_bytes + types_at
        while at < header_bytes + types_at + types_bytes:
            name_at, info, _ = _RECORD.unpack_from(data, at)
            kind, start = info >> 24 & 0x1F, at + _RECORD.size
            at = start + _EXTRA_BYTES.get(kind, 0) + _MEMBER_BYTES.get(kind, 0) * (info & 0xFFFF)
            if kind == _STRUCT and is_named(name_at, structure):
                members = list(_RECORD.iter_unpack(data[start:at]))
                # The top byte of a member's place may hold the width of a bit field.
                found = [(bit & 0xFFFFFF) // 8 for f in fields for n, _, bit in members if is_named(n, f)]
                if len(found) == len(fields):
                    return tuple(found)
    except struct.error as error:
        raise ValueError("it is cut short") from error
    raise ValueError(f"it does not have the fields of {structure}")
