"""Recurrent networks, and the framing of signals."""

from __future__ import annotations

from typing import Any

import numpy as np

from converters.graph.builder import Builder, Var
from converters.lowerings.recurrent import may_be_any_number
from converters.operand_checks.conditions import any_of, differ, finite, has_size, not_empty, not_nan
from converters.operand_checks.registry import Check, Checks, checks
from converters.paddle_model.program import Op


@checks("rnn")
def rnn_sizes(g: Builder, x: Var, initial: list[Var], _: Any, lengths: Var | None, *__: Any, op: Op) -> Checks:
    yield not_empty(x, [0, 1])  # ONNX Runtime aborts on an empty batch, and Paddle on an empty sequence.
    wanted = op.attrs["num_layers"] * (1 + op.attrs["is_bidirec"]), x.size(1), op.attrs["hidden_size"]
    faults = any_of(g, (differ(g, state.size(axis), size) for state in initial for axis, size in enumerate(wanted)))
    yield Check(faults, [x, *filter(may_be_any_number, initial)], "an initial state does not fit the input")
    if lengths is not None:
        wide = lengths.astype(np.int64)
        yield has_size(lengths, 0, x.size(1))
        yield Check((wide < 0) | (wide > x.size(0)), lengths, "a sequence length is out of range")


@checks("rnn")
def rnn_values(g: Builder, x: Var, initial: list[Var], weights: list[Var], lengths: Any, *_: Any, op: Op) -> Checks:
    """Where infinities meet in a gate, the fused kernel hides the NaN that they make."""
    is_relu = op.attrs["mode"] == "RNN_RELU"
    # A lone infinity only saturates the gates, unless a weight of 0 turns it into NaN.
    on_input = weights[: 2 + 2 * op.attrs["is_bidirec"] : 2]
    has_no_zero = all(matrix.const is not None and matrix.const.all() for matrix in on_input)
    allowed = 1 if has_no_zero and not is_relu else 0
    yield Check(g.ReduceSum(g.IsInf(x).astype(np.float32), [2]) > allowed, x, "a step of the input holds infinities")
    for state in filter(may_be_any_number, initial):
        yield Check(g.IsInf(state), state, "an initial state holds an infinity")
        if is_relu and lengths is not None:  # How long Paddle keeps this NaN depends on the other rows.
            yield not_nan(state)


@checks("lstm", "gru")
def old_recurrent(g: Builder, x: Var, *_: Var | None) -> Checks:
    yield not_empty(x)
    yield finite(x)  # The fused kernels turn NaN into plausible numbers.


@checks("frame", "stft")
def frame(g: Builder, x: Var, *_: Var, frame_length: int = 0, n_fft: int = 0, axis: int = -1) -> Checks:
    yield not_empty(x)
    yield Check(x.size(axis) < (frame_length or n_fft), x, "the signal is shorter than a frame")


@checks("overlap_add")
def overlap_add(g: Builder, x: Var, *, hop_length: int, axis: int) -> Checks:
    yield not_empty(x)
    yield Check(x.size(1 if axis == 0 else -2) < hop_length, x, "a frame is shorter than the hop")
