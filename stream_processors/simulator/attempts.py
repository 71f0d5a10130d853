"""Makes a simulated job's processes end, and start again after a restart."""

from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence

from rankwatch.v1.events_pb2 import Batch, ProcessState


def in_attempts(
    batches: Iterable[Batch], gaps_ns: Sequence[tuple[int, int]], *, ended: bool
) -> Iterator[Batch]:
    """Yield the batches with no processes during each gap, and new ones after it. Gaps are in UTC.

    With `ended`, the processes also exit after the last batch.
    """
    newest: dict[str, Batch] = {}
    gap_starts = [start for start, _ in gaps_ns]
    for batch in batches:
        offset_ns = batch.clock.utc_offset_ns
        attempt = bisect(gap_starts, batch.start_ns + offset_ns)
        if attempt and batch.end_ns + offset_ns < gaps_ns[attempt - 1][1]:
            if last := newest.pop(batch.node, None):
                yield _exit_after(last)
            continue
        if attempt:
            batch.stream_id += attempt
            for process in batch.layout.processes:
                process.incarnation += attempt
        newest[batch.node] = batch
        yield batch
    yield from map(_exit_after, newest.values() if ended else ())


def _exit_after(last: Batch) -> Batch:
    batch = Batch(
        format_version=last.format_version,
        node=last.node,
        stream_id=last.stream_id,
        sequence=last.sequence + 1,
        job=last.job,
        clock=last.clock,
        start_ns=last.end_ns,
        end_ns=last.end_ns + 10**9,
        layout=last.layout,
    )
    for process in batch.layout.processes:
        process.state = ProcessState.PROCESS_STATE_EXITED
    return batch
