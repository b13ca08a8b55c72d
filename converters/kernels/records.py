"""The tables that a region's planner and its threads work from."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, ClassVar, Self

from converters.kernels.language import WORD_BYTES, Int, Value, at_least, integer, load_word, module, store


class Record:
    """Words in memory, named by a subclass's annotations. Reading an attribute loads it, and setting one stores it."""

    BYTES: ClassVar[int]
    FIELDS: ClassVar[list[str]]
    address: Int

    def __init_subclass__(cls) -> None:
        cls.FIELDS = list(cls.__annotations__)
        cls.BYTES = len(cls.FIELDS) * WORD_BYTES

    def __init__(self, address: Int) -> None:
        object.__setattr__(self, "address", address)

    @classmethod
    def at(cls, array: Int, index: Int) -> Self:
        return cls(array + index * cls.BYTES)

    @classmethod
    def table(cls, rows: Sequence[dict[str, int]]) -> Value:
        """The address of constant records. A field that is not given is 0."""
        words = [int(row.get(name, 0)) for row in rows for name in cls.FIELDS]
        return module().data(struct.pack(f"<{len(words)}q", *words))

    def __getattr__(self, name: str) -> Any:
        return load_word(self.address + self.FIELDS.index(name) * WORD_BYTES)

    def __setattr__(self, name: str, value: Int) -> None:
        store(self.address + self.FIELDS.index(name) * WORD_BYTES, value)

    def set(self, **values: Int) -> None:
        for name, value in values.items():
            setattr(self, name, value)


class LayerFacts(Record):
    """What is known of a tensor, and of the layer that makes it, before any run. A region's inputs come first."""

    kernel: Int
    number: Int  # Among all the model's layers, for profiles.
    constants: Int  # Where its own start.
    constant_bytes: Int
    cycles: Int  # For each pixel, roughly.
    blocks: Int
    pixel_bytes: Int
    row_step: Int
    is_alone: Int
    is_outside: Int  # It is an input or output.
    first_read: Int
    read_stop: Int
    last_reader: Int


class ReadFacts(Record):
    """Row y of a result reads `reach` rows of the source, from (y * stride - before) // spread on."""

    source: Int
    offset: Int
    stride: Int  # 0 if it may read any row of the image.
    before: Int
    reach: Int
    spread: Int


class LayerPlan(Record):
    """A tensor's sizes in this run, and how its layer will go."""

    batch: Int
    height: Int
    width: Int
    scratch_bytes: Int
    data: Int  # The address of an input or output.
    phase_start: Int
    phase_stop: Int
    steps: Int  # Of its phase.
    is_split: Int  # Threads share out its blocks, rather than its rows.
    is_kept: Int  # It outlives its phase, whole.
    overlap: Int  # Rows that neighbouring bands both need.
    capacity: Int  # In rows.
    goes_back: Int  # Some step starts before the one before it, as when its readers take turns.
    offset: Int
    next_kept: Int


class Band(Record):
    """The rows of a tensor that a step needs, and those that one thread has."""

    first: Int
    stop: Int
    first_held: Int
    held_stop: Int


class Job(Record):
    """One run of a region."""

    layers: Int
    reads: Int
    plans: Int
    inputs: Int
    count: Int  # Of tensors.
    constants: Int
    control: Int
    batch: Int
    threads: Int
    shrink: Int
    team: Int  # Threads that work on the same images: all, or one.
    group: Int  # Images at a time.
    groups: Int
    kept_bytes: Int
    ring_bytes: Int
    scratch_bytes: Int
    memory: Int

    def facts(self, index: Int) -> LayerFacts:
        return LayerFacts.at(self.layers, index)

    def limit(self, value: int) -> Int:
        return at_least(integer(value) >> self.shrink, 1)

    def plan(self, index: Int) -> LayerPlan:
        return LayerPlan.at(self.plans, index)
