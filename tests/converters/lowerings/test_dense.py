import numpy as np
import paddle.nn.functional as F
import pytest
from paddle import _C_ops

from tests.oracle import assert_same, case, check, export, floats, legacy_op, plain_graph, session_for, since, weight


def linear(x):
    w, bias = weight(floats(4, 4)), weight(floats(4))
    return [_C_ops.linear_v2(rows, w, bias, transpose) for rows in (x, x[0, 0]) for transpose in (False, True)]


def bilinear(x, y):
    w = weight(floats(2, 3, 5))
    return F.bilinear(x, y, w), F.bilinear(x, y, w, weight(floats(1, 2)))


def fc(x):
    return [
        legacy_op("fc", {"Input": x, "W": weight(floats(12, 5))}, in_num_col_dims=1),
        legacy_op(
            "fc",
            {"Input": x, "W": weight(floats(4, 5)), "Bias": weight(floats(5))},
            in_num_col_dims=2,
            activation_type="relu",
        ),
        legacy_op("fc", {"Input": x, "W": weight(floats(8, 9))}, in_num_col_dims=2, padding_weights=True),
    ]


def fusions(x):
    layers = {"X": x, "W": [weight(floats(3, 4)), weight(floats(4, 2))], "Bias": [weight(floats(4)), weight(floats(2))]}
    squares = ["SquaredX", "SquaredY", "SquaredXY", "Out"]
    return [
        legacy_op("fusion_repeated_fc_relu", layers, ["ReluOut", "Out"], ["float32"] * 2)[-1],
        legacy_op("fusion_squared_mat_sub", {"X": x, "Y": weight(floats(3, 5))}, squares, ["float32"] * 4, scalar=0.5)[
            -1
        ],
    ]


def masked_softmax(x, mask):
    return _C_ops.fused_softmax_mask(x, mask)


def attention(x):
    return F.scaled_dot_product_attention(x, x * 2, x + 1, is_causal=True, training=False)


CASES = [
    case("linear_v2", linear, floats(2, 3, 4), marks=since(3, 3)),
    case("bilinear", bilinear, floats(4, 3), floats(4, 5), more=[(floats(1, 3), floats(1, 5))]),
    case("fc", fc, floats(2, 3, 4), legacy=True),
    case("fusions", fusions, floats(6, 3), legacy=True),
    case("masked_softmax", masked_softmax, floats(2, 2, 32, 32), floats(2, 1, 32, 32)),
    case("attention", attention, floats(2, 5, 2, 4), marks=since(3, 3, "it saves an operator that runs only on a GPU")),
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)


def test_causal_softmax(tmp_path):
    """Paddle has no CPU kernel for it."""
    x = floats(2, 2, 5, 5)
    export(tmp_path, _C_ops.fused_softmax_mask_upper_triangle, x, dynamic=(0, 2, 3))
    visible = np.tril(np.exp(x))
    assert_same(session_for(plain_graph(tmp_path)).run(None, {"x0": x}), [visible / visible.sum(-1, keepdims=True)])
