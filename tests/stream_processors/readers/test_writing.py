import gzip

import pytest

from rankwatch.errors import RankwatchError
from stream_processors.engine.offline.recording import Recording
from stream_processors.readers import read_recording
from stream_processors.readers.writing import write_memory, write_operations
from tests.stream_processors.readers.files import (
    as_csv,
    assert_same,
    memory_rows,
    operations_rows,
    read_text,
)

AWKWARD = """rank,op,timing,group,seq,node,start_s,end_s
0,barrier,device,"a,""b",0,#1,-1.000000001,-0.5
0,barrier,device,"a,""b",1,#1,2,
1,barrier,enqueue,c,,,3,
"""


@pytest.mark.parametrize("name", ["out.csv", "out.csv.gz"])
@pytest.mark.parametrize(
    ("write", "text"),
    [
        (write_operations, as_csv(operations_rows())),
        (write_operations, AWKWARD),
        (write_memory, as_csv(memory_rows())),
    ],
    ids=["operations", "awkward", "memory"],
)
def test_what_is_written_reads_back_the_same(tmp_path, write, text, name):
    recording, _ = read_text(tmp_path, text)
    write(tmp_path / name, recording)
    assert_same(read_recording([tmp_path / name])[0], recording)
    stored = (tmp_path / name).read_bytes()
    assert (gzip.decompress(stored) if name.endswith(".gz") else stored).startswith(b"rank,node,")


def test_failures_are_clear(tmp_path):
    with pytest.raises(RankwatchError, match="no operations"):
        write_operations(tmp_path / "out.csv", Recording("job"))
    with pytest.raises(RankwatchError, match=r"cannot write .* No such file"):
        write_memory(tmp_path / "absent" / "out.csv", read_text(tmp_path, as_csv(memory_rows()))[0])
