import asyncio

from rankwatch._internal.backoff import Backoff


async def test_pauses_double_up_to_a_limit_with_jitter_and_start_again_after_a_success(monkeypatch):
    pauses = []

    async def sleep(pause_s):
        pauses.append(pause_s)

    monkeypatch.setattr(asyncio, "sleep", sleep)
    backoff = Backoff(1, 5)
    for _ in range(6):
        await backoff.wait()
    backoff.reset()
    await backoff.wait()
    assert all(most / 2 <= pause <= most for pause, most in zip(pauses, [1, 2, 4, 5, 5, 5, 1], strict=True))
    assert len(set(pauses[3:6])) > 1
