"""What all layers share: their tensors, which rows they read, and how their kernels are called."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from converters.graph import formulas
from converters.graph.formulas import Size
from converters.kernels.epilogue import RESULT, Term
from converters.kernels.language import (
    FLOAT_BYTES,
    LINE_BYTES,
    Int,
    Value,
    Variable,
    at_most,
    either,
    floats,
    joined,
    load,
    loop,
    repeat,
    round_up,
    shuffle,
    store,
)
from converters.kernels.records import Record
from converters.runtime.instruction_sets import InstructionSet

# In a region. Its constants can be thrice that, and are one tensor, which ONNX Runtime limits to 2 GiB.
MAX_WEIGHT_BYTES = 512 * 2**20
_LIKELY_SIDE = 320
_CONFLICTING_BYTES = 1024  # Pixels a multiple of this apart compete for a few sets of the cache.


@dataclass(eq=False)
class Tensor:
    """[batch, height, width, channels]. The rows of all the images are numbered in one run."""

    batch: Size
    height: Size
    width: Size
    channels: int
    layer: Layer | None = None
    value: ir.Value | None = None  # If it enters or leaves a region, the same memory as ONNX Runtime knows it.
    repeats: bool = False  # Its images serve a larger batch, again and again.

    @property
    def sizes(self) -> tuple[Size, Size, Size]:
        return self.batch, self.height, self.width

    @property
    def pixel_bytes(self) -> int:
        size = self.channels * FLOAT_BYTES
        if self.value is not None or size < LINE_BYTES:
            return size
        size = round_up(size, LINE_BYTES)
        return size if size % _CONFLICTING_BYTES else size + LINE_BYTES


def likely(size: Size) -> int:
    """A guess, for choosing between forms that are all right."""
    return max(1, formulas.evaluate(size, lambda _: _LIKELY_SIDE))


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis. Result i reads from (i * stride - before) // spread on."""

    size: int = 1
    stride: int = 1
    before: int = 0
    dilation: int = 1
    spread: int = 1

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1


@dataclass(frozen=True)
class Read:
    """`count` channels of a tensor, from `first` on."""

    tensor: Tensor
    first: int
    count: int
    rows: Slide | None = field(default_factory=Slide)  # None: any row of the image, which then lies in one piece.


@dataclass(frozen=True)
class Check:
    """Two sizes that must be equal before any kernel runs."""

    size: Size
    other: Size
    may_be_one: bool
    label: str
    reason: str


def equal_sizes(reads: Sequence[Read]) -> Iterator[tuple[Size, Size, bool, str]]:
    for read in reads[1:]:
        for size, other in zip(read.tensor.sizes, reads[0].tensor.sizes):
            yield size, other, False, "the tensors to join differ in size"


class Rows(Record):
    """Where a tensor's rows are. They wrap around: few may be kept, and a batch of one image serves for any."""

    base: Int
    origin: Int
    capacity: Int
    pitch: Int
    height: Int
    width: Int

    def slot(self, row: Int) -> Int:
        return (row - self.origin) % self.capacity

    def row(self, row: Int) -> Int:
        return self.base + self.slot(row) * self.pitch


@dataclass(eq=False)
class Layer:
    """A kernel makes some rows of the output, and of those some of its `blocks`, which are usually channels.

    Two threads may make the same row, so a kernel stores only final values, and the same ones each time.
    """

    output: Tensor
    sources: list[Read]
    epilogue: Term = field(default=RESULT, kw_only=True)
    label: str = field(default="", init=False)
    position: int = field(default=0, init=False)  # In the graph's order.
    inherited_checks: list[Check] = field(default_factory=list, init=False)
    stated_sizes: list[Size] = field(default_factory=list, init=False)  # Of its output, as ONNX Runtime knows it.
    TAKES_EPILOGUE: ClassVar[bool] = False
    ROW_STEP: ClassVar[int] = 1  # It makes this many rows at once.
    HAS_INTEGER_FORMS: ClassVar[bool] = False
    IS_ALONE: ClassVar[bool] = False  # Its operands must be whole before it starts.

    def __post_init__(self) -> None:
        self.output.layer = self

    @property
    def reads(self) -> list[Read]:
        return [*self.sources, *dict.fromkeys(term.leaf for term in self.epilogue.leaves(Read))]

    def checks(self) -> list[Check]:
        return self.inherited_checks + [Check(*item[:3], self.label, item[3]) for item in self.sizes_to_check()]

    def sizes_to_check(self) -> Iterator[tuple[Size, Size, bool, str]]:
        """Beyond these, its kernel must be safe whatever the sizes."""
        return equal_sizes(self.sources)

    def write(self, call: Call) -> None:
        raise NotImplementedError


