"""Paddle's fused recurrent networks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from converters.errors import Decline
from converters.graph.builder import Builder, Var
from converters.lowerings.activations import sigmoid
from converters.lowerings.registry import lowering


class _Weights(NamedTuple):
    """One direction of one layer."""

    input: Var
    hidden: Var
    input_bias: Var
    hidden_bias: Var


def _lstm_cell(g: Builder, from_input: Var, from_hidden: Var, hidden: Var, cell: Var) -> list[Var]:
    admit, forget, candidate, emit = g.Split(from_input + from_hidden, axis=1, num_outputs=4, outputs=4)
    cell = sigmoid(g, forget) * cell + sigmoid(g, admit) * g.Tanh(candidate)
    return [sigmoid(g, emit) * g.Tanh(cell), cell]


def _gru_cell(g: Builder, from_input: Var, from_hidden: Var, hidden: Var) -> list[Var]:
    x, h = (g.Split(gates, axis=1, num_outputs=3, outputs=3) for gates in (from_input, from_hidden))
    candidate = g.Tanh(x[2] + sigmoid(g, x[0] + h[0]) * h[2])
    return [(hidden - candidate) * sigmoid(g, x[1] + h[1]) + candidate]


def _relu_cell(g: Builder, from_input: Var, from_hidden: Var, hidden: Var) -> list[Var]:
    total = from_input + from_hidden
    return [g.Where(total > 0, total, 0)]


class _Mode(NamedTuple):
    op_type: str
    gates: list[int]  # Paddle's gates, in ONNX's order.
    attrs: Callable[[int], dict[str, Any]]  # Given the number of directions.
    cell: Callable[..., list[Var]]
    saturates: bool = True  # Its activations keep NaN and bound an infinity. Relu turns NaN into 0.


_MODES = {
    "LSTM": _Mode("LSTM", [0, 3, 1, 2], lambda _: {}, _lstm_cell),
    "GRU": _Mode("GRU", [1, 0, 2], lambda _: {"linear_before_reset": 1}, _gru_cell),
    "RNN_TANH": _Mode("RNN", [0], lambda n: {"activations": ["Tanh"] * n}, lambda g, x, h, _: [g.Tanh(x + h)]),
    "RNN_RELU": _Mode("RNN", [0], lambda n: {"activations": ["Relu"] * n}, _relu_cell, saturates=False),
}


@lowering("rnn")
def rnn(
    g: Builder,
    x: Var,
    initial: list[Var],
    weights: list[Var],
    lengths: Var | None,
    *_: Any,
    mode: str,
    is_bidirec: bool,
    hidden_size: int,
    num_layers: int,
    dropout_prob: float,
    is_test: bool,
) -> tuple[Var, None, list[Var]]:
    """`x` is [time, batch, feature]. `weights` holds the matrices of every cell, then the biases of every cell."""
    directions = 1 + is_bidirec
    cells = num_layers * directions
    if dropout_prob and num_layers > 1 and not is_test:
        raise Decline("it was exported in training mode, with random dropout between layers")
    if len(weights) != 4 * cells or weights[1].shape[1] != hidden_size:
        raise Decline("its cells have a projection or lack biases")
    by_cell = [_Weights(*weights[2 * k : 2 * k + 2], *weights[2 * (cells + k) :][:2]) for k in range(cells)]
    lengths = None if lengths is None else lengths.astype(np.int32)
    # ONNX Runtime loads float64 recurrent nodes, but cannot run them.
    run_layer = _looped_layer if x.dtype == np.float64 else _fused_layer
    finals = []
    for first in range(0, cells, directions):
        own = slice(first, first + directions)
        start = [state[own] if num_layers > 1 else state for state in initial]
        x, *final = run_layer(g, _MODES[mode], x, start, by_cell[own], lengths, hidden_size)
        finals.append(final)
    return x, None, [g.Concat(*layers, axis=0) for layers in zip(*finals)]


def may_be_any_number(state: Var) -> bool:
    """False for the usual zeros, whose checks would only cost time."""
    node = state.value.producer()
    if node is not None and node.op_type in ("Expand", "Slice") and node.inputs[0] is not None:
        return may_be_any_number(Var(state.g, node.inputs[0]))
    return state.const is None or not np.isfinite(state.const).all()


def _nan_marks(g: Builder, x: Var, start: list[Var], backwards: bool) -> Var:
    """[time, batch, 1 or unit]: NaN where one direction's output is NaN in Paddle, and 0 elsewhere.

    A NaN reaches every unit and stays. Paddle masks by multiplying, so it does even from beyond a sequence's length.
    """

    def of_rows(tensor: Var) -> Var:
        return g.Where(g.IsNaN(g.ReduceL1(tensor, [tensor.rank - 1])), g.const(np.nan, x.dtype), 0)

    marks = g.CumSum(of_rows(x), np.int64(0), reverse=int(backwards))
    hidden, *cell = start
    if may_be_any_number(hidden):
        marks = marks + of_rows(hidden[int(backwards)])
    if cell and may_be_any_number(cell[0]):  # For one step, its NaN stays in its own unit.
        own, steps = cell[0][int(backwards)], x.size(0)
        is_first = g.Equal(g.arange(steps), steps - 1 if backwards else 0)
        marks = marks + g.Where(is_first[:, None, None], own * 0, of_rows(own))
    return marks


def _fused_layer(
    g: Builder, mode: _Mode, x: Var, start: list[Var], cells: list[_Weights], lengths: Var | None, size: int
) -> list[Var]:
    rows = np.arange(len(mode.gates) * size).reshape(-1, size)[mode.gates].ravel()
    stacked = _Weights(*(g.Concat(*(g.Gather(w, rows)[None] for w in kind), axis=0) for kind in zip(*cells)))
    y, *final = g.emit(
        mode.op_type,
        x,
        stacked.input,
        stacked.hidden,
        g.Concat(stacked.input_bias, stacked.hidden_bias, axis=1),
        lengths,
        *start,
        outputs=1 + len(start),
        hidden_size=size,
        direction="bidirectional" if len(cells) == 2 else "forward",
        **mode.attrs(len(cells)),
    )
    if lengths is not None:  # An empty sequence keeps its initial state, where ONNX Runtime gives zeros.
        final = [g.Where(lengths[:, None] > 0, after, before) for after, before in zip(final, start)]
    if mode.saturates:  # The kernel's activations turn NaN into plausible numbers.
        marks = [_nan_marks(g, x, start, backwards=k == 1) for k in range(len(cells))]
        y = y + g.Concat(*(mark[:, None] for mark in marks), axis=1)
        at_end = g.Concat(*(mark[:1] if k == 1 else mark[-1:] for k, mark in enumerate(marks)), axis=0)
        final = [state + at_end for state in final]
    return [y.squeeze(1) if len(cells) == 1 else g.Reshape(y.transpose(0, 2, 1, 3), [0, 0, 2 * size]), *final]


def _looped_layer(
    g: Builder, mode: _Mode, x: Var, start: list[Var], cells: list[_Weights], lengths: Var | None, size: int
) -> list[Var]:
    runs = [
        _looped_direction(g, mode, x, [state[k] for state in start], cell, lengths, backwards=k == 1)
        for k, cell in enumerate(cells)
    ]
    outputs, *finals = zip(*runs)
    return [g.Concat(*outputs, axis=2), *(g.Concat(*(state[None] for state in kind), axis=0) for kind in finals)]


def _looped_direction(
    g: Builder, mode: _Mode, x: Var, start: list[Var], cell: _Weights, lengths: Var | None, backwards: bool
) -> list[Var]:
    steps = x.size(0)
    from_input, recurrence = x @ cell.input.transpose(1, 0) + cell.input_bias, cell.hidden.transpose(1, 0)

    def step(i: Var, *state: Var) -> list[Var]:
        t = steps - 1 - i if backwards else i
        after = mode.cell(g, from_input[t], state[0] @ recurrence + cell.hidden_bias, *state)
        if lengths is None:
            return [*after, after[0]]
        is_inside = lengths[:, None] > t.astype(lengths.dtype)
        masked = [new * is_inside.astype(x.dtype) for new in after]  # Paddle's mask is a factor, so it keeps NaN.
        return [*(new + g.Where(is_inside, 0, old) for new, old in zip(masked, state)), masked[0]]

    *final, outputs = g.loop(step, start, count=steps)
    return [outputs[::-1] if backwards else outputs, *final]
