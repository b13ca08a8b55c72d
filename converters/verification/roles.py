"""What a model's inputs mean, judged by the operators that they reach. Random values suit only some."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from converters.paddle_model.program import Op, Program, TensorType, Value
from converters.samples.inputs import Input, Kind, kind_by_name
from converters.verification.dataflow import Dataflow

# Paddle does not check that their indices and data agree in size, and reads past the end when they do not.
_INDEXING = ("index_add", "index_put", "index_sample", "scatter", "scatter_nd_add", "put_along_axis", "take_along_axis")
# By operator and operand position.
_KINDS: dict[tuple[str, int], Kind] = {
    ("embedding", 0): "ids",
    ("rnn", 3): "lengths", ("viterbi_decode", 2): "lengths", ("sequence_mask", 0): "lengths",
    ("crf_decoding", 3): "lengths",
    ("roi_align", 2): "counts", ("roi_pool", 2): "counts", ("psroi_pool", 2): "counts",
    ("distribute_fpn_proposals", 1): "counts", ("multiclass_nms3", 2): "counts",
    ("roi_align", 1): "boxes", ("roi_pool", 1): "boxes", ("psroi_pool", 1): "boxes",
    ("distribute_fpn_proposals", 0): "boxes", ("multiclass_nms3", 0): "boxes", ("matrix_nms", 0): "boxes",
    ("nms", 0): "boxes", ("box_coder", 0): "boxes", ("generate_proposals", 3): "boxes",
    ("yolo_box", 1): "image_size", ("generate_proposals", 2): "image_size",
    ("searchsorted", 0): "sorted",
    **dict.fromkeys([(name, 1) for name in _INDEXING], "indices"),
    **{(name, 0): "matrix" for name in ("inverse", "solve", "cholesky", "matrix_power", "triangular_solve")},
}  # fmt: skip
_CARRIERS = ("cast", "assign", "reshape", "squeeze", "unsqueeze", "flatten", "transpose", "slice", "share_data")
# Every operand of these is data.
_ELEMENTWISE = (
    "add", "subtract", "multiply", "divide", "floor_divide", "maximum", "minimum", "where", "abs", "floor", "scale",
    "bitwise_or", "bitwise_xor", "bitwise_not", "logical_and", "logical_or", "logical_not", "cast",
    "builtin.combine", "builtin.split", "builtin.slice", "stack", "add_n",
)  # fmt: skip
# The first operand of these is data.
_REARRANGING = (
    *_CARRIERS, "expand", "expand_as", "tile", "concat", "split", "split_with_num", "unbind", "unstack", "flip", "roll",
    "strided_slice", "gather", "gather_nd", "index_select", "take_along_axis", "masked_select", "tril", "triu", "pad",
    "sum", "max", "min", "amax", "amin", "cumsum", "topk", "argsort", "unique",
)  # fmt: skip
_COMPARISONS = ("equal", "not_equal", "less_than", "less_equal", "greater_than", "greater_equal")
# Their results are small, however large the operands.
_BOUNDING = (*_COMPARISONS, "remainder", "clip", "bitwise_and", "sign", "argmax", "argmin", "shape", "shape64", "numel")


def describe_inputs(program: Program) -> list[Input]:
    flow = Dataflow(program)
    return [_describe(op, flow) for op in program.inputs]


def _describe(feed: Op, flow: Dataflow) -> Input:
    name, value = feed.attrs["name"], feed.results[0]
    assert isinstance(value.type, TensorType)
    plain = Input(name, value.type.dtype, value.type.shape, kind_by_name(name))
    if plain.kind != "plain":
        return plain
    uses = _final_uses(value, flow, _carries)
    reached = [(_KINDS[op.name, position], op) for op, position in uses if (op.name, position) in _KINDS]
    tables = [op.operands[1].type for role, op in reached if role == "ids" and op.operands[1]]
    sizes = [table.shape[0] for table in tables if isinstance(table, TensorType) and table.shape[0]]
    if reached:
        return replace(plain, kind=reached[0][0], limit=min(sizes, default=None))
    if _is_mask(value, flow):
        return replace(plain, kind="mask")
    if value.type.dtype.name in ("int32", "int64"):
        return replace(plain, kind=_kind_of_integers(value, flow))
    is_cache = value.type.rank >= 3 and any(op.name == "concat" for op, _ in uses)
    return replace(plain, kind="cache" if is_cache else "plain")


def _is_mask(value: Value, flow: Dataflow) -> bool:
    """Whether it reaches nothing but softmaxes whose results weigh something."""
    uses = _final_uses(value, flow, lambda op, position: _computes(op, position) or op.name in _COMPARISONS)
    readers = [op for op, _ in uses if op.name not in ("shape", "shape64", "fetch")]
    if any(op.name != "softmax" for op in readers):
        return False
    weighed = [user for op in readers for user, _ in _final_uses(op.results[0], flow, _carries)]
    return any(op.name in ("matmul", "bmm", "einsum", "dropout") for op in weighed)


def _kind_of_integers(value: Value, flow: Dataflow) -> Kind:
    if any(op.name == "while" for later in flow.downstream([value]) for op, _ in flow.uses.get(later, ())):
        return "plain"
    uses = [(op, position) for op, position in _final_uses(value, flow, _computes) if op.name != "fetch"]
    if all(op.name in _BOUNDING for op, _ in uses):
        return "numbers"
    if all(op.name in ("slice", "strided_slice") and position in (1, 2) for op, position in uses):
        return "bounds"
    return "plain"


def _carries(op: Op, position: int) -> bool:
    return (op.name in _CARRIERS and position == 0) or op.name == "builtin.combine"


def _computes(op: Op, position: int) -> bool:
    if op.name == "remainder":  # Only a large divisor lets the result be large.
        return position == 1
    return op.name in _ELEMENTWISE or (op.name in _REARRANGING and position == 0)


def _final_uses(value: Value, flow: Dataflow, passes_on: Callable[[Op, int], bool]) -> list[tuple[Op, int]]:
    """Where the value ends up, as operators and operand positions, after all the uses that pass it on."""
    found, pending, seen = [], [value], set()
    while pending:
        for op, position in flow.uses.get(pending.pop(), ()):
            if not passes_on(op, position):
                found.append((op, position))
            elif op not in seen:
                seen.add(op)
                pending += op.results
    return found
