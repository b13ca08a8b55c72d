"""How far a candidate's results agree with the float32 model's, from 0 to 1.

A metric takes two lists, with the list of outputs for each sample. Those here judge the first output, except `close`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from converters.runtime.tolerance import relative_error

Results = list[list[np.ndarray]]
Metric = Callable[[Results, Results], float]


class Share(float):
    """The share of `count` results that agree."""

    count: int

    @classmethod
    def of(cls, agreements: Sequence[bool] | np.ndarray) -> Share:
        share = cls(np.mean(agreements) if len(agreements) else 1)
        share.count = len(agreements)
        return share


def expected(agreement: float) -> float:
    """On new inputs, by Laplace's rule of succession: 32 results that all agree suggest 97%, not 100%."""
    return (agreement * agreement.count + 1) / (agreement.count + 2) if isinstance(agreement, Share) else agreement


def _pairs(want: Results, got: Results) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    return ((theirs[0], ours[0]) for theirs, ours in zip(want, got))


def close(want: Results, got: Results) -> float:
    return 1 - relative_error(want, got)


def top1(want: Results, got: Results) -> float:
    """The share of rows with the same best class, along the last axis."""
    return Share.of(np.concatenate([np.ravel(a.argmax(-1) == b.argmax(-1)) for a, b in _pairs(want, got)]))


def text(want: Results, got: Results) -> float:
    """The share of lines that read the same, from CTC scores [line, step, class] whose class 0 is the blank."""

    def read(scores: np.ndarray) -> list[int]:
        best = scores.argmax(-1)
        return best[(best != 0) & (np.diff(best, prepend=0) != 0)].tolist()

    return Share.of([read(x) == read(y) for a, b in _pairs(want, got) for x, y in zip(a, b)])


def mask(want: Results, got: Results) -> float:
    """Intersection over union, for probability maps cut at a half."""
    a, b = (np.concatenate([outputs[0].ravel() > 0.5 for outputs in side]) for side in (want, got))
    return float((a & b).sum() / (a | b).sum()) if (a | b).any() else 1.0


def boxes(want: Results, got: Results) -> float:
    """For rows of (class, score, x1, y1, x2, y2): the share of confident boxes on either side that the other has."""
    found = []
    for a, b in _pairs(want, got):
        low, high = np.maximum(a[:, None, 2:4], b[:, 2:4]), np.minimum(a[:, None, 4:6], b[:, 4:6])
        shared = (high - low).clip(0).prod(-1)
        areas = [(x[:, 4:6] - x[:, 2:4]).prod(-1) for x in (a, b)]
        matches = (shared > 0.7 * (areas[0][:, None] + areas[1] - shared)) & (a[:, None, 0] == b[:, 0])
        found += [matches.any(1)[a[:, 1] > 0.5], matches.any(0)[b[:, 1] > 0.5]]
    return Share.of(np.concatenate(found))


def ranking(want: Results, got: Results) -> float:
    """The share of rows with the same nearest neighbour by cosine. A sequence of vectors counts as its mean."""

    def neighbours(results: Results) -> np.ndarray:
        rows = np.concatenate([out[0].reshape(len(out[0]), -1, out[0].shape[-1]).mean(1) for out in results])
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        return np.array([np.delete(rows @ row, index).argmax() for index, row in enumerate(rows)])

    return Share.of(neighbours(want) == neighbours(got))


def risk(metric: Metric, want: Results, got: Results) -> float:
    """The share of results that would disagree on new samples.

    Counting a few flipped choices says little. But scores that are off by four times as much, one way or the other,
    flip about four times as many.
    """
    seen = 1 - metric(want, got)
    if metric not in (top1, text, ranking):
        return seen
    if any(a.shape != b.shape or a.dtype.kind != "f" for a, b in _pairs(want, got)):
        return seen
    shares = [1 - metric(want, [[a + (b - a) * factor] for a, b in _pairs(want, got)]) for factor in (-4, 4)]
    return max(seen, sum(shares) / 8)


METRICS: dict[str, Metric] = {metric.__name__: metric for metric in (close, top1, text, mask, boxes, ranking)}
