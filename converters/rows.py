"""Proves that a graph keeps the rows of a batch apart, so that batches may be joined or split freely.

Each value is one of:
- absent from the table: it depends on neither the batch's data nor its size;
- an axis: along it lie the rows in order, each made from the same row of the inputs and from nothing else of them;
- a mask: it is a list of sizes, and those marked are multiples of the batch size.
Any operator not known to preserve this ends the proof.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from converters import graphs, nodes
from converters.builder import Builder, Var
from converters.errors import Decline
from converters.rewrites.engine import Node

_ELEMENTWISE = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Celu Clip Cos Cosh
    Div Dropout Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu
    Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Shrink Sigmoid Sign
    Sin Sinh Softplus Softsign Sqrt Sub Sum Tan Tanh ThresholdedRelu Where Xor
""".split()  # noqa: SIM905
_PER_IMAGE = """
    AveragePool BatchNormalization Conv ConvTranspose DepthToSpace GlobalAveragePool GlobalMaxPool GroupNormalization
    InstanceNormalization LpPool LRN MaxPool QLinearConv SpaceToDepth
""".split()  # noqa: SIM905
_REDUCTIONS = [f"Reduce{kind}" for kind in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSumExp", "SumSquare")]
_REARRANGING = ("Abs", "Cast", "Concat", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze")

Fact = int | np.ndarray | None


def keeps_rows_apart(graph: ir.Graph) -> bool:
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    if not inputs or any(not value.shape or isinstance(value.shape[0], int) for value in inputs):
        return False
    facts: dict[ir.Value | None, Fact] = dict.fromkeys(inputs, 0)
    g = Builder()
    try:
        for raw in graph:
            facts.update(zip(raw.outputs, _results(Node(g, raw), facts)))
    except (Decline, KeyError, TypeError, IndexError):  # An operator, or a form of one, that no rule covers.
        return False
    finally:
        for scratch in g.nodes:
            nodes.detach(scratch)
    return all(isinstance(fact := facts.get(value), int) and fact == 0 for value in graph.outputs)


def _results(node: Node, facts: dict[ir.Value | None, Fact]) -> list[Fact]:
    given = [facts.get(value) for value in node.raw.inputs]
    nested = [inner for graph in graphs.subgraphs(node.raw) for inner in graph.all_nodes()]
    _require(all(facts.get(value) is None for inner in nested for value in inner.inputs))
    _require(
        not any(word in raw.op_type for raw in (node.raw, *nested) for word in ("Random", "Bernoulli", "Multinomial"))
    )
    if all(fact is None for fact in given):
        return []
    if any(isinstance(fact, int) for fact in given) or node.op_type in ("Expand", "ConstantOfShape", "Tile"):
        found = _RULES[node.op_type](node, given)
    else:
        found = _on_sizes(node, given)
    found = None if isinstance(found, np.ndarray) and not found.any() else found
    return found if isinstance(found, list) else [found] * len(node.raw.outputs)


def _require(condition: object) -> None:
    if not condition:
        raise Decline("rows may mix")


def _only_first(given: list[Fact]) -> int:
    _require(isinstance(given[0], int) and all(fact is None for fact in given[1:]))
    return int(given[0])  # type: ignore[arg-type]


def _axes(node: Node, position: int, default: object = None, rank: int = 0) -> list[int]:
    """From an operand in recent opsets, and from an attribute in older ones."""
    operand = node.optional(position)
    axes = node.attrs.get("axes", node.attrs.get("axis", default)) if operand is None else operand.known("axes")
    return [int(axis) % (rank or node[0].rank) for axis in np.ravel(axes)]


def _marked(x: Var, fact: Fact) -> np.ndarray:
    _require(x.rank <= 1 and None not in x.shape and not isinstance(fact, int))
    return np.zeros([size or 0 for size in x.shape], np.int64) if fact is None else np.asarray(fact)


def _on_sizes(node: Node, given: list[Fact]) -> Fact:
    if node.op_type == "Equal" and any(
        item is not None and item.const is not None and not item.const.any() for item in node.inputs
    ):
        return None  # Whether a tensor is empty does not depend on how many rows there are.
    if node.op_type == "Mul":
        total = _marked(node[0], given[0]) + _marked(node[1], given[1])
        _require(total.max() == 1)
        return total
    count = len(given) if node.op_type == "Concat" else 1
    _require(node.op_type in _REARRANGING and node.out.dtype.kind == "i" and all(f is None for f in given[count:]))
    return node.on(*(_marked(node[k], given[k]) for k in range(count))).known("the sizes")


def _broadcast(node: Node, given: list[Fact]) -> Fact:
    operands = [(x, fact) for x, fact in zip(node.inputs, given) if x is not None]
    _require(not any(isinstance(fact, np.ndarray) for fact in given))
    from_end = {fact - x.rank for x, fact in operands if isinstance(fact, int)}
    _require(len(from_end) == 1)
    axis = from_end.pop()
    _require(all(x.rank < -axis or x.shape[axis] == 1 for x, fact in operands if fact is None))
    return max(x.rank for x, _ in operands) + axis


def _per_image(node: Node, given: list[Fact]) -> Fact:
    _require(_only_first(given) == 0 and len(node.raw.outputs) == 1 and not node.attrs.get("training_mode"))
    return 0


def _along_others(position: int, default: object) -> Callable[[Node, list[Fact]], Fact]:
    def rule(node: Node, given: list[Fact]) -> Fact:
        _require((axis := _only_first(given)) not in _axes(node, position, default))
        return axis

    return rule


def _before_axis(node: Node, given: list[Fact]) -> Fact:
    """For operators that work on every axis from one on, as Softmax did before opset 13."""
    _require((axis := _only_first(given)) < _axes(node, 99, -1 if node.op_type == "LayerNormalization" else 1)[0])
    _require(node.op_type != "Flatten" or axis == 0)
    return axis


def _dropping(node: Node, given: list[Fact]) -> Fact:
    axis, dropped = _only_first(given), _axes(node, 1, 0 if node.op_type.startswith("Arg") else None)
    _require(dropped and axis not in dropped)
    keeps = node.op_type != "Squeeze" and node.attrs.get("keepdims", 1)
    return axis if keeps else axis - sum(other < axis for other in dropped)


def _unsqueeze(node: Node, given: list[Fact]) -> Fact:
    added = _axes(node, 1, rank=node.out.rank)
    return [axis for axis in range(node.out.rank) if axis not in added][_only_first(given)]


def _concat(node: Node, given: list[Fact]) -> Fact:
    _require(all(isinstance(fact, int) and fact == given[0] for fact in given) and given[0] not in _axes(node, 99))
    return given[0]


def _gather(node: Node, given: list[Fact]) -> Fact:
    (along,) = _axes(node, 99, 0)
    if given[0] is None and isinstance(given[1], int):
        return along + given[1]
    _require((axis := _only_first(given)) != along)
    return axis if axis < along else axis + node[1].rank - 1


def _matmul(node: Node, given: list[Fact]) -> Fact:
    left, right = node[0], node[1]
    _require(min(left.rank, right.rank) >= 2)
    if isinstance(given[0], int) and given[0] == left.rank - 2 and given[1] is None:
        return node.out.rank - 2
    axis = _broadcast(node, given)
    _require(axis < node.out.rank - 2)  # type: ignore[operator]
    return axis


def _gemm(node: Node, given: list[Fact]) -> Fact:
    bias = node.optional(2)
    _require(_only_first(given) == 0 and not node.attrs.get("transA") and (bias is None or bias.rank < 2))
    return 0


def _reshape(node: Node, given: list[Fact]) -> Fact:
    """Rows stay whole if the first size is the only one that follows the batch."""
    if isinstance(axis := given[0], int) and axis:  # Or if every size up to theirs is kept.
        kept = node[1].known("the shape")[: axis + 1].tolist()
        _require(kept == [0] * (axis + 1) and not node.attrs.get("allowzero"))
        return axis
    marks = _marked(node[1], given[1])
    first = node[1].const[0] if node[1].const is not None else _first_constant(node[1])
    follows = marks[0] or first == -1 or (first == 0 and not node.attrs.get("allowzero"))
    _require(isinstance(given[0], int) and given[0] == 0 and follows and not marks[1:].any())
    return 0


def _first_constant(x: Var) -> int | None:
    raw = x.value.producer()
    first = nodes.constant_of(raw.inputs[0]) if raw and raw.op_type == "Concat" else None
    return int(first[0]) if first is not None and first.size else None


def _expand(node: Node, given: list[Fact]) -> Fact:
    marks = _marked(node[len(given) - 1], given[-1])
    from_end = {int(index) - len(marks) for index in np.flatnonzero(marks)}
    if len(given) > 1 and isinstance(given[0], int):
        _require(node.op_type == "Expand" or not from_end)
        from_end.add(given[0] - node[0].rank)
        _require(node.op_type == "Expand" or node[1].known("the repeats")[given[0]] == 1)
    _require(len(from_end) == 1 and (len(given) == 1 or not isinstance(given[0], np.ndarray)))
    axis = from_end.pop()
    _require(len(given) == 1 or given[0] is not None or node[0].rank < -axis or node[0].shape[axis] == 1)
    return node.out.rank + axis


def _resize(node: Node, given: list[Fact]) -> Fact:
    _require(given[0] == 0 and "axes" not in node.attrs and all(fact is None for fact in given[1:3]))
    if len(given) < 4:
        _require(node[2].known("the scales")[0] == 1)
    else:  # Only the image's own batch size can be meant, which the check of each run's leading size confirms.
        _require(_marked(node[3], given[3]).tolist()[:2] == [1, 0] and not _marked(node[3], given[3])[2:].any())
    return 0


def _pad(node: Node, given: list[Fact]) -> Fact:
    axis = _only_first(given)
    if node.optional(3) is not None:
        _require(axis not in _axes(node, 3))
    else:
        _require(not node[1].known("the pads").reshape(2, -1)[:, axis].any())
    return axis


def _recurrent(node: Node, given: list[Fact]) -> list[Fact]:
    expected = [1, None, None, None, 0, 1, 1, None]
    _require(not node.attrs.get("layout"))
    _require(
        all(x is None or (not isinstance(f, np.ndarray) and f == e) for x, f, e in zip(node.inputs, given, expected))
    )
    return [2, 1, 1]


def _shape(node: Node, given: list[Fact]) -> Fact:
    marks = np.arange(node[0].rank) == _only_first(given)
    return marks[node.attrs.get("start") : node.attrs.get("end")].astype(np.int64)


def _quantizing(node: Node, given: list[Fact]) -> Fact:
    _require(node[1].rank == 0 or _only_first(given) not in _axes(node, 99, 1))
    return _only_first(given)


_RULES: dict[str, Callable[[Node, list[Fact]], Fact | list[Fact]]] = {
    **dict.fromkeys(_ELEMENTWISE, _broadcast),
    **dict.fromkeys(_PER_IMAGE, _per_image),
    **dict.fromkeys([*_REDUCTIONS, "ArgMax", "ArgMin", "Squeeze"], _dropping),
    **dict.fromkeys(("Softmax", "LogSoftmax", "LayerNormalization", "Flatten"), _before_axis),
    **dict.fromkeys(("Expand", "ConstantOfShape", "Tile"), _expand),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), _recurrent),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _quantizing),
    "Slice": _along_others(3, None), "Split": _along_others(99, 0), "TopK": _along_others(99, -1),
    "CumSum": _along_others(1, None), "LpNormalization": _along_others(99, -1),
    "Transpose": lambda node, given: list(node.attrs["perm"]).index(_only_first(given)),
    "Size": lambda node, given: np.array(1),
    "Unsqueeze": _unsqueeze, "Concat": _concat, "Gather": _gather, "MatMul": _matmul, "Gemm": _gemm,
    "Reshape": _reshape, "Resize": _resize, "Pad": _pad, "Shape": _shape,
}  # fmt: skip


def onnx_keeps_rows_apart(model: Path | bytes) -> bool:
    proto = onnx.load_from_string(model) if isinstance(model, bytes) else onnx.load(model, load_external_data=False)
    graph = ir.from_proto(onnx.shape_inference.infer_shapes(proto, data_prop=True)).graph
    for raw in graph:
        if raw.op_type == "Constant":
            raw.outputs[0].const_value = ir.convenience.get_const_tensor(raw.outputs[0])
    for value in graph.initializers.values():
        if isinstance(value.const_value, ir.ExternalTensor):  # Only their shapes matter, and those are known.
            value.const_value = None
    # An input with a default may be given by one request and not by the next.
    return not any(value.is_initializer() for value in graph.inputs) and keeps_rows_apart(graph)
