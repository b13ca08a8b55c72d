"""Error, gamma and Bessel functions. ONNX has only a float32 Erf, so the rest are series summed in float64."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.polynomial import Polynomial

from converters.graph.builder import Builder, Var
from converters.lowerings.registry import lowering

_ERF_LIMIT = 6  # Beyond this, erf rounds to 1 in float64.
_KNOTS_PER_UNIT = 512
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730}
_GAMMA_SHIFT = 8  # From here on, the asymptotic series are good to about 1e-13.
_BESSEL_SWITCH = 15  # The power series serves below this, the asymptotic one above.


def _polynomial(x: Var, coefficients: Sequence[Any]) -> Var:
    """Coefficients run from the constant term up; there are at least two."""
    return functools.reduce(lambda total, coefficient: x * total + coefficient, reversed(coefficients))


@functools.cache
def _erf_taylor_tables(complement: bool) -> list[np.ndarray]:
    knots = np.arange(_ERF_LIMIT * _KNOTS_PER_UNIT + 1) / _KNOTS_PER_UNIT
    values = np.vectorize(math.erfc if complement else math.erf)(knots)
    slope = (-2 if complement else 2) / math.sqrt(math.pi) * np.exp(-(knots**2))
    return [values, slope, -knots * slope, (2 * knots**2 - 1) / 3 * slope]


def _tabulated_erf(g: Builder, size: Var, complement: bool = False) -> Var:
    """erf or erfc of a float64 that is not negative, as a cubic around the nearest knot."""
    size = g.Where(size < _ERF_LIMIT, size, _ERF_LIMIT)  # NaN must not become an index.
    knot = g.Round(size * _KNOTS_PER_UNIT)
    index = knot.astype(np.int64)
    coefficients = [g.Gather(g.const(table), index) for table in _erf_taylor_tables(complement)]
    return _polynomial(size - knot / _KNOTS_PER_UNIT, coefficients)


@lowering("erf")
def erf(g: Builder, x: Var) -> Var:
    return g.Sign(x) * _tabulated_erf(g, g.Abs(x)) if x.dtype == np.float64 else g.Erf(x)


@lowering("erfinv")
def erfinv(g: Builder, x: Var) -> Var:
    """Newton's method on erfc from Winitzki's approximation. Paddle gives infinities outside [-1, 1]."""
    x = ((x * 0.5 + 0.5) * 2 - 1).astype(np.float64)  # Paddle rounds it to a probability first.
    size, half_root_pi = g.Abs(x), math.sqrt(math.pi) / 2
    log = g.Log((1 - size) * (1 + size))
    middle = 2 / (math.pi * 0.147) + log / 2
    root = g.Sqrt(g.Sqrt(middle * middle - log / 0.147) - middle)
    for _ in range(3):
        root = root + (_tabulated_erf(g, root, complement=True) - (1 - size)) * g.Exp(root * root) * half_root_pi
    return g.Sign(x) * g.Where(size < 1e-4, size * half_root_pi, g.Where(size >= 1, math.inf, root))


def _reflected(g: Builder, x: Var) -> tuple[Var, Var]:
    """A positive argument for the series, and pi * x reduced so that its sine is exactly 0 at the poles."""
    return g.Where(x > 0, x, 1 - x), (x - g.Round(x)) * math.pi


@lowering("lgamma", "gammaln")
def lgamma(g: Builder, x: Var) -> Var:
    """Stirling's series, after shifting the argument up."""
    x = x.astype(np.float64)
    positive, angle = _reflected(g, x)
    is_small = positive < _GAMMA_SHIFT
    z = g.Where(is_small, positive + _GAMMA_SHIFT, positive)
    rising = functools.reduce(operator.mul, (positive + k for k in range(1, _GAMMA_SHIFT)), positive)
    tail = _polynomial(1 / (z * z), [number / (k * (k - 1)) for k, number in _BERNOULLI.items()]) / z
    value = (z - 0.5) * g.Log(z) - z + math.log(2 * math.pi) / 2 + tail - g.Where(is_small, g.Log(rising), 0)
    value = g.Where(x > 0, value, math.log(math.pi) - g.Log(g.Abs(g.Sin(angle))) - value)
    return g.Where(g.IsInf(x), math.inf, g.Where(g.Equal(x, 1) | g.Equal(x, 2), 0, value))


@lowering("digamma", "polygamma")
def polygamma(g: Builder, x: Var, *, n: int = 0) -> Var:
    x = x.astype(np.float64)
    positive, angle = _reflected(g, x)
    value = _polygamma_of_positive(g, positive, n)
    derivative = Polynomial([0, math.pi])  # Of pi * cot(pi * x), as a polynomial in that cotangent.
    for _ in range(n):
        derivative = derivative.deriv() * Polynomial([-math.pi, 0, -math.pi])
    mirrored = (-1) ** n * value - _polynomial(g.Cos(angle) / g.Sin(angle), derivative.coef.tolist())
    pole = (-1) ** (n + 1) * math.inf if n else g.Where(g.Equal(x, 0), -1 / x, math.nan)
    return g.Where(x > 0, value, g.Where(g.Equal(x, g.Floor(x)), pole, mirrored))


def _polygamma_of_positive(g: Builder, x: Var, n: int) -> Var:
    """Sums the first terms of the Hurwitz zeta series, and the rest by Euler-Maclaurin."""
    count = _GAMMA_SHIFT + n
    z = x + count
    head = functools.reduce(operator.add, (g.Pow(x + k, -n - 1.0) for k in range(count)))
    terms = [0, *(number * math.factorial(k + n - 1) / math.factorial(k) for k, number in _BERNOULLI.items())]
    tail = g.Pow(z, -float(n)) * (math.factorial(n) / 2 / z + _polynomial(1 / (z * z), terms))
    integral = math.factorial(n - 1) * g.Pow(z, -float(n)) if n else -g.Log(z)
    return (-1) ** (n + 1) * (math.factorial(n) * head + integral + tail)


def _bessel(order: int, scaled: bool, g: Builder, x: Var) -> Var:
    """The modified Bessel function of the first kind; when scaled, times exp(-|x|)."""
    x = x.astype(np.float64)
    size = g.Abs(x)
    near = _polynomial(x * x / 4, [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(28)])
    near = near * size / 2 if order else near
    ratios = [((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, 13)]
    far = _polynomial(1 / size, np.cumprod([1, *ratios]).tolist()) / g.Sqrt(2 * math.pi * size)
    near, far = (near * g.Exp(-size), far) if scaled else (near, far * g.Exp(size))
    value = g.Where(size < _BESSEL_SWITCH, near, far)
    return value * g.Sign(x) if order else value


for _order in (0, 1):
    lowering(f"i{_order}")(functools.partial(_bessel, _order, False))
    lowering(f"i{_order}e")(functools.partial(_bessel, _order, True))