class Call:
    """A kernel's arguments, and what it needs and costs, which it notes here as it is written."""

    def __init__(
        self, layer: Layer, target: InstructionSet, precision: str, resting: np.ndarray, arguments: Sequence[Value]
    ) -> None:
        self.layer, self.target = layer, target
        self.precision, self.precision_used = precision, "fp32"
        self.resting = resting  # For its sources' channels; see `resting.py`.
        tensors, self._constants, self._scratch, self.first_row, self.row_stop, self.first_block, self.block_stop = (
            arguments
        )
        self.output = Rows.at(tensors, 0)
        self._rows = {read: Rows.at(tensors, index) for index, read in enumerate(layer.reads, 1)}
        self.lanes = min(target.lanes, layer.output.channels)
        self.constants: list[np.ndarray] = []
        self.scratch_bytes: Size = 0
        self.blocks = 1
        self.cycles = float(len(self.vector_offsets()) * (1 + layer.epilogue.instructions / 2))  # For each pixel.
        self._addresses = {term: self.constant(term.leaf) for term in layer.epilogue.leaves(np.ndarray)}

    def __getitem__(self, read: Read) -> Rows:
        return self._rows[read]

    @property
    def tile_target(self) -> InstructionSet:
        """For choosing a tile, once the precision is settled. Without VNNI, an integer product needs a register."""
        if self.precision_used == "fp32" or self.target.has_vnni:
            return self.target
        return replace(self.target, registers=self.target.registers - 1)

    @property
    def constant_bytes(self) -> int:
        return sum(round_up(array.nbytes, LINE_BYTES) for array in self.constants)

    def constant(self, array: np.ndarray) -> Int:
        """Its address."""
        address = self._constants + self.constant_bytes
        self.constants.append(np.ascontiguousarray(array, np.float32))
        return address

    def scratch(self, size: Size) -> Int:
        """The address of that many bytes. Only the last request may be for a formula."""
        address = self._scratch + self.scratch_bytes
        self.scratch_bytes += round_up(size, LINE_BYTES) if isinstance(size, int) else size
        return address

    def vector_offsets(self) -> list[int]:
        return covering(self.layer.output.channels, self.lanes)

    def each_vector(self) -> Iterator[Int]:
        """The offset of each vector of channels in this call's blocks."""
        offsets = self.vector_offsets()
        self.blocks, step = len(offsets), self.lanes * FLOAT_BYTES
        for offset in loop(self.first_block * step, self.block_stop * step, step) if offsets[1:] else offsets:
            yield offset if offsets[-1] % step == 0 else at_most(offset, offsets[-1])

    def each_row(self) -> Iterator[tuple[Int, Int, Int]]:
        """Each row's number, its image, and its place in the image."""
        for row in loop(self.first_row, self.row_stop):
            yield row, row // self.output.height, row % self.output.height

    def each_stretch(self, reads: Sequence[Read], within_images: bool = False) -> Iterator[tuple[Int, Int]]:
        """The first row and the pixels of each run of rows that lies in one piece, in the output and in these."""
        first = Variable(self.first_row)
        with repeat() as only_while:
            only_while(first.value < self.row_stop)
            row = first.value
            count = self.row_stop - row
            for rows in (self.output, *map(self.__getitem__, reads)):
                count = at_most(count, rows.capacity - rows.slot(row))
            if within_images:
                count = at_most(count, self.output.height - row % self.output.height)
            yield row, count * self.output.width
            first.value = row + count

    @property
    def epilogue_reads(self) -> list[Read]:
        return self.layer.reads[len(self.layer.sources) :]

    def finish(self, result: Any, offsets: Sequence[Int], operand: Callable[[Read], Value]) -> Value:
        """The epilogue, for the vectors of channels at those offsets, joined into one."""

        def value_of(term: Term) -> Value:
            if isinstance(term.leaf, Read):
                return operand(term.leaf)
            return (
                result if term is RESULT else joined([load(self._addresses[term] + at, self.lanes) for at in offsets])
            )

        return self.layer.epilogue.evaluate(value_of)

    def pixel_addresses(self, row: Int) -> list[Int]:
        """Of the start of a row: in the output, and in each of the epilogue's tensors."""
        return [rows.row(row) for rows in (self.output, *map(self.__getitem__, self.epilogue_reads))]

    def moved(self, addresses: Sequence[Int], pixels: Int) -> list[Int]:
        tensors = [self.layer.output, *(read.tensor for read in self.epilogue_reads)]
        return [address + pixels * tensor.pixel_bytes for address, tensor in zip(addresses, tensors)]

    def store_result(self, result: Value, addresses: Sequence[Int], offset: Int) -> None:
        self.store_results([(result, addresses, offset)])

    def store_results(self, results: Sequence[tuple[Value, Sequence[Int], Int]]) -> None:
        """Their epilogues go in step, so that no instruction waits for the one before."""

        def operand(read: Read) -> Value:
            place = 1 + self.epilogue_reads.index(read)
            return joined([load(addresses[place] + offset, self.lanes) for _, addresses, offset in results])

        whole = self.finish(joined([value for value, _, _ in results]), [offset for *_, offset in results], operand)
        for index, (_, addresses, offset) in enumerate(results):
            store(addresses[0] + offset, shuffle(whole, None, range(index * self.lanes, (index + 1) * self.lanes)))


def covering(count: int, width: int) -> list[int]:
    """The offsets in bytes of pieces of `width` floats that cover `count`. The last may overlap the one before."""
    return [min(start, count - width) * FLOAT_BYTES for start in range(0, count, width)]


def copy(target: Int, source: Int, count: int, lanes: int) -> None:
    width = min(lanes, 1 << (count.bit_length() - 1))
    offsets = covering(count, width)
    rolled = len(offsets) - 1 if len(offsets) > 8 else 0
    for offset in loop(0, rolled * width * FLOAT_BYTES, width * FLOAT_BYTES):
        store(target + offset, load(source + offset, width))
    for offset in offsets[rolled:]:
        store(target + offset, load(source + offset, width))


def fill(target: Int, size: Int, lanes: int, source: Int = None) -> None:
    """That many bytes, with the floats at `source`, or else with zeros."""
    for is_long in either(size >= lanes * FLOAT_BYTES):
        width = lanes if is_long else 1
        for start in loop(0, size, width * FLOAT_BYTES):
            offset = at_most(start, size - width * FLOAT_BYTES)
            store(target + offset, floats(width, 0) if source is None else load(source + offset, width))
