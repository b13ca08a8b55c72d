"""Repairs that leave a program in which values only flow from results to operands."""

from __future__ import annotations

import numpy as np

from converters.paddle_model.program import Block, Op, Program, TensorType, Value

# These in-place operators touch only running statistics or aliases, which inference never changes.
_HARMLESS = ("batch_norm_", "sync_batch_norm_", "rnn_", "share_data_", "fake_", "moving_average_", "quantize_linear_")


def inline_py_layers(program: Program) -> None:
    """A PyLayer is a block with a custom gradient, which inference does not need."""
    for block in [program.body, *(inner for op in program.body.walk() for inner in op.blocks)][::-1]:
        block.ops = [inner for op in block.ops for inner in (_forward_ops(op) if op.name == "pylayer" else [op])]


def _forward_ops(layer: Op) -> list[Op]:
    *body, end = layer.blocks[0].ops
    copies = zip(end.operands, layer.results)
    return body + [Op("assign", "1.assign", [value], [result], {}, position=layer.position) for value, result in copies]


def remove_mutation(program: Program) -> None:
    """Replaces in-place operators by pure ones. A loop or branch that writes an outer value gains a result for it."""
    storage: dict[Value, Value] = {}  # For the result of a write: the value that first stood for the tensor written.
    for op in program.body.walk():
        if target := _overwritten(op):
            storage[op.results[0]] = storage.get(target, target)
    _rewire(program.body, storage, {})


def pass_offsets(program: Program) -> None:
    """A recurrent layer reads its LoD from its input. Where a `lod_reset` states it, it becomes a last operand."""
    for op in program.body.walk():
        source = op.operands[0].producer if op.name in ("lstm", "gru") and op.operands[0] else None
        offsets = source.operands[1] if source and source.name == "lod_reset" else None
        if source and offsets and offsets.type == TensorType(np.dtype(np.int32), (None,)):
            op.operands = [source.operands[0], *op.operands[1:], offsets]


def drop_dead_operators(program: Program) -> None:
    """An operator that no output needs must not block the conversion."""
    _sweep(program.body, set())


def _overwritten(op: Op) -> Value | None:
    in_place = op.name.endswith("_") or op.name == "array_pop"
    if not in_place or op.name.startswith(_HARMLESS) or not op.operands:
        return None
    return op.operands[1 if op.name == "assign_out_" else 0]


def _keeps_statistics(op: Op) -> bool:
    is_norm = op.name.removesuffix("_") in ("batch_norm", "sync_batch_norm")
    return is_norm and (op.attrs["use_global_stats"] or (op.attrs["is_test"] and not op.attrs["trainable_statistics"]))


def _rewire(block: Block, storage: dict[Value, Value], latest: dict[Value, Value]) -> None:
    for op in block.ops:
        target = _overwritten(op)
        op.operands = [value and latest.get(storage.get(value, value), value) for value in op.operands]
        if op.blocks:
            _thread_writes(op, storage, latest)
        elif target:
            latest[storage.get(target, target)] = op.results[0]
        elif _keeps_statistics(op):  # A layer that is called twice reads the statistics that its first call returned.
            latest.update((new, old) for new, old in zip(op.results[1:3], op.operands[1:3]) if old)
        op.name, op.tag = op.name.removesuffix("_"), op.tag.removesuffix("_")


def _thread_writes(op: Op, storage: dict[Value, Value], latest: dict[Value, Value]) -> None:
    nested = [inner for block in op.blocks for inner in block.walk()]
    local = {value for inner in nested for value in inner.results}
    local |= {arg for owner in (op, *nested) for block in owner.blocks for arg in block.args}
    targets = (storage.get(target, target) for inner in nested if (target := _overwritten(inner)))
    written = [target for target in dict.fromkeys(targets) if target not in local]
    for block in op.blocks:
        inside = dict(latest)
        if op.name == "while":
            op.operands += [latest.get(target, target) for target in written]
            inside |= {target: Value(target.type) for target in written}
            block.args += [inside[target] for target in written]
        _rewire(block, storage, inside)
        if not block.ops or block.ops[-1].name != "yield":
            block.ops.append(Op("yield", "2.yield", [], [], {}))
        block.ops[-1].operands += [inside.get(target, target) for target in written]
    for target in written:
        latest[target] = Value(target.type, producer=op)
        op.results.append(latest[target])


def _sweep(block: Block, needed: set[Value | None]) -> None:
    kept = []
    for op in reversed(block.ops):
        if op.name in ("data", "feed", "fetch", "yield") or needed.intersection(op.results):
            for inner in op.blocks:
                _sweep(inner, needed)
            needed.update(op.operands)
            kept.append(op)
    block.ops = kept[::-1]
