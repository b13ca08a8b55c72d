import paddle.nn.functional as F
import pytest
from paddle import _C_ops

from tests.oracle import case, check, floats, ints

REDUCTIONS = ("none", "sum", "mean")


def classes(x, label):
    soft, weights = F.softmax(x * x, 1), x[0, :, 0].abs()
    return [
        _C_ops.cross_entropy_with_softmax(x, label.unsqueeze(1), False, True, True, 2, 1),
        _C_ops.cross_entropy_with_softmax(x, soft, True, True, True, -100, 1),
        _C_ops.cross_entropy_with_softmax(x.abs(), soft, True, False, True, -100, 1)[1],
        _C_ops.cross_entropy_with_softmax(x.abs(), label.unsqueeze(1), False, False, True, 2, 1)[1],
        F.cross_entropy(x[:, :, 0], label[:, 0], weights, ignore_index=1),
        [F.nll_loss(x[:, :, 0], label[:, 0], w, 2, reduction) for w in (None, weights) for reduction in REDUCTIONS],
        F.nll_loss(x.unsqueeze(2), label.unsqueeze(1), reduction="none"),
    ]


def pairs(x, y):
    p, q = F.hardsigmoid(x * 2), F.hardsigmoid(y * 2)
    return [
        F.binary_cross_entropy(p, q, reduction="none"),
        F.binary_cross_entropy_with_logits(x, q, reduction="none", pos_weight=y.abs()),
        _C_ops.sigmoid_cross_entropy_with_logits(x, q, None, True, 1),
        _C_ops.sigmoid_cross_entropy_with_logits(x, q, None, True, 0),
        [F.kl_div(x, y, reduction, log) for reduction in (*REDUCTIONS, "batchmean") for log in (False, True)],
        F.smooth_l1_loss(x, y, "none", 0.7),
        F.label_smooth(q, epsilon=0.2),
        F.label_smooth(q, p[:1], 0.2),
        [_C_ops.identity_loss(x, reduction) for reduction in range(3)],
    ]


def columns(x, y):
    return F.log_loss(x, y, 0.01), _C_ops.hinge_loss(x * 3, y.round())


X, LABEL, Y = floats(4, 5, 3), ints(4, 3), floats(4, 5, 3, seed=1)

CASES = [
    case("classes", classes, X, LABEL, more=[(X * 100, LABEL), (X, LABEL * 0 + 2)], dynamic=()),
    case("classes_float64", classes, X.astype("float64"), LABEL, dynamic=()),
    case("pairs", pairs, X[..., 0], Y[..., 0]),
    case("pairs_float64", pairs, X[..., 0].astype("float64"), Y[..., 0].astype("float64")),
    case("columns", columns, floats(6, 1, low=0, high=1), floats(6, 1, low=0, high=1, seed=1)),
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)
