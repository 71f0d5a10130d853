import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwatch._internal.io.text import encodable, open_text, read_small_file, read_toml
from rankwatch.errors import RankwatchError

TABLE = "time_s,used_bytes,node\n1,5,münchen\n2,5,nœud\n"
WITH_BOM = ["utf-8-sig", "utf-16", "utf-32"]


@pytest.mark.parametrize("encoding", ["utf-8", *WITH_BOM, "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("ascii_rows", [0, 50_000])
def test_a_table_reads_alike_in_each_encoding(encoding, ascii_rows):
    text = "1,5,a\n" * ascii_rows + TABLE
    assert open_text(text.replace("\n", "\r\n").encode(encoding), allow_cp1252=True).read() == text


@given(
    st.text(st.characters(exclude_categories=["Cc", "Cs", "Cf"]), max_size=12),
    st.sampled_from(["utf-8", *WITH_BOM]),
)
def test_short_text_is_never_taken_for_another_encoding(text, encoding):
    assert open_text(text.encode(encoding), errors="strict").read() == text


@pytest.mark.parametrize("text", ["t>t`", "+/v8-abc", "+AGE-", "GIF89a", "# coding: cp1252\né", "\x1b$Bab"])
def test_text_that_looks_like_another_format_is_read_as_it_is(text):
    assert open_text(text.encode()).read() == text


@pytest.mark.parametrize(
    ("encoding", "stray"),
    [("utf-8", b"\xff"), ("utf-8-sig", b"\xff"), ("utf-16", b"a"), ("utf-16", b"\0\xdc"), ("utf-32", b"a")],
)
def test_a_stray_byte_spoils_only_itself(encoding, stray):
    assert open_text(TABLE.encode(encoding) + stray).read() == TABLE + "\ufffd"


@pytest.mark.parametrize("encoding", ["utf-8", *WITH_BOM, "utf-16-le", "utf-16-be", "cp1252"])
def test_the_zero_bytes_that_a_crash_leaves_do_not_change_the_encoding(encoding):
    for rows in range(0, 400, 20):
        text = TABLE + "1,5,a\n" * rows
        assert open_text(text.encode(encoding) + bytes(4096), allow_cp1252=True).read().rstrip("\0") == text


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"s3cr\xe9t", "not text"), (b"s3cr" * 300_000, "too large")],
    ids=["bytes", "size"],
)
def test_a_small_file_is_refused_without_showing_it(tmp_path, content, cause):
    (tmp_path / "token").write_bytes(content)
    with pytest.raises(RankwatchError, match=f"Cannot read the token: it is {cause}") as raised:
        read_small_file(tmp_path / "token", "the token")
    assert "s3cr" not in str(raised.value) and raised.value.__cause__ is None


@pytest.mark.parametrize("encoding", ["utf-8", *WITH_BOM, "utf-16-le"])
def test_toml_reads_alike_in_each_encoding(tmp_path, encoding):
    (tmp_path / "a.toml").write_text('[agent]\nnode = "nœud"\n', encoding, newline="\r\n")
    assert read_toml(tmp_path / "a.toml", "the file") == {"agent": {"node": "nœud"}}


def test_lone_surrogates_are_replaced():
    assert (encodable("é\udcff"), encodable("é\udcff", "backslashreplace")) == ("é?", "é\\udcff")
