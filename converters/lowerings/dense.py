"""Fully connected layers, and the fused operators that Paddle can run on a CPU."""

from __future__ import annotations

import math

from converters.errors import Decline
from converters.graph.builder import Builder, Var
from converters.graph.checks import failing_if
from converters.lowerings.operands import product, sizes_of
from converters.lowerings.registry import lowering

_FC_WEIGHT_PADDING = 4  # Extra rows and columns that Paddle's fusion pass may add for alignment.


@lowering("linear_v2")
def linear(g: Builder, x: Var, weight: Var, bias: Var, *, transpose_weight: bool = False) -> Var:
    return x @ (weight.moveaxis(0, -1) if transpose_weight else weight) + bias


@lowering("fc", "onednn_op.fc")
def fc(
    g: Builder,
    x: Var,
    weight: Var,
    bias: Var | None,
    *,
    in_num_col_dims: int,
    activation_type: str = "",
    padding_weights: bool = False,
) -> Var:
    if activation_type not in ("", "relu"):
        raise Decline(f"its activation {activation_type} runs only with oneDNN")
    if padding_weights:
        weight = weight[:-_FC_WEIGHT_PADDING, :-_FC_WEIGHT_PADDING]
    if x.rank != in_num_col_dims + 1:
        x = x.reshape(x.sizes(0, in_num_col_dims), product(sizes_of(x)[in_num_col_dims:]))
    y = x @ weight if bias is None else x @ weight + bias.reshape(-1)
    return g.Relu(y) if activation_type else y


@lowering("fusion_repeated_fc_relu")
def repeated_fc_relu(g: Builder, x: Var, weights: list[Var], biases: list[Var]) -> tuple[None, Var]:
    for weight, bias in zip(weights, biases):
        x = fc(g, x, weight, bias, in_num_col_dims=1, activation_type="relu")
    return None, x


@lowering("fusion_squared_mat_sub")
def squared_mat_sub(g: Builder, x: Var, y: Var, *, scalar: float) -> tuple[None, None, None, Var]:
    both = x @ y
    return None, None, None, (both * both - (x * x) @ (y * y)) * scalar


@lowering("bilinear")
def bilinear(g: Builder, x: Var, y: Var, weight: Var, bias: Var | None) -> Var:
    rows = (x @ weight.transpose(1, 0, 2).reshape(weight.size(1), -1)).reshape(x.size(0), weight.size(0), y.size(1))
    result = (rows @ y.unsqueeze(2)).squeeze(2)
    return result if bias is None else result + bias


@lowering("fused_softmax_mask")
def masked_softmax(g: Builder, x: Var, mask: Var) -> Var:
    """Paddle's kernel turns a NaN into plausible numbers."""
    result = g.Softmax(x + mask.astype(x.dtype), axis=-1)
    return failing_if(g, g.IsNaN(result), result, "a row has NaN, infinity or no finite score")


@lowering("fused_softmax_mask_upper_triangle")
def causal_softmax(g: Builder, x: Var) -> Var:
    """What Paddle 3.1 and 3.2 save for causal attention."""
    is_future = g.arange(x.size(-2))[:, None] < g.arange(x.size(-1))
    return g.Softmax(g.Where(is_future, -math.inf, x), axis=-1)
