"""Places in a program where a correct graph may part from Paddle, or where a wrong one may hide."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from converters.paddle_model.program import Op, Program, TensorType, Value, VectorType
from converters.runtime.tolerance import COARSE_TYPES
from converters.verification.dataflow import Dataflow, read_by, within

RANDOM = frozenset({
    "uniform", "uniform_inplace", "gaussian", "gaussian_inplace", "truncated_gaussian_random", "randint", "randperm",
    "bernoulli", "multinomial", "poisson", "exponential", "binomial", "standard_gamma", "dirichlet", "gumbel_softmax",
    "random", "uniform_random_batch_size_like",
})  # fmt: skip
# Rounding in a float operand can change these results by any amount.
_DISCONTINUOUS = frozenset({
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
_CHOOSING = frozenset({"argmax", "argmin", "topk", "argsort"})
_SCORING = frozenset({"matmul", "linear_v2", "rnn"})
_GIVEN = ("data", "feed", "parameter")
_LOOK_BACK = 8


class InnerValues:
    """Its lists hold only what Paddle can fetch: top-level values that depend on an input or on chance."""

    def __init__(self, program: Program) -> None:
        self._ops = program.body.ops
        self._flow = flow = Dataflow(program)
        starts = [op for op in self._ops if op.name in ("data", "feed") or op.blocks or op.name in RANDOM]
        self._varying = flow.downstream(_results(starts))
        # Where declared sizes may be wrong.
        self._loosely_typed = flow.downstream(_results(op for op in self._ops if op.blocks or program.legacy))
        self.after_random = flow.downstream(_results(op for op in program.body.walk() if op.name in RANDOM))
        self.random = self._find_random()
        self.sampling_blocks = [op for op in self._ops if op.blocks and _contains(op, RANDOM)]
        loops = [op for op in self._ops if op.name == "while"]
        self.greedy_decoders = [op for op in loops if _contains(op, _CHOOSING) and _contains(op, _SCORING)]
        computed = list(_results(op for op in program.body.walk() if op.name not in _GIVEN))
        self._after_coarse = {
            name: flow.downstream((value for value in computed if _dtype_name(value) == name), _carries_rounding)
            for name in COARSE_TYPES
        }

    def coarse_types_before(self, value: Value) -> list[str]:
        return [name for name, values in self._after_coarse.items() if value in values]

    def everything(self) -> list[Value]:
        return self._fetchable(_results(self._ops))

    def random_numbers(self) -> list[Value]:
        return self._fetchable(value for value in _results(self._ops) if value in self.random)

    def rankings(self) -> list[Value]:
        """Indices from top-k, among which Paddle orders exact ties as it likes."""
        return self._fetchable(op.results[1] for op in self._ops if op.name in ("topk", "argsort"))

    def before_discontinuities(self) -> list[Value]:
        return self._float_operands_of(filter(is_discontinuous, self._ops))

    def before_random(self) -> list[Value]:
        return self._float_operands_of(op for op in self._ops if self.random.intersection(op.results))

    def before_losses(self) -> list[Value]:
        """The operands of the last few operators that lose information."""
        lossy = (op for op in self._ops if is_discontinuous(op) or op.name in _SATURATING)
        return self._float_operands_of(lossy)[-_LOOK_BACK:]

    def entering(self, op: Op) -> list[Value]:
        """What a loop or branch reads that can be fed to it, so that its body can run without all that came before."""
        top_level = set(_results(self._ops)) - self._loosely_typed
        return self._fetchable(value for value in read_by(op) if value in top_level)

    def _find_random(self) -> set[Value]:
        """The values that the two engines cannot agree on, even if given the same numbers for all earlier ones."""
        found: set[Value] = set()
        for op in self._ops:
            hidden = [value for value in read_by(op) if value in found and not self._fetchable([value])]
            if op.name in RANDOM or hidden:  # What Paddle cannot fetch, such as a list, cannot be given to our graph.
                found.update(op.results)
            elif op.blocks:
                draws = _results(inner for inner in within(op) if inner.name in RANDOM)
                found.update(self._flow.downstream(draws).intersection(op.results))
        return found

    def _float_operands_of(self, ops: Iterable[Op]) -> list[Value]:
        top_level = set(_results(self._ops))
        return self._fetchable(value for op in ops for value in _float_operands(op) if value in top_level)

    def _fetchable(self, values: Iterable[Value]) -> list[Value]:
        return [
            value
            for value in dict.fromkeys(values)
            if value in self._varying and self._flow.uses.get(value) and is_saved_tensor(value)
            if value.producer and value.producer.name not in _GIVEN
        ]


def is_saved_tensor(value: Value) -> bool:
    """Whether it is a real, dense tensor of the program as Paddle has it."""
    return value.id is not None and isinstance(value.type, TensorType) and value.type.dtype.kind != "c"


def is_discontinuous(op: Op) -> bool:
    if op.name == "cast":
        return not _is_float(op.results[0]) and any(_float_operands(op))
    if op.name in _DISCONTINUOUS or op.name.startswith("fake_"):
        return any(_float_operands(op))
    return any(is_discontinuous(inner) for block in op.blocks for inner in block.ops)


def _results(ops: Iterable[Op]) -> Iterator[Value]:
    return (result for op in ops for result in op.results)


def _contains(op: Op, names: frozenset[str]) -> bool:
    return any(inner.name in names for inner in within(op))


def _dtype_name(value: Value) -> str:
    return "" if value.type is None or isinstance(value.type, VectorType) else value.type.dtype.name


def _carries_rounding(value: Value) -> bool:
    """Sizes, indices and truth values must be equal, so they pass no error on."""
    return not _dtype_name(value).startswith(("int", "uint", "bool"))


def _is_float(value: Value) -> bool:
    return isinstance(value.type, TensorType) and value.type.dtype.kind in "fV"  # NumPy files bfloat16 under V.


def _float_operands(op: Op) -> Iterator[Value]:
    for operand in read_by(op):
        if operand.producer and operand.producer.name == "builtin.combine":
            yield from _float_operands(operand.producer)
        elif _is_float(operand):
            yield operand
