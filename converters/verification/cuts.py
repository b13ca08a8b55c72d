"""Places in a program where a correct graph may part from Paddle, or where a wrong one may hide."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from converters.program import Op, Program, TensorType, Value

RANDOM = frozenset({
    "uniform", "uniform_inplace", "gaussian", "gaussian_inplace", "truncated_gaussian_random", "randint", "randperm",
    "bernoulli", "multinomial", "poisson", "exponential", "binomial", "standard_gamma", "dirichlet", "gumbel_softmax",
    "random", "uniform_random_batch_size_like",
})  # fmt: skip
# Rounding in a float operand can change these results by any amount.
_JUMPY = frozenset({
    "multiclass_nms3", "multiclass_nms", "matrix_nms", "nms", "generate_proposals", "distribute_fpn_proposals",
    "collect_fpn_proposals", "yolo_box", "roi_pool", "psroi_pool", "roi_align", "viterbi_decode", "crf_decoding",
    "topk", "argmax", "argmin", "argsort", "kthvalue", "mode", "median", "nanmedian", "cummax", "cummin",
    "max_with_index", "min_with_index", "max_pool2d_with_index", "max_pool3d_with_index", "searchsorted", "histogram",
    "unique", "unique_consecutive", "nonzero", "equal", "not_equal", "less_than", "less_equal", "greater_than",
    "greater_equal", "isclose", "floor", "ceil", "round", "rint", "trunc", "sign", "floor_divide", "remainder",
    "heaviside", "hardshrink", "thresholded_relu", "quantize_linear", "grid_sample", "trunc_divide",
    "allclose", "fractional_max_pool2d",
    "fractional_max_pool3d", "arange", "range_v2", "atan2", "lu", "matrix_rank",
})  # fmt: skip
# These can flatten any operand into zeros and ones.
_SATURATING = frozenset({"softmax", "sigmoid", "tanh", "hardsigmoid", "clip", "relu"})
_LOOK_BACK = 8


class Cuts:
    """Only top-level values that depend on an input or on chance count: Paddle can fetch no others."""

    def __init__(self, program: Program) -> None:
        self._ops = program.body.ops
        self._varying: set[Value] = set()
        for op in self._ops:
            if op.name in ("data", "feed") or op.blocks or is_random(op) or self._varying.intersection(op.operands):
                self._varying.update(op.results)
        self._used = {operand for op in program.body.walk() for operand in op.operands}

    def everything(self) -> list[Value]:
        return self._fetchable(result for op in self._ops for result in op.results)

    def chance(self) -> list[Value]:
        return self._fetchable(result for op in self._ops if is_random(op) for result in op.results)

    def ranks(self) -> list[Value]:
        """Indices from top-k, among which Paddle orders exact ties as it likes."""
        return self._fetchable(op.results[1] for op in self._ops if op.name in ("topk", "argsort"))

    def before_jumps(self) -> list[Value]:
        return self._fetchable(operand for op in self._ops if is_jumpy(op) for operand in _float_operands(op))

    def further_in(self) -> list[Value]:
        """The operands of the last few operators that lose information."""
        lossy = [op for op in self._ops if is_jumpy(op) or op.name in _SATURATING]
        return self._fetchable(operand for op in lossy for operand in _float_operands(op))[-_LOOK_BACK:]

    def _fetchable(self, values: Iterator[Value]) -> list[Value]:
        return [
            value
            for value in dict.fromkeys(values)
            if value in self._varying and value in self._used and value.id is not None
            if isinstance(value.type, TensorType) and value.type.dtype.kind != "c"
            if value.producer and value.producer.name not in ("data", "feed")
        ]


def is_random(op: Op) -> bool:
    return op.name in RANDOM or any(is_random(inner) for block in op.blocks for inner in block.ops)


def is_jumpy(op: Op) -> bool:
    if op.name == "cast":
        return not _is_float(op.results[0]) and any(_float_operands(op))
    if op.name in _JUMPY or op.name.startswith("fake_"):
        return any(_float_operands(op))
    return any(is_jumpy(inner) for block in op.blocks for inner in block.ops)


def proves_little(array: np.ndarray) -> bool:
    """True for an output that many wrong graphs would also give: empty, flat, saturated or merely a choice."""
    if array.dtype.kind in "biu":
        return True
    values = np.abs(array[np.isfinite(array)]).astype(np.float64)
    if not values.size or (values.size > 1 and values.min() == values.max()):
        return True
    return bool((np.minimum(values, np.abs(1 - values)) < 1e-3).mean() > 0.99)


def _is_float(value: Value) -> bool:
    return isinstance(value.type, TensorType) and value.type.dtype.kind in "fV"  # NumPy files bfloat16 under V.


def _float_operands(op: Op) -> Iterator[Value]:
    for operand in op.operands:
        if operand and operand.producer and operand.producer.name == "builtin.combine":
            yield from _float_operands(operand.producer)
        elif operand and _is_float(operand):
            yield operand
