"""Libraries that are broken or swapped, as a job may map anything under any name."""

import io
import os
import shutil
import struct
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from edge_agent.attach import symbols
from edge_agent.attach.target import Mapping, Target


@pytest.mark.parametrize(("buckets", "expected"), [(None, {"mmap"}), (0, set()), (2**32 - 1, set())])
def test_a_broken_hash_table_gives_no_symbols(tmp_path, monkeypatch, buckets, expected):
    monkeypatch.setattr(symbols, "_MAX_READS", 20_000)
    libc = next(each for each in Target(os.getpid()).mappings() if Path(each.path).name.startswith("libc.so"))
    contents = bytearray(Path(libc.path).read_bytes())
    if buckets is not None:
        table = ELFFile(io.BytesIO(contents)).get_section_by_name(".gnu.hash")
        struct.pack_into("<I", contents, table["sh_offset"], buckets)
    (tmp_path / "libc.so").write_bytes(contents)
    assert (
        symbols.addresses(os.open(tmp_path / "libc.so", os.O_RDONLY), libc.start, ["mmap"]).keys() == expected
    )


@pytest.mark.parametrize(("name", "expected"), [("libc.so", {"mmap"}), ("libc-link.so", set())])
def test_a_library_that_is_no_longer_mapped_is_sought_only_inside_the_container(tmp_path, name, expected):
    process = Target(os.getpid())
    libc = next(each for each in process.mappings() if Path(each.path).name.startswith("libc.so"))
    (tmp_path / "root").mkdir()
    shutil.copy(libc.path, tmp_path / "root/libc.so")
    (tmp_path / "root/libc-link.so").symlink_to(libc.path)
    process._folder = tmp_path
    assert process._symbols(Mapping(4096, 8192, False, 0, f"/{name}"), ["mmap"], False).keys() == expected
