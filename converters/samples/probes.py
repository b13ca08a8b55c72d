"""Makes up inputs for a model. Nothing says which sizes it accepts, so each probe is a series of guesses."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from converters.options import Feeds
from converters.samples.inputs import Input, Shapes

_BOXES = 24
_MAX_ELEMENTS = 2**24  # Of an input that is made long to cover a window.
_LARGE_ELEMENTS = 2**19
_PLAIN_INTEGERS = ("plain", "indices", "numbers", "bounds")

Fit = Callable[[Shapes], Shapes | None]  # Changes sizes to those that the model needs.


@dataclass(frozen=True)
class _Sizes:
    """What unknown sizes become."""

    batch: int
    image: tuple[int, int]  # The last two axes of a tensor with four or more.
    length: int  # Every other axis,
    depth: int = 6  # but no more than this before an image of a volume.


@dataclass(frozen=True)
class _Values:
    low: float
    high: float
    ints: range


# Odd sizes first, to expose rounding in windows; feature pyramids need multiples of 32, and detectors enough anchors.
_SINGLE = [_Sizes(1, (64, 96), 12), _Sizes(1, (160, 160), 32), _Sizes(1, (320, 320), 64), _Sizes(1, (640, 640), 128)]
_BATCHED = [_Sizes(2, (45, 59), 7), _Sizes(2, (96, 64), 8), _Sizes(2, (160, 192), 32), _Sizes(2, (320, 320), 64)]
_USUAL = _Sizes(1, (320, 320), 128)
_VALUES = [
    _Values(-2, 2, range(4)),
    _Values(0.05, 1, range(1, 3)),
    _Values(-2, 2, range(2)),
    _Values(0.05, 1, range(1)),
]


def series(inputs: Sequence[Input], least_length: int, fit: Fit) -> list[Iterator[Feeds]]:
    """Two series, of which the second has a batch above 1 if the model allows one.

    `least_length` is what the model's windows need. `fit` is asked only once the guesses have run out.
    """
    fixed = sorted({size for item in inputs for size in item.shape if size and 1 < size <= 64})
    # For inputs that must agree with each other in ways that only equal sizes are sure to satisfy.
    cubes = [[_Sizes(size, (size, size), size) for size in sizes] for sizes in ((4, *fixed[:3]), (3, *fixed[:3]))]
    single, batched = (0, 0) if any(item.kind == "indices" for item in inputs) else (2, 3)
    guesses = [
        [*_SINGLE[:single], *cubes[0], *_SINGLE[single:]],
        [*_BATCHED[:batched], *cubes[1], *_BATCHED[batched:]],
    ]
    return [
        _filled(inputs, _layouts(inputs, sizes, n, least_length, fit), seed=n) for n, sizes in enumerate(guesses, 1)
    ]


def with_shapes(inputs: Sequence[Input], shapes: Shapes) -> Iterator[Feeds]:
    return _filled(inputs, [shapes], seed=0)


def for_timing(inputs: Sequence[Input], given: Mapping[str, Sequence[int]], seed: int) -> Feeds:
    """A free size of an input that is not in `given` is of a usual magnitude. Plain integers are ones."""
    batch = next((shape[0] for shape in given.values() if len(shape)), 1)
    shapes = {item: tuple(given.get(item.name) or _shape(item, replace(_USUAL, batch=batch), False)) for item in inputs}
    return _feeds(shapes, _Values(-1, 1, range(1, 2)), np.random.default_rng(seed))


def with_unusual_integers(inputs: Sequence[Input], feeds: Feeds) -> Iterator[Feeds]:
    """Variants of a probe that the model took: with integers that float32 and int32 cannot hold, and negative ones."""
    rng = np.random.default_rng(3)
    if large := {item.name: _large(feeds[item.name], rng) for item in inputs if item.kind == "numbers"}:
        yield feeds | large
    if last := {item.name: np.full_like(feeds[item.name], -1) for item in inputs if item.kind == "bounds"}:
        yield feeds | last


def shapes_of(inputs: Sequence[Input], feeds: Feeds) -> Shapes:
    return tuple(feeds[item.name].shape for item in inputs)


def is_large(feeds: Feeds) -> bool:
    return any(array.size >= _LARGE_ELEMENTS for array in feeds.values())


def has_a_length_of_one(inputs: Sequence[Input], feeds: Feeds) -> bool:
    return 1 in _free_lengths(inputs, shapes_of(inputs, feeds))


def _layouts(
    inputs: Sequence[Input], guesses: list[_Sizes], batch: int, least_length: int, fit: Fit
) -> Iterator[Shapes]:
    counted = any(item.kind == "counts" for item in inputs)

    def layout(guess: _Sizes) -> Shapes:
        return tuple(_shape(item, guess, counted) for item in inputs)

    found = list(map(layout, guesses))
    if least_length > 1:
        length = 2 * least_length + batch - 1  # Room for several windows; in the second series, with some left over.
        long = [_Sizes(batch, image, length, length) for image in ((length, length), (32, 32), (32, length))]
        found += [shapes for shapes in map(layout, long) if max(map(math.prod, shapes), default=0) <= _MAX_ELEMENTS]
    found.sort(key=lambda shapes: min(_free_lengths(inputs, shapes), default=least_length) < least_length)
    yield from dict.fromkeys(found)
    # Most sizes that are tied to each other are equal, so fitting starts from there.
    even, last = (layout(_Sizes(batch, (size, size), size)) for size in (9 - 2 * batch, 1))
    yield from (shapes for shapes in dict.fromkeys([fit(even), last]) if shapes and shapes not in found)


def _free_lengths(inputs: Sequence[Input], shapes: Shapes) -> list[int]:
    """The sizes, but for the batch, that the model leaves open."""
    pairs = (pair for item, shape in zip(inputs, shapes) for pair in zip(item.shape[1:], shape[1:]))
    return [size for declared, size in pairs if declared is None]


def _filled(inputs: Sequence[Input], layouts: Iterable[Shapes], seed: int) -> Iterator[Feeds]:
    rng = np.random.default_rng(seed)
    has_ints = any(item.dtype.kind in "iu" and item.kind in _PLAIN_INTEGERS for item in inputs)
    for shapes in layouts:
        for values in _VALUES if has_ints else _VALUES[:2]:
            yield _feeds(dict(zip(inputs, shapes)), values, rng)


def _feeds(shapes: dict[Input, tuple[int, ...]], values: _Values, rng: np.random.Generator) -> Feeds:
    return {item.name: np.array(_fill(item, shapes, values, rng), item.dtype) for item in shapes}


def _shape(item: Input, guess: _Sizes, counted: bool) -> tuple[int, ...]:
    rank = len(item.shape)
    guesses = [guess.batch, *[guess.length] * (rank - 1)]
    if rank >= 4:
        guesses = [guess.batch, *[min(guess.length, 3 if rank == 4 else guess.depth)] * (rank - 3), *guess.image]
    elif item.kind == "boxes" and rank == 2 and counted:
        guesses[0] = _BOXES
    return tuple(guessed if size is None else size for size, guessed in zip(item.shape, guesses))


def _large(like: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Neighbours, so that rounding merges them; and of both signs."""
    bases = [2**32, 2**24, -(2**32), -(2**24)] if like.dtype == np.int64 else [2**24, -(2**24)]
    mixed = rng.choice(bases, like.shape) + rng.integers(1, 8, like.shape)
    return np.asarray(np.full_like(like, bases[0] + 3) if like.size == 1 else mixed, like.dtype)


def _fill(item: Input, shapes: dict[Input, tuple[int, ...]], values: _Values, rng: np.random.Generator) -> np.ndarray:
    shape, dtype = shapes[item], item.dtype
    image = next((other[-2:] for other in shapes.values() if len(other) == 4), (64, 64))
    if item.kind == "image_size" and shape[-1:] == (2,):
        return np.broadcast_to(image, shape)
    if item.kind == "image_size" and shape[-1:] == (3,):  # Paddle 1.x adds the scale.
        return np.broadcast_to((*image, 1), shape)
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
    if item.kind == "mask" and shape:  # Other values would outweigh the scores, and a causal mask with them.
        return (rng.random(shape) < 0.75) | (np.arange(shape[-1]) == 0)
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
