import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest

from rankwatch._internal.kafka.partition_host import PartitionHost
from tests.jobs import soon


def message(offset):
    return SimpleNamespace(partition=0, offset=offset, value=b"data")


@pytest.fixture
async def host():
    """A running host, whose handlers are mocks."""

    async def end_offsets(topic, numbers):
        return {(topic, number): 0 for number in numbers}

    async def open_handler(_):
        return mock.AsyncMock(
            has_urgent_result=False, interrupt=mock.Mock(), tick=mock.AsyncMock(return_value=0)
        )

    group = mock.AsyncMock(run=lambda _: asyncio.Event().wait(), is_rebalancing=lambda: False)
    host = PartitionHost("topic", group, mock.Mock(end_offsets=end_offsets), open_handler, 0.1, mock.Mock())
    running = asyncio.create_task(host.run())
    host.assign([0], 1)
    yield host
    running.cancel()
    await asyncio.wait([running])


async def test_a_message_waits_for_its_handler_and_comes_again_after_an_outage(host):
    await host.deliver([message(0)])
    [handler] = host.handlers()
    handler.take.side_effect = [ConnectionError, None, None]
    await host.deliver([message(1), message(2)])
    assert [call.args[0] for call in handler.take.call_args_list] == [0, 1, 1, 2]


async def test_a_message_from_before_a_rebalance_does_not_reach_the_new_handler(host):
    waiting = asyncio.create_task(host.deliver([message(7)]))
    await asyncio.sleep(0)
    await host.revoke()
    host.assign([0])
    await waiting
    [handler] = await soon(host.handlers, "the handler")
    handler.take.assert_not_called()


async def test_only_a_partition_that_comes_straight_back_keeps_its_handler(host):
    [handler] = await soon(host.handlers, "the handler")
    await host.revoke()
    handler.flush.assert_called_with(final=True)
    host.assign([0], 2)
    await host.commit(0, handler, 5)
    await host.revoke()
    host.assign([0], 4)
    with pytest.raises(ConnectionError, match="gone to another"):
        await host.commit(0, handler, 5)
