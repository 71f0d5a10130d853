"""Whatever the bytes, a batch or an envelope is refused with a reason, or else the engine can rely on it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwatch._internal.model.batches import decode_batch, decode_envelope, encode_envelopes
from rankwatch.errors import FormatError, NewerFormatError
from rankwatch.v1.events_pb2 import Batch, Envelope
from stream_processors.engine import Engine
from stream_processors.simulator import Scenario, simulate
from tests.stream_processors.engine.feeding import feed, utc_ns

BATCHES = list(simulate(Scenario(ranks=4, ranks_per_node=2, steps=12, step_s=0.3, memory_every_s=1)))
SAMPLE = BATCHES[3].SerializeToString()
COLUMNS = [
    (table, column.name)
    for table in ("operations", "marks", "progress", "process_samples")
    for column in getattr(Batch(), table).DESCRIPTOR.fields
]


@st.composite
def spoilt(draw, data):
    at = draw(st.integers(0, len(data)))
    return data[:at] + draw(st.binary(max_size=4)) + data[at + draw(st.sampled_from([0, 1, 4, len(data)])) :]


@st.composite
def with_any_column(draw):
    batch = Batch.FromString(SAMPLE)
    table, column = draw(st.sampled_from(COLUMNS))
    values = bytearray(getattr(getattr(batch, table), column) or bytes(8 * len(batch.operations.op)))
    noise = draw(st.binary(min_size=1, max_size=8) | st.sampled_from([b"\xff" * 8, b"\x7f", bytes(8)]))
    at = draw(st.integers(0, len(values) - 1))
    values[at : at + len(noise)] = noise
    setattr(getattr(batch, table), column, bytes(values))
    return batch.SerializeToString()


@settings(max_examples=150)
@given(st.binary(max_size=40) | spoilt(SAMPLE) | with_any_column())
def test_a_batch_is_refused_or_judged(data):
    try:
        batch = decode_batch(data)
    except FormatError as error:
        assert str(error)
        return
    engine = Engine()
    feed(BATCHES[:3], engine, finish=False)
    with np.errstate(all="ignore"):
        engine.ingest(batch, utc_ns(BATCHES[3]))
        feed(BATCHES[4:], engine)
    assert all(map(engine.checkpoint, engine.keys()))


@settings(max_examples=200)
@given(st.binary(max_size=40) | spoilt(next(encode_envelopes(BATCHES[:2], 1))))
def test_an_envelope_is_refused_or_has_a_known_format(data):
    try:
        assert decode_envelope(data).format_version == 1
    except FormatError as error:
        assert str(error)


@given(st.lists(st.sampled_from(BATCHES), max_size=5), st.integers(0, 2**62))
def test_an_envelope_gives_back_its_batches_with_the_fields_of_a_later_release(batches, received_ns):
    later = [decode_batch(batch.SerializeToString() + b"\xf8\x3f\x01") for batch in batches]
    envelopes = [decode_envelope(data) for data in encode_envelopes(later, received_ns)]
    found = [batch.SerializeToString() for envelope in envelopes for batch in envelope.batches]
    assert found == [batch.SerializeToString() + b"\xf8\x3f\x01" for batch in batches]
    assert {envelope.received_utc_ns for envelope in envelopes} <= {received_ns}


@pytest.mark.parametrize(("message", "decode"), [(Batch, decode_batch), (Envelope, decode_envelope)])
def test_a_newer_format_is_refused(message, decode):
    with pytest.raises(NewerFormatError, match="format 2"):
        decode(message(format_version=2).SerializeToString())
