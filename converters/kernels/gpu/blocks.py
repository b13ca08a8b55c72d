"""What all GPU kernels share: their arguments, their memory, and how they store a result.

Tensors are channels-last, with no gaps. A thread usually makes four channels of a pixel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

import numpy as np

from converters.kernels.epilogue import RESULT, Term
from converters.kernels.language import (
    FLOAT_BYTES,
    LINE_BYTES,
    Int,
    Value,
    at_most,
    ceiling,
    choose,
    emit,
    integer,
    perform,
    pick,
    round_up,
    shuffle,
    when,
)
from converters.kernels.layers.layer import Layer, Read, Tensor

LANES = 4
VECTOR_BYTES = LANES * FLOAT_BYTES
PLACE_WORDS = 4
GLOBAL, SHARED = 1, 3  # LLVM's numbers for the two kinds of memory. To a CPU they are all one.

L = TypeVar("L", bound=Layer)


def load_from(space: int, address: Int, lanes: int = LANES) -> Value:
    """The address must be a multiple of the size. No kernel reads the global memory that it writes."""
    kind, unchanging = f"<{lanes} x float>", ", !invariant.load !{}" if space == GLOBAL else ""
    return emit(kind, f"load {kind}, {_pointer(space, address)}, align {lanes * FLOAT_BYTES}{unchanging}")


def store_to(space: int, address: Int, value: Value) -> None:
    perform(f"store {value}, {_pointer(space, address)}, align {value.lanes * FLOAT_BYTES}")


def _pointer(space: int, address: Int) -> Value:
    return emit(f"ptr addrspace({space})", f"inttoptr {integer(address)} to ptr addrspace({space})")


def lane_of(vector: Value, lane: int, copies: int = LANES) -> Value:
    return shuffle(vector, None, [lane] * copies)


def gathered(addresses: Sequence[Int]) -> Value:
    return pick([(load_from(GLOBAL, address, 1), 0) for address in addresses])


def is_aligned(read: Read) -> bool:
    """Whether it can be loaded in whole vectors."""
    return not any(count % LANES for count in (read.first, read.count, read.tensor.channels))


def load_channels(read: Read, pixel: Int, channel: Int) -> Value:
    """Four, from a multiple of four on, given the address of the read's pixel. The last stands in for any past it."""
    if is_aligned(read):
        return load_from(GLOBAL, pixel + channel * FLOAT_BYTES)
    if read.count == 1:
        return lane_of(load_from(GLOBAL, pixel, 1), 0)
    return gathered([pixel + at_most(channel + lane, read.count - 1) * FLOAT_BYTES for lane in range(LANES)])


def with_lanes_past(vector: Value, channel: Int, count: int, filler: float) -> Value:
    """The vector from `channel` on, with `filler` for whatever lies past `count` channels."""
    if count % LANES == 0:
        return vector
    return pick([(choose(channel + lane < count, lane_of(vector, lane, 1), filler), 0) for lane in range(LANES)])


@dataclass(frozen=True)
class Place:
    """Where a tensor's channels lie in one run. The pixels of all its images are numbered together."""

    base: Int
    batch: Int
    height: Int
    width: Int
    pitch: int

    @classmethod
    def of(cls, tensor: Tensor, words: Sequence[Int], first_channel: int = 0) -> Place:
        """From its address and its sizes. Those that never change are written into the code."""
        sizes = [size if isinstance(size, int) else word for size, word in zip(tensor.sizes, words[1:])]
        return cls(words[0] + first_channel * FLOAT_BYTES, sizes[0], sizes[1], sizes[2], tensor.channels * FLOAT_BYTES)

    @property
    def pixels(self) -> Int:
        return self.batch * self.height * self.width

    def at(self, pixel: Int) -> Int:
        return self.base + pixel * self.pitch

    def number(self, image: Int, y: Int, x: Int) -> Int:
        """A batch of one image serves for any."""
        return (at_most(image, self.batch - 1) * self.height + y) * self.width + x

    def position(self, pixel: Int) -> tuple[Int, Int, Int]:
        """Its image, row and column."""
        row = pixel // self.width
        image = row // self.height
        return image, row - image * self.height, pixel - row * self.width


