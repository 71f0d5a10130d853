import gzip
import os

import pytest

from rankwatch._internal.io import files
from rankwatch._internal.io.files import InputFile, list_files, read_bytes, read_chunks, read_start
from rankwatch.errors import FormatError, RankwatchError


def test_a_folder_is_listed_whole_and_each_file_once(tmp_path):
    for name in ("b", "a", "deep/c", ".hidden", ".git/d"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "same").symlink_to(tmp_path / "a")
    os.mkfifo(tmp_path / "pipe")
    assert list_files([tmp_path, tmp_path / "b", tmp_path]) == [
        InputFile(tmp_path / "a", named=False),
        InputFile(tmp_path / "b", named=True),
        InputFile(tmp_path / "deep/c", named=False),
    ]


def test_a_missing_path_is_named(tmp_path):
    with pytest.raises(RankwatchError, match="absent: No such file"):
        list_files([tmp_path / "absent"])


def test_too_many_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILES", 2)
    for name in "abc":
        (tmp_path / name).touch()
    with pytest.raises(RankwatchError, match="more than 2 files"):
        list_files([tmp_path])


def test_gzip_is_told_by_content(tmp_path):
    (tmp_path / "packed.csv").write_bytes(gzip.compress(b"text"))
    (tmp_path / "plain.gz").write_bytes(b"text")
    assert read_bytes(tmp_path / "packed.csv", 4) == read_bytes(tmp_path / "plain.gz", 4) == b"text"
    assert read_start(tmp_path / "packed.csv", 2) == b"te"


def test_chunks_come_with_the_stored_bytes_read(tmp_path):
    packed = gzip.compress(b"abcde")
    (tmp_path / "packed").write_bytes(packed)
    assert list(read_chunks(tmp_path / "packed", 3)) == [(b"abc", len(packed)), (b"de", len(packed))]


def test_unpacking_stops_at_the_limit(tmp_path):
    (tmp_path / "bomb").write_bytes(gzip.compress(bytes(1 << 20)) * 4096)
    with pytest.raises(FormatError, match="limit of 2 MiB"):
        read_bytes(tmp_path / "bomb", 2 << 20)


def test_a_cut_gzip_file_is_named(tmp_path):
    (tmp_path / "cut").write_bytes(gzip.compress(b"text" * 100)[:-12])
    with pytest.raises(FormatError, match="cut is a damaged or cut-off gzip"):
        read_bytes(tmp_path / "cut", 1000)
