import asyncio

import pytest

from ingest_gateway.batches.validation import BatchValidator
from rankwatch._internal.model.batches import (
    MAX_BATCH_BYTES,
    decode_batches,
    decode_envelope,
    encode_envelopes,
)
from rankwatch.errors import FormatError
from rankwatch.v1.events_pb2 import Batch


def upload(node, **fields):
    return Batch(format_version=1, node=node, **fields).SerializeToString()


def nodes_of(outcomes):
    return [None if isinstance(outcome, FormatError) else outcome.node for outcome in outcomes]


@pytest.mark.parametrize(
    "bad",
    [b"\xff", upload("a")[:-1], upload(""), upload("x", collectors=[{"detail": "x" * MAX_BATCH_BYTES}])],
    ids=["noise", "cut", "nameless", "huge"],
)
async def test_each_stream_gets_its_own_batches_and_a_bad_one_spoils_no_other(bad):
    validator, got = BatchValidator(), [[], [], []]
    messages = [[upload("a"), upload("b")], [bad, upload("c")], [upload("d")]]
    await asyncio.gather(
        *(
            validator.check(message, lambda _, outcome, own=own: own.append(outcome), 0.01)
            for message, own in zip(messages, got, strict=True)
        )
    )
    assert list(map(nodes_of, got)) == [["a", "b"], [None, "c"], ["d"]]


async def test_a_full_round_does_not_wait_and_leaves_out_what_was_withdrawn():
    validator, got = BatchValidator(), []
    validator.check([upload("gone")], lambda _, outcome: got.append(outcome), 600).cancel()
    large = upload("large", collectors=[{"detail": "x" * 500_000}])
    first, second = (validator.check([large], lambda _, outcome: got.append(outcome), 600) for _ in range(2))
    assert first.done()
    assert second.done()
    assert nodes_of(got) == ["large", "large"]


def test_a_batch_that_passes_can_be_read_from_an_envelope_however_deep_its_unknown_fields():
    opening, closing = b"\xfb\x3f", b"\xfc\x3f"
    uploads = [upload("a") + opening * depth + closing * depth for depth in range(90, 110)]
    passed = [outcome for outcome in decode_batches(uploads) if isinstance(outcome, Batch)]
    assert 0 < len(passed) < len(uploads)
    [envelope] = encode_envelopes(passed, 1)
    assert len(decode_envelope(envelope).batches) == len(passed)
