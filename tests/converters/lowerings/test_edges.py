"""Models whose sizes, counts and operands all come from their inputs, so that the sweep can spoil each on its own."""

import numpy as np
import paddle
import pytest
from paddle.nn import functional as F

from tests.oracle import bools, case, check, floats, ints, legacy_op, weight

X, Y, CUBE, PAIR, ONE = floats(3, 4), floats(3, 4, seed=1), floats(2, 3, 4), np.array([3, 4]), np.array([2])


def windows_after_convolution(channels):
    """Wide enough for ONNX Runtime's blocked kernels."""

    def kernel(*shape):
        return weight(floats(*shape) / 8)

    def network(x):
        x, square = F.conv2d(x, kernel(channels, 3, 1, 1)), kernel(channels, channels, 3, 3)
        convolved = [F.conv2d(x, square, stride=stride, dilation=gap) for stride, gap in ((1, 1), (2, 1), (3, 2))]
        depthwise = F.conv2d(x, kernel(channels, 1, 3, 3), stride=2, groups=channels)
        pooled = (
            F.max_pool2d(x, 3, 2),
            F.max_pool2d(x, 2, 2),
            F.avg_pool2d(x, 3, 1),
            F.max_pool2d(x, 4, 2, ceil_mode=True),
        )
        return convolved, depthwise, pooled, F.adaptive_avg_pool2d(x, 1), F.conv2d_transpose(x, square, padding=2)

    return network


def strided_patches(x):
    return F.conv2d(x, weight(floats(2, 3, 3, 3, dtype=x.dtype.name.lower())), stride=3), F.unfold(x, 3, 3)


def assigned(x, value, at):
    rows = paddle.static.setitem(x.clone(), at[0], value[0])
    return rows, paddle.static.setitem(x.clone(), slice(at[0] - 2, at[0] + 1), value)


def stepped(x, n):
    return paddle.strided_slice(x, [0], [0], [9], [n])


def old_broadcasts(x, y):
    return [legacy_op(f"elementwise_{name}", {"X": x, "Y": y}, axis=1) for name in ("add", "max")]


def contractions(x, y):
    equations = ("bij,bij->b", "bij,bik->jk", "bij,bkj->bik", "bij,ckl->bc", "bij,bij->ij", "bij,bij->")
    return [paddle.einsum(equation, x, y) for equation in equations], paddle.einsum("bij->i", x)


def free(name, function, *inputs, **options):
    """Every axis is free, but for the length of a list of integers."""
    axes = [() if x.dtype.kind == "i" and x.ndim == 1 else tuple(range(x.ndim)) for x in inputs]
    return case(name, function, *inputs, dynamic=axes, **options)


CASES = [
    *(case(f"windows_{n}", windows_after_convolution(n), floats(1, 3, 7, 8), dynamic=(0, 2, 3)) for n in (16, 32, 64)),
    case("strided_patches", strided_patches, floats(1, 3, 4, 5, dtype="float64"), dynamic=(0, 2, 3)),
    free("joins", lambda x, y: (paddle.concat([x, y]), paddle.concat([x, y], 1), paddle.stack([x, y], 1)), X, Y),
    free("broadcasts", lambda x, y: (x + y, x > y, x**y, paddle.lerp(x, y, y), paddle.add_n([x, y])), X.clip(0.1), Y),
    free("old_broadcasts", old_broadcasts, CUBE, floats(3), legacy=True),
    free("masks", lambda x, mask: (x.masked_fill(mask, 2.0), x.masked_select(mask), x[mask]), X, bools(3, 4)),
    free("products", lambda x, y: (x @ y.T, paddle.dot(x, y), paddle.mv(x, y[0]), paddle.kron(x, y)), X, Y),
    free("batched", lambda x, y: (x @ y.mT, paddle.bmm(x, y.mT), x[:, None] @ y.mT), CUBE, -CUBE),
    free("contractions", contractions, CUBE, -CUBE),
    free("linear", lambda x, w, bias: F.linear(x, w, bias), CUBE, floats(4, 5), floats(5)),
    free("embedding", lambda table, ids: paddle._C_ops.embedding(ids, table, -1, False), X, ints(2, 5, high=3)),
    free("meshgrid", paddle.meshgrid, floats(3), floats(2)),
    free("sizes", lambda x, n: (x[:1].expand(n), x.tile(n), x.reshape(n), x + paddle.full(n, 2.0)), X, PAIR),
    free("counts", lambda x, n: (x.roll(n, 0), x.split([n, -1], 1), x[: n[0]], x[n[0] :], stepped(x, n)), X, ONE),
    free("axes", lambda x, n: (x.sum(n), x.max(n), x.cumsum(n)), CUBE, ONE),
    free("made", lambda n: (paddle.eye(n), paddle.zeros([n]), paddle.arange(n)), ONE),
    free("one_hot", F.one_hot, ints(2, 3, high=2), ONE),
    free("assigned", assigned, X, Y, ONE),
    free("squeezed", lambda x: x.squeeze(1), floats(2, 1, 4)),
]  # fmt: skip


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)
