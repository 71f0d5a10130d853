"""One training step in each layout."""

from collections import defaultdict, deque
from collections.abc import Callable

from rankwatch._internal.model.columns import Array
from rankwatch.v1.events_pb2 import Op
from stream_processors.simulator import schedules
from stream_processors.simulator.machine import PLACE, REPLICA, STAGE, Machine
from stream_processors.simulator.scenario import Layout
from stream_processors.simulator.schedules import BACKWARD, FORWARD, Pass

# Shares of a step's work.
_FORWARD, _BACKWARD, _OPTIMIZER = 0.32, 0.64, 0.04
_MICROBATCHES_PER_STAGE = 2


def _end_forward(machine: Machine) -> None:
    machine.read_loss()
    machine.begin_backward()


def _layer(machine: Machine, share: float, op: Op.ValueType = Op.OP_ALL_REDUCE) -> None:
    """Do one layer's part of a pass, with the collective of its tensor or expert group if it has one."""
    machine.compute(share / machine.scenario.layers)
    machine.collective(op, (PLACE,), 0.04 / machine.scenario.layers)


def _data(machine: Machine) -> None:
    machine.compute(_OPTIMIZER + _FORWARD)
    _end_forward(machine)
    machine.compute(_BACKWARD)
    machine.collective(Op.OP_ALL_REDUCE, (REPLICA,), 0.1)


def _ddp(machine: Machine) -> None:
    layers = machine.scenario.layers
    machine.compute(_OPTIMIZER)
    for _ in range(layers):
        _layer(machine, _FORWARD)
    _end_forward(machine)
    for _ in range(layers):
        _layer(machine, _BACKWARD)
        end = machine.collective(Op.OP_ALL_REDUCE, (REPLICA,), 0.32 / layers, wait=False)
    machine.wait(end)


def _fsdp(machine: Machine) -> None:
    layers = machine.scenario.layers

    def gather() -> Array:
        return machine.collective(Op.OP_ALL_GATHER, (REPLICA,), 0.08 / layers, wait=False)

    machine.compute(_OPTIMIZER)
    gathered = gather()
    for _ in range(layers):
        machine.wait(gathered)
        gathered = gather()
        _layer(machine, _FORWARD)
    _end_forward(machine)
    for layer in range(layers):
        machine.wait(gathered)
        if layer < layers - 1:
            gathered = gather()
        _layer(machine, _BACKWARD)
        end = machine.collective(Op.OP_REDUCE_SCATTER, (REPLICA,), 0.08 / layers, wait=False)
    machine.wait(end)


def _within_groups(machine: Machine, op: Op.ValueType) -> None:
    machine.compute(_OPTIMIZER)
    for share in (_FORWARD, _BACKWARD):
        for _ in range(machine.scenario.layers):
            _layer(machine, share, op)
        if share == _FORWARD:
            _end_forward(machine)
    machine.collective(Op.OP_ALL_REDUCE, (REPLICA,), 0.06)
    # The gradient norm.
    machine.collective(Op.OP_ALL_REDUCE, (REPLICA, PLACE), 0.001)


def _pipeline(machine: Machine) -> None:
    stages, schedule = machine.shape[STAGE], machine.scenario.schedule
    microbatches = _MICROBATCHES_PER_STAGE * stages
    holders = schedules.placement(schedule, stages)
    todo = [deque(order) for order in schedules.passes(schedule, stages, microbatches)]
    passes = microbatches * len(holders) // stages
    # By sender and receiver, the results on their way. As in NCCL, they are received in the order of sending.
    sent: dict[tuple[int, int], deque[tuple[Pass, Array]]] = defaultdict(deque)
    received: set[Pass] = set()

    def has_input(stage: int, each: Pass) -> bool:
        needed = each.before(len(holders))
        if needed is None or holders[needed.part] == stage:
            return True
        messages = sent[holders[needed.part], stage]
        while messages and needed not in received:
            result, arrives = messages.popleft()
            machine.receive(stage, holders[needed.part], arrives)
            received.add(result)
        return needed in received

    machine.compute(_OPTIMIZER)
    while any(todo):
        for stage, order in enumerate(todo):
            if not order or not has_input(stage, order[0]):
                continue
            each, own = order.popleft(), slice(stage, stage + 1)
            if each.direction == BACKWARD:
                machine.begin_backward(own)
            machine.compute((_FORWARD if each.direction == FORWARD else _BACKWARD) / passes, own)
            machine.collective(Op.OP_ALL_REDUCE, (PLACE,), 0.04 / passes, own)
            following = each.part + each.direction
            if following == len(holders):
                machine.read_loss()
            elif following >= 0 and (to := holders[following]) != stage:
                sent[stage, to].append((each, machine.send(stage, to, 0.001)))
    machine.collective(Op.OP_REDUCE_SCATTER, (REPLICA,), 0.04)
    machine.collective(Op.OP_ALL_GATHER, (REPLICA,), 0.03)
    machine.collective(Op.OP_ALL_REDUCE, (STAGE, PLACE), 0.001)


PROGRAMS: dict[str, Callable[[Machine], None]] = {
    Layout.DATA: _data,
    Layout.DDP: _ddp,
    Layout.FSDP: _fsdp,
    Layout.TENSOR: lambda machine: _within_groups(machine, Op.OP_ALL_REDUCE),
    Layout.PIPELINE: _pipeline,
    Layout.EXPERT: lambda machine: _within_groups(machine, Op.OP_ALL_TO_ALL),
}
