"""Makes a run fail, with a reason, where Paddle raises or ONNX Runtime would crash.

ONNX has no assertion, and a bad index is none: CUDA's Gather writes zeros. But every provider works out a Reshape's
target on the host, and refuses a size of -2. So a check is a Reshape of a tensor to its own shape, or else to that.
"""

from __future__ import annotations

import bisect

import numpy as np
import onnx_ir as ir

from converters.graph import formulas, graphs, sizes
from converters.graph.builder import Builder, Var
from converters.graph.formulas import Size, Symbol
from converters.runtime import CHECK_MARK

_LARGEST_SIDE = 2**31


def failing_if(g: Builder, faults: Var, x: Var, reason: str) -> Var:
    """`x`, but the run fails before anything reads it if any of `faults` is true.

    `reason` finishes the user's error, as in "an id is outside the table".
    """
    if faults.const is not None and not faults.const.any():
        return x
    if x.rank == 0:  # Its shape has no size to spoil.
        return failing_if(g, faults, x.unsqueeze(0), reason).squeeze(0)
    is_faulty = faults if faults.shape in ((), (1,)) else g.ReduceSum(faults.astype(np.float32), keepdims=0) > 0
    checked = g.Reshape(x, g.Where(is_faulty, np.int64(sizes.INVALID_SIZE), g.Shape(x)), allowzero=1)
    g.nodes[-1].name = f"{g.label}/{CHECK_MARK}{reason}"
    return checked.hint(x.shape)


def settle_checks(graph: ir.Graph) -> None:
    """Drops the checks that cannot fail. Those that only ask for a large enough input become one check of that input.

    So an ordinary network has none between its layers, where they would cost time and keep the layers from fusing.
    """
    axes = {
        formulas.as_symbol(size): (value, axis)
        for value in graph.inputs
        for axis, size in enumerate(sizes.shape_of(value) or ())
        if not isinstance(size, int)
    }
    least: dict[ir.Value, dict[int, int]] = {}
    for node in list(graph.all_nodes()):
        flag, x = sizes.checked_by(node), node.inputs[0] if node.inputs else None
        if flag is None or x is None or (faults := sizes.items_of(sizes.flagged_by(flag) or flag)) is None:
            continue
        bounds = [_least_input(fault) for fault in faults if fault != 0]
        if bounds and node.graph is not graph:  # A branch that does not run must not fail.
            continue
        if not all(bound and bound[0] in axes for bound in bounds):
            continue
        for symbol, size in filter(None, bounds):
            value, axis = axes[symbol]
            least.setdefault(value, {})[axis] = max(size, least.get(value, {}).get(axis, 0))
        node.outputs[0].replace_all_uses_with(x)
    graphs.prune(graph)
    for value, by_axis in least.items():
        _check_input(graph, value, by_axis)
    for inner in graphs.all_graphs(graph):
        _repeat_on_an_output(inner)


def _repeat_on_an_output(graph: ir.Graph) -> None:
    """A check of a tensor that is only measured would vanish once a rewrite finds those sizes elsewhere."""
    is_read = set(graph.outputs)
    for node in reversed(graph):
        if node.op_type not in ("Shape", "Size") and is_read.intersection(node.outputs):
            is_read.update(graphs.read_by(node))
    tensors = (value for value in graph.outputs if isinstance(value.type, ir.TensorType) and value.shape is not None)
    if (copy := next((value.producer() for value in tensors), None)) is None:
        return
    for node in list(graph):
        if (flag := sizes.checked_by(node)) is not None and node.outputs[0] not in is_read and copy.inputs[0]:
            g = Builder()
            g.label, _, reason = (node.name or "").partition(f"/{CHECK_MARK}")
            copy.replace_input_with(0, failing_if(g, Var(g, flag), Var(g, copy.inputs[0]), reason).value)
            graph.insert_before(copy, g.nodes)


def _least_input(fault: Size) -> tuple[Symbol, int] | None:
    """If the fault is that some size is too small: the one unknown that it grows with, and the least that will do."""
    test = formulas.as_symbol(fault)
    if test is None or test.name not in ("is_negative", "is_zero") or len(test.unknowns) != 1:
        return None
    (size,) = test.operands
    if not formulas.grows(size) or (test.name == "is_zero" and not formulas.is_never_negative(size)):
        return None
    least = bisect.bisect(range(_LARGEST_SIDE), False, key=lambda side: not formulas.evaluate(fault, lambda _: side))
    return next(iter(test.unknowns)), least


def _check_input(graph: ir.Graph, value: ir.Value, least: dict[int, int]) -> None:
    g, readers = Builder(), list(value.uses())
    g.label, x = f"input {value.name}", Var(g, value)
    smallest = [least.get(axis, 0) for axis in range(x.rank)]
    needs = " and ".join(f"{size} on axis {axis}" for axis, size in sorted(least.items()))
    checked = failing_if(g, x.sizes() < smallest, x, f"the model needs a size of at least {needs}")
    checked.value.shape = value.shape and value.shape.copy()
    graph.insert_before(graph[0], g.nodes)
    for node, slot in readers:
        node.replace_input_with(slot, checked.value)
