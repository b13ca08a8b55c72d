"""Writes each layer's kernel, and the tables that say how a region's layers fit together."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from converters.graph import formulas
from converters.graph.formulas import Size
from converters.kernels.constants import Constants
from converters.kernels.language import (
    FLOAT_BYTES,
    WORD_BYTES,
    Function,
    Int,
    Value,
    load_word,
    loop,
    module,
    stack,
    store,
)
from converters.kernels.layers.layer import Call, Layer, Tensor
from converters.kernels.records import LayerFacts, ReadFacts
from converters.kernels.regions import Region
from converters.kernels.resting import RestingValues
from converters.options import FLOAT32, Precisions
from converters.runtime.control import FIRST_LAYER, FORM, LAYER_WORDS
from converters.runtime.instruction_sets import InstructionSet

_ANY_ROW = 2**40


@dataclass
class Tables:
    forms: list[Value]  # Each a table of LayerFacts.
    reads: Value
    constants: np.ndarray
    scratch_bytes: dict[Tensor, Size]
    precisions: list[str]  # Of each layer's last form.
    control_words: int  # That a run must give.

    def layers(self, control: Int, count: int) -> Value:
        """This run's table. Where layers have several forms, the control words choose."""
        if len(self.forms) == 1:
            return self.forms[0]
        table, addresses = stack(count * LayerFacts.BYTES), stack(len(self.forms) * WORD_BYTES)
        for index, form in enumerate(self.forms):
            store(addresses + index * WORD_BYTES, form)
        for start in loop(0, count * LayerFacts.BYTES, LayerFacts.BYTES):
            number = LayerFacts(self.forms[0] + start).number
            choice = load_word(control + (FIRST_LAYER + number * LAYER_WORDS + FORM) * WORD_BYTES)
            chosen = load_word(addresses + choice * WORD_BYTES)
            for offset in loop(start, start + LayerFacts.BYTES, WORD_BYTES):
                store(table + offset, load_word(chosen + offset))
        return table


class KernelWriter:
    def __init__(self, target: InstructionSet, forms: Sequence[Precisions]) -> None:
        self._target, self._forms, self._layers = target, forms, 0
        self._numbers: dict[str, int] = {}
        self._resting = RestingValues()

    @property
    def functions(self) -> list[Function]:
        return list(map(Function, self._numbers))

    def describe(self, region: Region) -> Tables:
        places = {tensor: index for index, tensor in enumerate(region.tensors)}
        facts = [{"pixel_bytes": tensor.pixel_bytes, "is_outside": tensor.value is not None} for tensor in places]
        forms: list[list[dict[str, int]]] = [[{} for _ in places] for _ in self._forms]
        reads: list[dict[str, int]] = []
        constants, precisions = Constants(), []
        scratch: dict[Tensor, Size] = {}
        for layer in region.layers:
            place = places[layer.output]
            facts[place] |= {
                "number": self._layers, "row_step": layer.ROW_STEP, "is_alone": layer.IS_ALONE,
                "first_read": len(reads), "read_stop": len(reads) + len(layer.reads),
            }  # fmt: skip
            for read in layer.reads:
                facts[places[read.tensor]]["last_reader"] = place
                anywhere = {"reach": _ANY_ROW, "spread": 1}
                rows = anywhere if read.rows is None else vars(read.rows) | {"reach": read.rows.reach}
                reads.append({"source": places[read.tensor], "offset": read.first * FLOAT_BYTES} | rows)
            write = functools.cache(functools.partial(self._write, layer, constants))
            for form, choice in zip(forms, self._forms):
                form[place], size, used = write(choice.of(layer.label) if layer.HAS_INTEGER_FORMS else "fp32")
                scratch[layer.output] = formulas.maximum(size, scratch.get(layer.output, size))
            precisions.append(used)
            if self._forms != [FLOAT32]:
                self._resting.add(layer)
            self._layers += 1
        tables = [LayerFacts.table([shared | own for shared, own in zip(facts, form)]) for form in forms]
        words = FIRST_LAYER + (self._layers * LAYER_WORDS if forms[1:] else 0)
        return Tables(tables, ReadFacts.table(reads), constants.gathered(), scratch, precisions, words)

    def _write(self, layer: Layer, constants: Constants, precision: str) -> tuple[dict[str, int], Size, str]:
        """Its facts, the scratch that it needs, and the precision that it took."""
        calls = []

        def write(*arguments: Value) -> None:
            calls.append(Call(layer, self._target, precision, self._resting.of(layer.sources), arguments))
            layer.write(calls[0])

        kernel, (call,) = self._numbers.setdefault(module().function(write, 7).name, len(self._numbers)), calls
        facts = {"kernel": kernel, "cycles": math.ceil(call.cycles), "blocks": call.blocks}
        facts |= {"constant_bytes": call.constant_bytes, "constants": constants.add(call.constants)}
        return facts, call.scratch_bytes, call.precision_used
