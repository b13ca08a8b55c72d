"""Random numbers: Paddle's distributions, drawn from ONNX Runtime's generator."""

from __future__ import annotations

import math

import numpy as np

from converters.errors import Decline
from converters.graph.builder import Builder, Var
from converters.lowerings.operands import IntArray, result_dtype
from converters.lowerings.registry import lowering
from converters.lowerings.searching import searchsorted, topk
from converters.lowerings.special import erfinv
from converters.lowerings.unary import floating
from converters.paddle_model.program import Op


def _draw(g: Builder, op_type: str, sizes: IntArray | list[int], dtype: np.dtype | type, seed: int = 0) -> Var:
    """Standard uniform or normal numbers, in float64 or else float32."""
    if seed:
        raise Decline("a fixed seed asks for the very numbers of Paddle's generator")
    return g.emit(f"Random{op_type}Like", g.full(sizes, 0, np.float64 if dtype == np.float64 else np.float32))


def _between(unit: Var, low: Var | float, high: Var | float) -> Var:
    low, high = (bound.astype(unit.dtype).scalar() if isinstance(bound, Var) else bound for bound in (low, high))
    return unit * (high - low) + low


def _exponential(g: Builder, like: Var) -> Var:
    return -g.Log(1 - _draw(g, "Uniform", like.sizes(), np.float64))


@lowering("uniform")
def uniform(g: Builder, sizes: IntArray, low: Var, high: Var, *, seed: int, op: Op) -> Var:
    return _between(_draw(g, "Uniform", sizes, result_dtype(op), seed), low, high)


@lowering("uniform_inplace")
def uniform_like(g: Builder, x: Var, *, min: float, max: float, seed: int) -> Var:
    return _between(_draw(g, "Uniform", x.sizes(), x.dtype, seed), min, max)


@lowering("uniform_random_batch_size_like")
def uniform_batch_size_like(
    g: Builder, x: Var, *, shape: list[int], input_dim_idx: int, output_dim_idx: int, op: Op
) -> Var:
    if op.attrs.get("diag_num"):
        raise Decline("it overwrites a diagonal")
    sizes = g.ints(shape[:output_dim_idx], x.size(input_dim_idx), shape[output_dim_idx + 1 :])
    return _between(_draw(g, "Uniform", sizes, result_dtype(op), op.attrs["seed"]), op.attrs["min"], op.attrs["max"])


@lowering("gaussian")
def gaussian(g: Builder, sizes: IntArray, *, mean: float, std: float, seed: int, op: Op) -> Var:
    return _draw(g, "Normal", sizes, result_dtype(op), seed) * std + mean


@lowering("gaussian_inplace")
def gaussian_like(g: Builder, x: Var, *, mean: float, std: float, seed: int, op: Op) -> Var:
    return gaussian(g, x.sizes(), mean=mean, std=std, seed=seed, op=op)


@lowering("truncated_gaussian_random")
def truncated_gaussian(
    g: Builder, *, shape: list[int], mean: float, std: float, seed: int, a: float = -2.0, b: float = 2.0
) -> Var:
    spread = std * math.sqrt(2)
    low, high = (math.erf((bound - mean) / spread) for bound in (a, b))
    return g.Clip(erfinv(g, _between(_draw(g, "Uniform", shape, np.float64, seed), low, high)) * spread + mean, a, b)


@lowering("randint")
def randint(g: Builder, sizes: IntArray, *, low: int, high: int) -> Var:
    return (_draw(g, "Uniform", sizes, np.float64) * float(high - low)).astype(np.int64) + low


@lowering("random")
def randint_like(g: Builder, x: Var, *, op: Op) -> Var:
    return randint(g, x.sizes(), low=op.attrs["from"], high=op.attrs["to"])


@lowering("randperm")
def randperm(g: Builder, *, n: int) -> Var:
    return topk(g, _draw(g, "Uniform", [n], np.float64).hint([n]), n)[1]


@lowering("bernoulli")
def bernoulli(g: Builder, x: Var) -> Var:
    return _draw(g, "Uniform", x.sizes(), x.dtype) < floating(x)


@lowering("exponential")
def exponential(g: Builder, x: Var, *, lam: float) -> Var:
    return _exponential(g, x) / lam


@lowering("multinomial")
def multinomial(g: Builder, x: Var, count: Var, *, replacement: bool) -> Var:
    weights = x.astype(np.float64)
    if not replacement:  # The order in which exponential clocks with these rates ring.
        return topk(g, (weights / _exponential(g, x)).hint(x.shape), count)[1]
    running = g.CumSum(weights, -1)
    unit = _draw(g, "Uniform", [x.sizes(0, -1), count], np.float64).hint([None] * x.rank)
    return searchsorted(g, running, unit * running[..., -1:], right=True)
