"""Guesses each channel's value when the model's input is all zeros.

In trained networks that is much of every pixel, and int16 keeps more digits once it is taken out. A bad guess gains
nothing and costs no accuracy, so whatever is unknown counts as zero.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from converters.kernels.epilogue import RESULT, Term
from converters.kernels.layers.dense import Dense
from converters.kernels.layers.layer import Layer, Read, Tensor
from converters.kernels.layers.pixels import Arrange, Blend
from converters.kernels.layers.reductions import PixelReduction
from converters.kernels.layers.windows import AveragePool, Depthwise, MaxPool
from converters.kernels.layers.winograd import Winograd

_ROUGHLY: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Neg": np.negative,
    "Reciprocal": np.reciprocal, "Exp": np.exp, "Tanh": np.tanh, "Clip": np.clip,
    **dict.fromkeys(("Relu", "LeakyRelu", "PRelu", "Elu", "Gelu", "Mish"), lambda x, *_, **__: x.clip(0)),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clip(0, 1),
    "HardSwish": lambda x: x * (x / 6 + 0.5).clip(0, 1),
}  # fmt: skip


class RestingValues:
    def __init__(self) -> None:
        self._known: dict[Tensor, np.ndarray] = {}

    def of(self, reads: Sequence[Read]) -> np.ndarray:
        parts = [
            self._known.get(read.tensor, np.zeros(read.tensor.channels))[read.first :][: read.count] for read in reads
        ]
        return np.concatenate([np.zeros(0), *parts])

    def add(self, layer: Layer) -> None:
        values: dict[Term, np.ndarray] = {}
        with np.errstate(all="ignore"):
            for term in layer.epilogue.walk():
                if term is RESULT:
                    values[term] = np.resize(self._before_epilogue(layer), layer.output.channels)
                elif not term.operands:
                    given = self.of([term.leaf]) if isinstance(term.leaf, Read) else term.leaf
                    values[term] = np.resize(given, layer.output.channels)
                elif term.op_type in _ROUGHLY:
                    values[term] = _ROUGHLY[term.op_type](*map(values.get, term.operands), **term.attrs)
                else:
                    return
        self._known[layer.output] = np.nan_to_num(values[layer.epilogue], posinf=0, neginf=0)

    def _before_epilogue(self, layer: Layer) -> np.ndarray:
        if isinstance(layer, Dense | Winograd):
            return self.of(layer.sources).astype(np.float32) @ layer.kernel.sum((0, 1)) + layer.bias
        if isinstance(layer, Depthwise) and layer.kernel.shape[2] == 1:
            return self.of(layer.sources) * layer.kernel.sum((0, 1, 2)) + layer.bias
        if isinstance(layer, Arrange):
            sources = [self.of([read]) for read in layer.sources]
            return np.array([sources[source][place] for source, place in layer.origins])
        if isinstance(layer, MaxPool | AveragePool | PixelReduction | Blend):
            return self.of(layer.sources[:1])
        return np.zeros(layer.output.channels)
