"""What a model's inputs mean, judged by the operators that they reach. Random values suit only some."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from converters.program import Op, Program, TensorType, Value

Kind = Literal["plain", "ids", "indices", "lengths", "counts", "boxes", "sorted", "image_size", "scale", "matrix"]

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
# PaddleDetection's conventions.
_NAMES: dict[str, Kind] = {"im_shape": "image_size", "im_size": "image_size", "scale_factor": "scale"}
_CARRIERS = ("cast", "assign", "reshape", "squeeze", "unsqueeze", "flatten", "transpose", "slice", "share_data")


@dataclass(frozen=True)
class Input:
    name: str
    type: TensorType
    kind: Kind = "plain"
    limit: int | None = None  # For ids: the size of the smallest table that they index.


def describe_inputs(program: Program) -> list[Input]:
    users: dict[Value, list[tuple[Op, int]]] = defaultdict(list)
    for op in program.body.walk():
        for position, operand in enumerate(op.operands):
            if operand is not None:
                users[operand].append((op, position))
    return [_describe(op, users) for op in program.inputs]


def _describe(feed: Op, users: dict[Value, list[tuple[Op, int]]]) -> Input:
    name, kind = feed.attrs["name"], feed.results[0].type
    assert isinstance(kind, TensorType)
    if name in _NAMES:
        return Input(name, kind, _NAMES[name])
    reached: list[tuple[Kind, Op]] = []
    pending = [feed.results[0]]
    while pending:
        for op, position in users[pending.pop()]:
            if (op.name, position) in _KINDS:
                reached.append((_KINDS[op.name, position], op))
            elif (op.name in _CARRIERS and position == 0) or op.name == "builtin.combine":
                pending.append(op.results[0])
    tables = [op.operands[1].type for role, op in reached if role == "ids" and op.operands[1]]
    sizes = [table.shape[0] for table in tables if isinstance(table, TensorType) and table.shape[0]]
    return Input(name, kind, reached[0][0] if reached else "plain", min(sizes, default=None))
