import gzip
import pickle
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankwatch._internal.io import pickles
from rankwatch._internal.io.pickles import load_pickle
from rankwatch.errors import FormatError

PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**100), 2**100) | st.floats(allow_nan=False) | st.text(),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(st.text() | st.integers(-(2**63), 2**63), inner)
    ),
    max_leaves=20,
)


@given(PLAIN, st.integers(2, 5))
def test_plain_data_comes_back_unchanged(value, protocol):
    assert load_pickle(pickle.dumps([value, value], protocol), "f") == [value, value]


def test_real_pickles_load_as_the_standard_library_loads_them(data):
    class PlainUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            raise AssertionError(name)

    snapshot = data / "memory_snapshots" / "magma27_memory_snapshot.pickle.gz"
    for path, opener in [(snapshot, gzip.open), (data / "flightrec_gpu_error_2nd" / "_dump_9", open)]:
        with opener(path, "rb") as file:
            expected = PlainUnpickler(file).load()
            file.seek(0)
            assert load_pickle(file.read(), path.name) == expected


@pytest.mark.parametrize("protocol", range(6))
def test_code_is_never_run(tmp_path, protocol):
    class MakesFile:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    with pytest.raises(FormatError, match=r"^dump_0: .*(could run code|not a pickle)"):
        load_pickle(pickle.dumps({"entries": [MakesFile()]}, protocol), "dump_0")
    assert not (tmp_path / "made").exists()


def doubled(levels, width):
    value = [0]
    for _ in range(levels):
        value = [value] * width
    return value


def cycle():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\x80\x02}N" + b"\x85" * 200_000 + b"Ns.", "key"),
        (b"\x80\x02N" + b"\x85" * 200_000 + b".", "deeper"),
        (pickle.dumps(cycle()), "contains itself"),
        (pickle.dumps([doubled(levels, 1) for levels in range(40)]), "deeper"),
        (pickle.dumps(doubled(20, 10)), "unfold"),
        (b"\x80\x04\x8e" + struct.pack("<Q", 2**62) + b".", "cut off"),
        (pickle.dumps(2**200), "128 bits"),
        (pickle.dumps({"entries": [1, 2]})[:-3], "cut off"),
    ],
    ids=["tuple key", "deep", "cycle", "deep lists", "bomb", "false length", "number", "cut"],
)
def test_harmful_shapes_are_refused(content, cause):
    with pytest.raises(FormatError, match=cause):
        load_pickle(content, "f")


def test_a_huge_memo_index_costs_nothing():
    assert load_pickle(b"\x80\x02K\x07r\xff\xff\xff\xff.", "f") == 7


def test_too_many_items_are_refused(monkeypatch):
    monkeypatch.setattr(pickles, "MAX_OPCODES", 100)
    with pytest.raises(FormatError, match="limit of 100 items"):
        load_pickle(pickle.dumps(list(range(200))), "f")


def test_any_damaged_byte_gives_data_or_a_format_error():
    good = pickle.dumps({"a": [1, 2.5, ("x", None)], "b": {"a": 2**40}}, 2)
    refused = 0
    for at in range(len(good)):
        for byte in range(256):
            try:
                load_pickle(good[:at] + bytes([byte]) + good[at + 1 :], "f")
            except FormatError:
                refused += 1
    assert refused > len(good) * 100