class Weights:
    """A layer's constants, which all its kernels share."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        self._offsets: dict[object, int] = {}

    def offset(self, key: object, array: np.ndarray) -> int:
        """Its last axis is padded to whole vectors."""
        if key not in self._offsets:
            self._offsets[key] = sum(round_up(item.nbytes, LINE_BYTES) for item in self.arrays)
            padding = [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % LANES)]
            self.arrays.append(np.ascontiguousarray(np.pad(array, padding), np.float32))
        return self._offsets[key]


class Block:
    """One thread's view of its block, as the kernel is written."""

    def __init__(self, layer: Layer, weights: Weights, arguments: Sequence[Int], barrier: Callable[[], None]) -> None:
        """`barrier` waits for all the block's threads, each of which must reach it."""
        self._layer, self._weights, self.barrier = layer, weights, barrier
        self.index, self.thread, self.shared, self._constants, self.setting, *words = arguments
        self.output = Place.of(layer.output, words)
        self._places = {
            read: Place.of(read.tensor, words[index * PLACE_WORDS :], read.first)
            for index, read in enumerate(layer.reads, 1)
        }

    def __getitem__(self, read: Read) -> Place:
        return self._places[read]

    def constant(self, key: object, array: np.ndarray) -> Int:
        """Its address."""
        return self._constants + self._weights.offset(key, array)

    def constant_channels(self, key: object, values: np.ndarray, channel: Int) -> Value:
        return load_from(GLOBAL, self.constant(key, values) + channel * FLOAT_BYTES)

    def finish(
        self, result: Value | None, pixel: Int, channel: Int, operand: Callable[[Read], Value] | None = None
    ) -> None:
        """Applies the epilogue to four channels, and stores them. Without `operand`, it reads the same pixel."""

        def value_of(term: Term) -> Value:
            if term is RESULT:
                assert result is not None
                return result
            if not isinstance(read := term.leaf, Read):
                return self.constant_channels(term, term.leaf, channel)
            return operand(read) if operand else load_channels(read, self[read].at(pixel), channel)

        value, channels = self._layer.epilogue.evaluate(value_of), self._layer.output.channels
        address = self.output.at(pixel) + channel * FLOAT_BYTES
        if channels % LANES == 0:
            store_to(GLOBAL, address, value)
            return
        for lane in range(min(LANES, channels)):
            with when(channel + lane < channels):
                store_to(GLOBAL, address + lane * FLOAT_BYTES, lane_of(value, lane, 1))


@dataclass(frozen=True)
class Launch:
    blocks: Int
    setting: Int = 0  # For the kernel's own use.
    suits: Value | bool = True  # If not, the layer's next kernel is tried.


class Kernel(Generic[L]):
    """One way to compute a layer."""

    THREADS: ClassVar[int] = 256  # In a block.
    shared_bytes = 0  # Only a kernel with shared memory has barriers.

    def __init__(self, layer: L) -> None:
        self.layer, self.vectors = layer, ceiling(layer.output.channels, LANES)

    def launch(self, output: Place, processors: Int) -> Launch:
        """This is written for the host. `processors` is how many blocks run side by side, at the least."""
        raise NotImplementedError

    def write(self, block: Block) -> None:
        raise NotImplementedError


class VectorKernel(Kernel[L]):
    """Each thread makes one vector of the output by itself."""

    def launch(self, output: Place, processors: Int) -> Launch:
        return Launch(ceiling(output.pixels * self.vectors, self.THREADS))

    def write(self, block: Block) -> None:
        item = block.index * self.THREADS + block.thread
        with when(item < block.output.pixels * self.vectors):
            self.write_vector(block, *self.pixel_and_channel(block, item))

    def pixel_and_channel(self, block: Block, item: Int) -> tuple[Int, Int]:
        return item // self.vectors, item % self.vectors * LANES

    def write_vector(self, block: Block, pixel: Int, channel: Int) -> None:
        raise NotImplementedError
