"""Makes up inputs for a model. Nothing says which sizes it accepts, so each probe is a series of guesses."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from converters.options import Feeds
from converters.verification.roles import Input

_BOXES = 24


@dataclass(frozen=True)
class _Sizes:
    """What unknown sizes become."""

    batch: int
    image: tuple[int, int]  # The last two axes of a tensor with four or more.
    length: int  # Every other axis.


@dataclass(frozen=True)
class _Values:
    low: float
    high: float
    ints: range


# Odd sizes first, to expose rounding in windows; feature pyramids need multiples of 32, and detectors enough anchors.
_SINGLE = [_Sizes(1, (64, 96), 12), _Sizes(1, (160, 160), 32), _Sizes(1, (320, 320), 64), _Sizes(1, (640, 640), 128)]
_BATCHED = [_Sizes(2, (45, 59), 7), _Sizes(2, (96, 64), 8), _Sizes(2, (160, 192), 32), _Sizes(2, (320, 320), 64)]
_LARGE = _Sizes(1, (256, 320), 12)
_VALUES = [
    _Values(-2, 2, range(4)),
    _Values(0.05, 1, range(1, 3)),
    _Values(-2, 2, range(2)),
    _Values(0.05, 1, range(1)),
]


def probe_series(inputs: Sequence[Input], large: bool) -> list[Iterator[Feeds]]:
    """Two series, of which the second has a batch above 1 if the model allows one.

    With `large`, the first starts at a size that reaches the forms that a graph keeps for large images.
    """
    fixed = sorted({size for item in inputs for size in item.type.shape if size and 1 < size <= 64})
    # For inputs that must agree with each other in ways that only equal sizes are sure to satisfy.
    cubes = [[_Sizes(size, (size, size), size) for size in sizes] for sizes in ((4, *fixed[:3]), (3, *fixed[:3]))]
    single, batched = (0, 0) if any(item.kind == "indices" for item in inputs) else (2, 3)
    first = [_LARGE] if large else []
    return [
        _series(inputs, [*first, *_SINGLE[:single], *cubes[0], *_SINGLE[single:], _Sizes(1, (1, 1), 1)], seed=1),
        _series(inputs, [*_BATCHED[:batched], *cubes[1], *_BATCHED[batched:], _Sizes(2, (1, 1), 1)], seed=2),
    ]


def _series(inputs: Sequence[Input], sizes: list[_Sizes], seed: int) -> Iterator[Feeds]:
    rng = np.random.default_rng(seed)
    counted = any(item.kind == "counts" for item in inputs)
    has_ints = any(item.type.dtype.kind in "iu" and item.kind in ("plain", "indices") for item in inputs)
    layouts = dict.fromkeys(tuple(_shape(item, guess, counted) for item in inputs) for guess in sizes)
    for shapes, values in itertools.product(layouts, _VALUES if has_ints else _VALUES[:2]):
        by_input = dict(zip(inputs, shapes))
        yield {item.name: np.asarray(_fill(item, by_input, values, rng)).astype(item.type.dtype) for item in inputs}


def _shape(item: Input, guess: _Sizes, counted: bool) -> tuple[int, ...]:
    rank = item.type.rank
    guesses = [guess.batch, *[guess.length] * (rank - 1)]
    if rank >= 4:
        guesses = [guess.batch, *[min(guess.length, 3 if rank == 4 else 6)] * (rank - 3), *guess.image]
    elif item.kind == "boxes" and rank == 2 and counted:
        guesses[0] = _BOXES
    return tuple(guessed if size is None else size for size, guessed in zip(item.type.shape, guesses))


def _fill(item: Input, shapes: dict[Input, tuple[int, ...]], values: _Values, rng: np.random.Generator) -> np.ndarray:
    shape, dtype = shapes[item], item.type.dtype
    image = next((other[-2:] for other in shapes.values() if len(other) == 4), (64, 64))
    if item.kind == "image_size" and shape[-1:] == (2,):
        return np.broadcast_to(image, shape)
    if item.kind == "scale":
        return rng.uniform(0.8, 1.25, shape)
    if item.kind == "boxes" and shape[-1:] == (4,):
        corners = rng.uniform(0, min(image) / 2, (*shape[:-1], 2))
        return np.concatenate([corners, corners + rng.uniform(0.1, 0.5, corners.shape) * min(image)], axis=-1)
    if item.kind == "counts" and len(shape) == 1 and shape[0]:
        total = next((other[0] for peer, other in shapes.items() if peer.kind == "boxes"), shape[0])
        return rng.multinomial(total, np.full(shape[0], 1 / shape[0]))
    if item.kind == "lengths" and len(shape) == 1:
        steps = next((other[1] for other in shapes.values() if len(other) > 1), 5)
        return np.maximum(steps - 2 * np.arange(shape[0]), 1)
    if item.kind == "matrix" and len(shape) > 1 and shape[-1] == shape[-2]:  # Well conditioned, positive definite.
        root = rng.uniform(-1, 1, shape)
        return root @ root.swapaxes(-1, -2) / shape[-1] + np.eye(shape[-1])
    if item.kind == "ids" and item.limit:
        return rng.integers(0, item.limit, shape)
    plain = _plain(shape, dtype, values, rng)
    if dtype.kind == "f" and len(shape) == 4 and shape[1] <= 4:  # Loud noise drives deep networks into overflow.
        return plain / 2
    return np.sort(plain) if item.kind == "sorted" and shape else plain


def _plain(shape: tuple[int, ...], dtype: np.dtype, values: _Values, rng: np.random.Generator) -> np.ndarray:
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.6)
    if dtype == np.uint8 and len(shape) >= 3:
        return rng.integers(0, 256, shape)
    if dtype.kind in "iu":  # A lone integer is often a trip count, and no trips would prove little.
        return np.full(shape, values.ints[-1]) if np.prod(shape) == 1 else rng.choice(values.ints, shape)
    real = np.asarray(rng.uniform(values.low, values.high, shape))
    return real + 1j * rng.uniform(values.low, values.high, shape) if dtype.kind == "c" else real
