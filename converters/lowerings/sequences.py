"""Paddle 1.x's recurrent layers, whose sequences lie end to end, and whose inputs are multiplied beforehand."""

from __future__ import annotations

import numpy as np

from converters.errors import Decline
from converters.graph.builder import Builder, Var
from converters.lowerings import ragged
from converters.lowerings.registry import lowering

_ACTIVATIONS = {"sigmoid": "Sigmoid", "tanh": "Tanh", "relu": "Relu"}


@lowering("lstm")
def lstm(
    g: Builder,
    x: Var,
    hidden: Var | None,
    cell: Var | None,
    weight: Var,
    bias: Var,
    offsets: Var | None = None,
    *,
    use_peepholes: bool,
    is_reverse: bool,
    gate_activation: str,
    cell_activation: str,
    candidate_activation: str,
) -> Var:
    """Its gates are candidate, input, forget and output. The bias ends with the peepholes of the last three."""
    size = _units(weight)
    gates = _columns(size, [1, 3, 2, 0])
    peepholes = g.Gather(bias, _columns(size, [4, 6, 5]), axis=1) if use_peepholes else None
    start = [None if state is None else state[None] for state in (hidden, cell)]
    activations = [gate_activation, candidate_activation, cell_activation]
    x, weight = (g.Gather(matrix, gates, axis=1) for matrix in (x + bias[:, : 4 * size], weight))
    return _run(g, "LSTM", x, weight, offsets, [*start, peepholes], is_reverse, activations)


@lowering("gru")
def gru(
    g: Builder,
    x: Var,
    hidden: Var | None,
    weight: Var,
    bias: Var | None,
    offsets: Var | None = None,
    *,
    activation: str,
    gate_activation: str,
    is_reverse: bool,
    origin_mode: bool,
) -> tuple[None, None, None, Var]:
    """The weights are the gates' matrix and then the candidate's, one after the other in memory."""
    size, flat = _units(weight), weight.reshape(-1)
    weight = g.Concat(flat[: 2 * size**2].reshape(size, -1), flat[2 * size**2 :].reshape(size, size), axis=1)
    x = x if bias is None else x + bias
    if not origin_mode:  # Its update gate is 1 minus ONNX's.
        if gate_activation != "sigmoid":
            raise Decline("its gates are not sigmoids")
        signs = np.repeat([-1.0, 1.0, 1.0], size)
        x, weight = x * signs, weight * signs
    start = None if hidden is None else hidden[None]
    return None, None, None, _run(g, "GRU", x, weight, offsets, [start], is_reverse, [gate_activation, activation])


def _units(weight: Var) -> int:
    return len(weight.known("its weight"))


def _columns(size: int, gates: list[int]) -> np.ndarray:
    return np.add.outer(np.multiply(gates, size), np.arange(size)).ravel()


def _run(
    g: Builder,
    op_type: str,
    x: Var,
    weight: Var,
    offsets: Var | None,
    further: list[Var | None],
    is_reverse: bool,
    activations: list[str],
) -> Var:
    """Pads the sequences, runs ONNX's layer with an identity for its input weights, and drops the padding."""
    if offsets is None:
        raise Decline("it takes its sequence lengths from an input's LoD")
    if x.dtype != np.float32 or not set(activations) <= set(_ACTIVATIONS):
        raise Decline("it is not float32, or has an activation other than sigmoid, tanh and relu")
    size, width = _units(weight), weight.shape[1]
    assert width is not None
    starts = offsets[:-1].astype(np.int64)
    lengths = offsets[1:].astype(np.int64) - starts
    steps = g.arange(ragged.largest(g, lengths))[:, None]
    is_inside = steps < lengths
    hidden = g.emit(
        op_type,
        g.Gather(x, g.Where(is_inside, starts + steps, 0)),
        np.eye(width, dtype=np.float32)[None],
        weight.transpose(1, 0)[None],
        None,
        lengths.astype(np.int32),
        *further,
        hidden_size=size,
        direction="reverse" if is_reverse else "forward",
        activations=[_ACTIVATIONS[name] for name in activations],
    )
    by_sequence = hidden.squeeze(1).transpose(1, 0, 2).reshape(-1, size)
    return g.Compress(by_sequence, is_inside.transpose(1, 0).reshape(-1), axis=0)
