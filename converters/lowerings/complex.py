"""Operators on complex tensors, in terms of the real lowerings."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from converters.errors import Decline
from converters.graph.builder import Builder, Complex, Var
from converters.lowerings.operands import broadcast_sizes, result_dtype
from converters.lowerings.registry import LOWERINGS, keywords_for, lowering
from converters.lowerings.unary import atan2, elementary, floating
from converters.paddle_model.program import Op, TensorType, Type, Value, VectorType

Number = Var | Complex


def _promoted(g: Builder, x: Number) -> Complex:
    return x if isinstance(x, Complex) else Complex(x, g.full(x.sizes(), 0, x.dtype).hint(x.shape))


def _part_dtype(op: Op) -> np.dtype:
    return np.finfo(result_dtype(op)).dtype


def _converted(g: Builder, x: Number, op: Op) -> Complex:
    """In the dtype of the operator's result."""
    x = _promoted(g, x)
    return Complex(x.real.astype(_part_dtype(op)), x.imag.astype(_part_dtype(op)))


def part_type(kind: TensorType) -> TensorType:
    return replace(kind, dtype=np.finfo(kind.dtype).dtype) if kind.dtype.kind == "c" else kind


def _with_real_tensors(kind: Type) -> Type:
    if isinstance(kind, VectorType):
        return VectorType(tuple(map(_with_real_tensors, kind.items)))
    return part_type(kind) if isinstance(kind, TensorType) else kind


def _as_real_operator(g: Builder, op: Op, *operands: Any, **changes: Any) -> Any:
    """Runs the real lowering of `op` on other operands."""
    function = LOWERINGS[op.name]
    real_op = replace(op, results=[Value(_with_real_tensors(result.type)) for result in op.results])
    return function(g, *operands, **keywords_for(function, real_op) | changes)


def _part(item: Any, name: str) -> Any:
    if isinstance(item, list):
        return [_part(inner, name) for inner in item]
    return getattr(item, name) if isinstance(item, Complex) else item


def _paired(real: Any, imag: Any) -> Any:
    if isinstance(real, list | tuple):
        return type(real)(map(_paired, real, imag))
    return Complex(real, imag)


@lowering(
    *("reshape", "squeeze", "unsqueeze", "transpose", "concat", "stack", "split"),
    *("unbind", "unstack", "expand", "broadcast_tensors", "tile", "flip", "roll"),
    *("slice", "strided_slice", "set_value_with_tensor", "gather", "gather_nd", "index_select"),
    *("where", "tril", "triu", "diagonal", "trace", "frame", "cumsum", "add_n"),
    "round",
    complex=True,
)
def partwise(g: Builder, *operands: Any, op: Op) -> Any:
    """For operators that never mix real and imaginary parts."""
    return _paired(*(_as_real_operator(g, op, *_part(list(operands), name)) for name in ("real", "imag")))


@lowering("mean", complex=True)
def mean(g: Builder, x: Complex, axis: Any, *, op: Op) -> Complex:
    """The mean of nothing is a real NaN."""
    result = partwise(g, x, axis, op=op)
    return Complex(result.real, g.Where(g.Equal(g.Size(x.imag), 0), 0, result.imag))


@lowering("sum", complex=True)
def total(g: Builder, x: Number, axis: Any, *, op: Op) -> Complex:
    x = _converted(g, x, op)
    return Complex(*(_as_real_operator(g, op, part, axis, dtype=None) for part in (x.real, x.imag)))


@lowering("pad", "pad3d", complex=True)
def pad(g: Builder, x: Complex, *operands: Any, op: Op) -> Complex:
    """The fill value is real."""
    real = _as_real_operator(g, op, x.real, *operands)
    if op.name == "pad3d":
        return Complex(real, _as_real_operator(g, op, x.imag, *operands, pad_value=0.0))
    return Complex(real, _as_real_operator(g, op, x.imag, g.const(0.0)))


@lowering("shape", "shape64", "numel", complex=True)
def measure(g: Builder, x: Complex, *, op: Op) -> Var:
    return _as_real_operator(g, op, x.real)


@lowering("complex", complex=True)
def from_parts(g: Builder, real: Var, imag: Var) -> Complex:
    if real.shape == imag.shape and None not in real.shape:
        return Complex(real, imag)
    sizes = broadcast_sizes(g, [real, imag])
    return Complex(real.expand(sizes), imag.expand(sizes))


@lowering("real")
@lowering("real", complex=True)
def real_part(g: Builder, x: Number) -> Var:
    return _promoted(g, x).real


@lowering("imag")
@lowering("imag", complex=True)
def imaginary_part(g: Builder, x: Number) -> Var:
    return _promoted(g, x).imag


@lowering("conj")
@lowering("conj", complex=True)
def conjugate(g: Builder, x: Number) -> Number:
    return Complex(x.real, -x.imag) if isinstance(x, Complex) else x


@lowering("angle")
@lowering("angle", complex=True)
def angle(g: Builder, x: Number) -> Var:
    if isinstance(x, Complex):
        return atan2(g, x.imag, x.real)
    x = floating(x)
    return g.Where(g.IsNaN(x), x, (x < 0).astype(x.dtype) * math.pi)


@lowering("abs", complex=True)
def magnitude(g: Builder, x: Complex) -> Var:
    real, imag = x.real.astype(np.float64), x.imag.astype(np.float64)  # Squares overflow or vanish in float32.
    return g.Sqrt(real * real + imag * imag).astype(x.real.dtype)


