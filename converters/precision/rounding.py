"""Rounds a layer's weights so that their errors cancel on the inputs that it really gets.

The weights of one input are rounded at a time, and those of the inputs still to come make up for the error as far as
the inputs are correlated (GPTQ, by Frantar and others). The bias takes the error that remains on average.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

_LARGEST = 127
_GROUP = 1152  # Inputs whose correlations are kept. The memory and the time grow with this.
_BATCH = 64  # Inputs whose errors are passed on in one matrix product.
_DAMPING = 0.02  # Of the mean variance. It keeps chance correlations from being trusted.


@dataclass(frozen=True)
class Rounded:
    integers: np.ndarray  # [inputs, outputs]
    steps: np.ndarray  # For each output.
    shift: np.ndarray  # To add to the bias.


class Moments:
    """The mean and the covariance of the rows that a layer multiplies by its weights."""

    def __init__(self, width: int) -> None:
        self.groups = np.array_split(np.arange(width), -(-width // _GROUP))
        self._origin: np.ndarray | None = None  # Near the mean, so that float32 sums keep the covariance.
        self._count, self._sum = 0, np.zeros(width)
        self._products = [np.zeros((len(group),) * 2, np.float32) for group in self.groups]

    def add(self, rows: np.ndarray) -> None:
        if not len(rows := rows[np.isfinite(rows).all(axis=1)]):
            return
        self._origin = rows.mean(axis=0) if self._origin is None else self._origin
        rows = rows - self._origin
        self._count, self._sum = self._count + len(rows), self._sum + rows.sum(axis=0)
        for group, products in zip(self.groups, self._products):
            part = rows[:, group[0] : group[-1] + 1]
            products += part.T @ part

    @property
    def mean(self) -> np.ndarray:
        return self._sum if self._origin is None else self._origin + self._sum / self._count

    def damped_covariance(self, index: int) -> np.ndarray:
        """With few rows for its size it is mostly chance, and is damped more."""
        group, count = self.groups[index], max(self._count, 1)
        offset = self._sum[group] / count
        covariance = self._products[index] / count - np.outer(offset, offset)
        variances = covariance.diagonal().clip(0)
        return covariance + np.diag(_DAMPING * (variances.mean() or 1) + variances * len(group) / count)


def round_weights(weight: np.ndarray, moments: Moments | None, finest: np.ndarray | float = 1e-30) -> Rounded:
    """`weight` is [inputs, outputs]. Without moments, each goes to the nearest step."""
    steps = np.maximum(np.abs(weight).max(axis=0) / _LARGEST, finest).astype(np.float32)
    exact = weight / steps
    if moments is None:
        return Rounded(np.rint(exact).astype(np.int8), steps, np.zeros(len(steps)))
    integers = np.concatenate(
        [_compensated(exact[group], moments.damped_covariance(k)) for k, group in enumerate(moments.groups)]
    )
    return Rounded(integers.astype(np.int8), steps, moments.mean @ (exact - integers) * steps)


def _compensated(exact: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    # With covariance = L D L', the error is least if each input takes on L's share of the errors of those after it.
    order = np.argsort(covariance.diagonal())  # The loudest go first, with the most others to make up for them.
    lower = np.linalg.cholesky(covariance[np.ix_(order, order)])
    shares = np.ascontiguousarray((lower / lower.diagonal()).T, np.float32)
    wanted, integers, errors = exact[order], np.empty_like(exact), np.zeros_like(exact)
    for end in range(len(exact), 0, -_BATCH):
        start = max(0, end - _BATCH)
        aims = wanted[start:end] + shares[start:end, end:] @ errors[end:]
        for row in reversed(range(start, end)):
            aim = aims[row - start] + shares[row, row + 1 : end] @ errors[row + 1 : end]
            integers[order[row]] = rounded = np.rint(aim).clip(-_LARGEST, _LARGEST)
            errors[row] = wanted[row] - rounded
    return integers
