"""One training step in each layout."""

from collections.abc import Callable

from rankwatch._internal.model.columns import Array
from rankwatch.v1.events_pb2 import Op
from stream_processors.simulator.machine import PLACE, REPLICA, STAGE, Machine
from stream_processors.simulator.scenario import Layout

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
    stages = machine.shape[STAGE]
    microbatches = _MICROBATCHES_PER_STAGE * stages
    # The 1F1B schedule. A stage first runs one extra forward pass for each stage after it.
    todo = []
    for stage in range(stages):
        ahead = stages - 1 - stage
        steady = [turn for batch in range(microbatches - ahead) for turn in ((1, batch + ahead), (-1, batch))]
        drain = [(-1, batch) for batch in range(microbatches - ahead, microbatches)]
        todo.append([(1, batch) for batch in range(ahead)] + steady + drain)

    machine.compute(_OPTIMIZER)
    sent: dict[tuple[int, int, int], Array] = {}
    while any(todo):
        for stage, turns in enumerate(todo):
            if not turns:
                continue
            direction, batch = turns[0]
            if 0 <= stage - direction < stages:
                if (stage, direction, batch) not in sent:
                    continue
                machine.receive(stage, stage - direction, sent.pop((stage, direction, batch)))
            del turns[0]
            own = slice(stage, stage + 1)
            if direction < 0:
                machine.begin_backward(own)
            machine.compute((_FORWARD if direction > 0 else _BACKWARD) / microbatches, own)
            machine.collective(Op.OP_ALL_REDUCE, (PLACE,), 0.04 / microbatches, own)
            if stage == stages - 1 and direction > 0:
                machine.read_loss()
            if 0 <= stage + direction < stages:
                sent[stage + direction, direction, batch] = machine.send(stage, stage + direction, 0.001)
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