@lowering("as_real", complex=True)
def as_real(g: Builder, x: Complex) -> Var:
    return g.Concat(x.real[..., None], x.imag[..., None], axis=-1)


@lowering("as_complex", complex=True)
def as_complex(g: Builder, x: Var) -> Complex:
    return Complex(x[..., 0], x[..., 1])


@lowering("cast", complex=True)
def cast(g: Builder, x: Number, *, op: Op) -> Number:
    if result_dtype(op).kind == "c":
        return _converted(g, x, op)
    x = _promoted(g, x)
    return x.real.astype(bool) | x.imag.astype(bool) if result_dtype(op).kind == "b" else x.real


def _filled(g: Builder, value: Number, sizes: Any, op: Op) -> Complex:
    value = _converted(g, value, op)
    return Complex(value.real.scalar().expand(sizes), value.imag.scalar().expand(sizes))


def _constant(g: Builder, value: Any) -> Complex:
    array = np.asarray(value, np.complex128)
    return Complex(g.const(array.real.copy()), g.const(array.imag.copy()))


@lowering("full", complex=True)
def full(g: Builder, *, shape: list[int], value: complex, op: Op) -> Complex:
    return _filled(g, _constant(g, value), shape, op)


@lowering("full_like", complex=True)
def full_like(g: Builder, x: Number, value: Number, *, op: Op) -> Number:
    if result_dtype(op).kind != "c":
        return _as_real_operator(g, op, real_part(g, x), real_part(g, value))
    return _filled(g, value, real_part(g, x).sizes(), op)


@lowering("full_with_tensor", complex=True)
def full_with_tensor(g: Builder, value: Number, sizes: Any, *, op: Op) -> Complex:
    return _filled(g, value, sizes, op)


@lowering("assign_value", complex=True)
def assign_value(g: Builder, *_: Any, shape: list[int], values: list[complex]) -> Complex:
    return _constant(g, np.reshape(values, shape))


@lowering("add", "subtract", complex=True)
def add_or_subtract(g: Builder, x: Number, y: Number, *, op: Op) -> Complex:
    return partwise(g, _converted(g, x, op), _converted(g, y, op), op=op)


def _product(x: Complex, y: Complex, times: Callable[[Var, Var], Var]) -> Complex:
    return Complex(times(x.real, y.real) - times(x.imag, y.imag), times(x.real, y.imag) + times(x.imag, y.real))


@lowering("multiply", "matmul", "kron", complex=True)
def bilinear(g: Builder, x: Number, y: Number, *, op: Op) -> Complex:
    return _product(_converted(g, x, op), _converted(g, y, op), lambda a, b: _as_real_operator(g, op, a, b))


@lowering("einsum", complex=True)
def einsum(g: Builder, operands: list[Number], *, op: Op) -> Complex:
    """Sums over every choice of one part from each operand."""
    terms: list[tuple[int, list[Var]]] = [(0, [])]  # Each with its power of i.
    for x in (_converted(g, operand, op) for operand in operands):
        terms = [(power + k, [*parts, part]) for power, parts in terms for k, part in enumerate((x.real, x.imag))]
    sums: list[list[Var]] = [[], []]
    for power, parts in terms:
        term = _as_real_operator(g, op, parts)
        sums[power % 2].append(term if power % 4 < 2 else -term)
    return Complex(g.Sum(*sums[0]), g.Sum(*sums[1]))


@lowering("divide", complex=True)
def divide(g: Builder, x: Number, y: Number, *, op: Op) -> Complex:
    x, y = _converted(g, x, op), _converted(g, y, op)
    size = magnitude(g, y)
    return _product(Complex(x.real / size, x.imag / size), Complex(y.real / size, -y.imag / size), g.Mul)


@lowering("scale", complex=True)
def scale(g: Builder, x: Complex, factor: Number, *, bias: complex, bias_after_scale: bool, op: Op) -> Complex:
    def shifted(z: Complex) -> Complex:
        return Complex(z.real + bias.real, z.imag + bias.imag) if bias else z

    x = x if bias_after_scale else shifted(x)
    by = _converted(g, factor, op)
    by = Complex(by.real.scalar(), by.imag.scalar())
    x = _product(x, by, g.Mul) if isinstance(factor, Complex) else Complex(x.real * by.real, x.imag * by.real)
    return shifted(x) if bias_after_scale else x


def _polar(g: Builder, size: Var, phase: Var) -> Complex:
    return Complex(size * elementary("Cos", g, phase), size * elementary("Sin", g, phase))


@lowering("exp", complex=True)
def exp(g: Builder, x: Complex) -> Complex:
    return _polar(g, g.Exp(x.real), x.imag)


@lowering("log", complex=True)
def log(g: Builder, x: Complex) -> Complex:
    return Complex(g.Log(magnitude(g, x)), angle(g, x))


@lowering("pow", "elementwise_pow", "square", "sqrt", "reciprocal", complex=True)
def power(g: Builder, x: Number, y: Number | None = None, *, op: Op) -> Complex:
    x = _converted(g, x, op)
    if y is None:
        exponent = {"square": 2.0, "sqrt": 0.5, "reciprocal": -1.0}.get(op.name) or op.attrs["y"]
    else:
        y = _promoted(g, y)
        if y.real.known("the exponent").size > 1 or y.real.rank > x.real.rank or y.imag.known("the exponent").any():
            raise Decline("the exponent is not one real number")
        exponent = y.real.known("the exponent").item()
    if exponent == 2:
        return _product(x, x, g.Mul)
    return _polar(g, g.Pow(magnitude(g, x), g.const(exponent, x.real.dtype)), angle(g, x) * exponent)
