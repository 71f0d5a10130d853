"""Derives where torch's ProcessGroupNCCL and its works keep their members, from libtorch_cuda's own code.

Most offsets must appear in two functions, so that a change in one of them gives no answer, not a wrong one.
"""

from collections.abc import Callable, Iterable

from edge_agent.ebpf.disassembly.dataflow import Facts, Value, members, only
from edge_agent.ebpf.plan import NCCL2_FIRST_QUEUE, NCCL2_QUEUE_ENDS, UNSPLIT_COLOR, Field

PROCESS_GROUP = "_ZNK?4c10d16ProcessGroupNCCL"
WORK_ENQUEUE = PROCESS_GROUP + r"11workEnqueueE\w+"
_WORK = PROCESS_GROUP + "8WorkNCCL"
# Matches only torch 2.6 and later. Before that, a work does not say which of two counters gave its number.
_WORK_CONSTRUCTOR = _WORK + r"C1\w+OpTypeEmb\w+"
_SEQ_ARGUMENT, _IS_P2P_ARGUMENT = 6, 7
NCCL2 = "_ZNK?4c10d5nccl2"
NCCL2_ENQUEUE = NCCL2 + r"13WorkNCCLQueue11enqueueWorkE\w+"
_THIS = Value(0)
# `workEnqueue` is given the address of a pointer to the work.
_ENQUEUED_WORK = Value(Value(1))


def _inside(addresses: Iterable[Value], start: Value = _THIS) -> set[int]:
    return {address.offset for address in addresses if address.origin == start.origin}


def _passed(facts: Facts, position: int) -> set[int]:
    return _inside(value for place, value in facts.passed if place == position)


def derive(facts: Callable[[str], Facts]) -> dict[Field, int]:
    """Return the offsets, with zero for those not found. `facts` traces the function of that symbol."""
    enqueue, constructor = facts(WORK_ENQUEUE), facts(_WORK_CONSTRUCTOR)
    waiting = facts(PROCESS_GROUP + "19waitForPendingWorksEv")

    def holding(*arguments: int) -> set[int]:
        return _inside(place for place, value in constructor.stored if value in map(Value, arguments))

    seq = only(members(facts(_WORK + "17getSequencenumberEv").returned) & holding(_SEQ_ARGUMENT))
    # `workEnqueue` copies the work's number to the status's first member, and its two sizes to later ones.
    copies = {
        (status, place.offset, member)
        for place, value in enqueue.stored
        for status in members([Value(place.origin)])
        for member in members([value], _ENQUEUED_WORK)
    }
    started = facts(_WORK + "27startedGPUExecutionInternalEv")
    ranks = facts(PROCESS_GROUP + "10groupRanksEv").returned
    ranks = {address for address in ranks if members([Value(address.origin)])}
    colors = (Value("zero", UNSPLIT_COLOR), Value("zero", UNSPLIT_COLOR % (1 << 32)))
    options = facts(PROCESS_GROUP + "7OptionsC1Eb").stored
    return {
        Field.TORCH_COUNTERS: only(members(facts(PROCESS_GROUP + "25getSequenceNumberForGroupEv").returned)),
        Field.TORCH_WORK_SEQ: seq,
        Field.TORCH_WORK_IS_P2P: only(holding(_IS_P2P_ARGUMENT)),
        Field.TORCH_WORK_TIMED: only(_inside(started.loaded) & holding(*range(_IS_P2P_ARGUMENT + 1, 12))),
        Field.TORCH_WORK_NUMEL: min((member for _, place, member in copies if place), default=0),
        # `this` is the second argument if the first is the address of the returned vector.
        Field.TORCH_WORK_OUTPUTS: only(
            address.offset for address in facts(_WORK + "6resultEv").loaded if address.origin in (0, 1)
        ),
        Field.TORCH_STATUS: only(status for status, place, member in copies if (place, member) == (0, seq)),
        Field.TORCH_WORKS: only(_passed(enqueue, 1) & _inside(waiting.loaded)),
        Field.TORCH_WORKS_LOCK: only(_passed(enqueue, 0) & _passed(waiting, 0)),
        Field.TORCH_OPTIONS: only(members(Value(address.origin) for address in ranks)),
        Field.TORCH_OPTIONS_RANKS: only(address.offset for address in ranks),
        Field.TORCH_OPTIONS_COLOR: only(_inside(place for place, value in options if value in colors)),
    }


def derive_nccl2(facts: Callable[[str], Facts]) -> dict[Field, int]:
    """Return the same for c10d::nccl2. Most of its functions are named only in the symbol table."""
    group, work = NCCL2 + "16ProcessGroupNCCL", NCCL2 + "8WorkNCCL"
    enqueue = facts(NCCL2_ENQUEUE)
    seq = facts(work + "17getSequencenumberEv").returned
    state = only(
        members(Value(origin.origin) for origin, _ in seq if isinstance(origin, Value))
        & _inside(enqueue.loaded, _ENQUEUED_WORK)
    )
    its_state = Value(Value(0, state))
    first_queue = Value(0, NCCL2_FIRST_QUEUE)
    walked = {first_queue, *(Value(first_queue, offset) for offset in NCCL2_QUEUE_ENDS)}
    known = walked <= facts(NCCL2 + r"13WorkNCCLQueue20garbageCollectLockedE\w+").loaded
    known &= (_THIS, Value(1)) in facts(work + r"5StateC1E\w+").stored
    queues = _passed(facts(group + "14checkWorkQueueEv"), 0) - {0}
    return {
        Field.NCCL2_COUNTER: only(members(facts(group + "25getSequenceNumberForGroupEv").returned)),
        Field.NCCL2_QUEUES: only(queues) if known else 0,
        Field.NCCL2_QUEUES_LOCK: only(
            _passed(enqueue, 0) & _passed(facts(NCCL2 + "13WorkNCCLQueue14garbageCollectEv"), 0) - {0}
        ),
        Field.NCCL2_WORK_STATE: state,
        Field.NCCL2_STATE_SEQ: only(members(seq, its_state)),
        Field.NCCL2_STATE_STATUS: only(members(facts(work + "6statusEv").returned, its_state)),
    }
