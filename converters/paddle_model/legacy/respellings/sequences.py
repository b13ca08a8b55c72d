"""Operators on sequences that lie end to end, as text recognisers have them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from paddle.base import core

from converters.paddle_model.legacy.respellings.registry import respelling
from converters.paddle_model.legacy.respellings.rows import (
    offsets,
    or_minus_one,
    owners,
    padded,
    stable_order,
    unpadded,
)
from converters.paddle_model.legacy.writing import LeaveAsSaved, Tensor, Writer

_GRU_ACTIVATIONS = ("assign", "sigmoid", "tanh", "relu")


@respelling("im2sequence")
def im2sequence(
    w: Writer,
    X: Tensor,
    kernels: list[int],
    Y: Tensor | None = None,
    strides: list[int] | None = None,
    paddings: list[int] | None = None,
) -> Tensor:
    if Y:  # Each image has a size of its own.
        raise LeaveAsSaved
    window = {"kernel_sizes": kernels, "strides": strides or [1, 1], "paddings": paddings or [0] * 4}
    width = X.shape[1] * math.prod(kernels)
    patches = X.apply("unfold", **window, dilations=[1, 1]).declared([X.shape[0], width, -1]).transpose(0, 2, 1)
    return patches.reshape(-1, width).with_rows(w.full([X.size(0)], 0, "int32") + patches.size(1))


@respelling("lod_reset")
def lod_reset(w: Writer, X: Tensor, Y: Tensor | None = None, target_lod: list[int] | None = None, **_: Any) -> Tensor:
    """`Y` lends its LoD, or else holds the offsets."""
    if Y is None:
        rows = w.const(np.diff(target_lod or []), "int32")
    elif not Y.has_lod and Y.rank == 1 and Y.dtype == np.int32:
        rows = Y[1:] - Y[:-1]
    else:
        rows = Y.rows()
    return X.apply("assign").with_rows(rows)


@respelling("sequence_expand")
def sequence_expand(w: Writer, X: Tensor, Y: Tensor) -> Tensor:
    if X.has_lod:  # Then whole sequences repeat.
        raise LeaveAsSaved
    return X.take(owners(Y))


@respelling("sequence_expand_as")
def sequence_expand_as(w: Writer, X: Tensor, Y: Tensor) -> Tensor:
    return X.take(owners(Y)).with_rows(Y.rows())


@respelling("sequence_pad")
def sequence_pad(w: Writer, X: Tensor, PadValue: Tensor, padded_length: int = -1) -> dict[str, Tensor]:
    width = w.ints(padded_length) if padded_length >= 0 else None
    return {"Out": padded(X, PadValue, width), "Length": X.rows().astype("int64")}


@respelling("sequence_unpad")
def sequence_unpad(w: Writer, X: Tensor, Length: Tensor) -> Tensor:
    return unpadded(X.unsqueeze(2) if X.rank == 2 else X, Length.reshape(-1).astype("int32"))


@respelling("sequence_reshape")
def sequence_reshape(w: Writer, X: Tensor, new_dim: int) -> Tensor:
    return X.reshape(-1, new_dim).with_rows(X.rows() * X.size(1) // new_dim)


@respelling("sequence_reverse")
def sequence_reverse(w: Writer, X: Tensor) -> dict[str, Tensor]:
    bounds = offsets(X.rows())
    mirrored = (bounds[:-1] + bounds[1:] - 1).take(owners(X)) - w.arange(X.size(0))
    return {"Y": X.take(mirrored).with_rows(X.rows())}


@respelling("sequence_concat")
def sequence_concat(w: Writer, X: list[Tensor]) -> Tensor:
    order = stable_order(w.concat(list(map(owners, X)), 0))
    return w.concat(X, 0).take(order).with_rows(w.op("sum", X=[x.rows() for x in X]))


@respelling("sequence_slice")
def sequence_slice(w: Writer, X: Tensor, Offset: Tensor, Length: Tensor) -> Tensor:
    start, rows = (bound.reshape(-1).astype("int32") for bound in (Offset, Length))
    index = (offsets(X.rows())[:-1] + start).unsqueeze(1) + w.arange(rows.reduce("max", 0))
    return X.take(unpadded(index, rows)).with_rows(rows)


@respelling("sequence_softmax")
def sequence_softmax(w: Writer, X: Tensor) -> Tensor:
    return unpadded(padded(X, w.const(-np.inf, X.dtype)).apply("softmax", axis=1), X.rows())


@respelling("sequence_pool")
def sequence_pool(w: Writer, X: Tensor, pooltype: str = "AVERAGE", pad_value: float = 0.0) -> Tensor:
    """An empty sequence gives `pad_value`."""
    rows = X.rows()
    if pooltype in ("FIRST", "LAST"):
        bounds = offsets(rows)
        pooled = X.take((bounds[:-1] if pooltype == "FIRST" else bounds[1:] - 1).at_most(X.size(0) - 1).at_least(0))
    elif pooltype == "MAX":
        pooled = padded(X, w.const(np.finfo(X.dtype).min, X.dtype)).reduce("max", 1).squeeze(1)
    else:
        pooled = padded(X, w.const(0, X.dtype)).reduce("sum", 1).squeeze(1)
    length = rows.astype(X.dtype).unsqueeze(*range(1, X.rank))
    if pooltype in ("AVERAGE", "SQRT"):
        pooled = pooled / (length if pooltype == "AVERAGE" else length.apply("sqrt")).at_least(1)
    is_filled = length.at_most(1)
    return pooled * is_filled + (1 - is_filled) * pad_value


@respelling("ctc_align")
def ctc_align(w: Writer, Input: Tensor, InputLength: Tensor | None = None, **attrs: Any) -> dict[str, Tensor]:
    """If no token is left in the whole batch, the result is [[-1]], which belongs to no sequence."""
    if InputLength:
        raise LeaveAsSaved
    tokens, lengths = padded(Input, w.const(0, Input.dtype)).squeeze(2), Input.rows().astype(Input.dtype)
    results = w.results("ctc_align", {"OutputLength": 1}, Input=tokens, InputLength=lengths.unsqueeze(1), **attrs)
    rows = results["OutputLength"][0].declared([-1, 1], Input.dtype).squeeze(1).astype("int32")
    kept = unpadded(results["Output"][0].declared([-1, -1], Input.dtype).unsqueeze(2), rows)
    return {"Output": or_minus_one(kept).declared([-1, 1]).with_rows(rows)}


@respelling("lstm", "gru")
def recurrent(w: Writer, op: core.OpDesc, Input: Tensor, **saved: Any) -> dict[str, Tensor]:
    """These exist only for LoD. Paddle reads it from the `lod_reset` before them, and so do their lowerings."""
    rows = Input.rows()
    with_lod = Input.apply("lod_reset", Y=offsets(rows), target_lod=[0, 0])  # PIR demands a list, and ignores it.
    results = w.results(op.type(), Input=with_lod, **saved)
    return {slot: results[slot][0].with_rows(rows) for slot in ("Hidden", "Cell") if slot in results}


@respelling("gru_unit")
def gru_unit(
    w: Writer,
    Input: Tensor,
    HiddenPrev: Tensor,
    Weight: Tensor,
    Bias: Tensor | None = None,
    activation: int = 2,
    gate_activation: int = 1,
    origin_mode: bool = False,
) -> dict[str, Tensor]:
    """The weights are the gates' matrix and then the candidate's, one after the other in memory."""
    size, weights, x = Weight.shape[0], Weight.reshape(-1), Input + Bias if Bias else Input
    for_gates, for_candidate = weights[: 2 * size**2].reshape(size, -1), weights[2 * size**2 :].reshape(size, size)
    gates = (x[:, : 2 * size] + HiddenPrev @ for_gates).apply(_GRU_ACTIVATIONS[gate_activation])
    update, reset = gates[:, :size], gates[:, size:] * HiddenPrev
    candidate = (x[:, 2 * size :] + reset @ for_candidate).apply(_GRU_ACTIVATIONS[activation])
    start, end = (candidate, HiddenPrev) if origin_mode else (HiddenPrev, candidate)
    hidden = start + update * (end - start)
    return {"Hidden": hidden, "ResetHiddenPrev": reset, "Gate": w.concat([gates, candidate], 1)}


@respelling("lstm_unit")
def lstm_unit(w: Writer, X: Tensor, C_prev: Tensor, forget_bias: float = 0.0) -> dict[str, Tensor]:
    size = C_prev.shape[1]
    admit, forget, emit, candidate = (X[:, gate * size : (gate + 1) * size] for gate in range(4))
    cell = (forget + forget_bias).apply("sigmoid") * C_prev + admit.apply("sigmoid") * candidate.apply("tanh")
    return {"C": cell, "H": emit.apply("sigmoid") * cell.apply("tanh")}
