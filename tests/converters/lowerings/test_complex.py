import numpy as np
import paddle
import pytest

from tests.oracle import case, check, floats

X, Y = floats(2, 3, 4), floats(2, 3, 4, seed=1)


def row(name, function, dtype="float32", **options):
    """`function` gets two complex tensors."""

    def model(x, y):
        results = paddle.utils.flatten(function(paddle.complex(x, y), paddle.complex(y * 2, x[:1] - 1)))
        return [paddle.as_real(item) if item.is_complex() else item for item in results]

    return case(name, model, X.astype(dtype), Y.astype(dtype), **options)


def parts(z, w):
    casts = z.astype("complex128"), z.astype("float64"), z.real().astype(z.dtype), z.astype("bool")
    polar = z.abs(), z.angle(), z.real().angle(), paddle.polar(z.abs(), w.real())
    return z.real(), z.imag(), z.conj(), z.real().conj(), paddle.as_complex(paddle.as_real(w)), *casts, *polar


def arithmetic(z, w):
    scaled = z * 2 + 1, paddle.scale(z, 3.0, 1.0, bias_after_scale=False), -z, z * w.real(), z + w.real(), z * 2j
    return z + w, z - w, z * w, z / w, *scaled, paddle.add_n([z, w])


def functions(z, w):
    return z.exp(), z.log(), z.square(), z.sqrt(), z.reciprocal(), z**2, z**0.3, z.round()


def products(z, w):
    contracted = paddle.einsum("bij,bkj->bik", z, w), paddle.einsum("bij,bij,bij->b", z, w, z)
    return paddle.matmul(z, w, transpose_y=True), z @ w.transpose([0, 2, 1]), paddle.kron(z, w), *contracted


def sums(z, w):
    return z.sum(1), paddle.trace(z, 0, 1, 2), z.mean(), z.cumsum(2)


def shapes(z, w):
    joined = paddle.concat([z, w], 1), paddle.stack([z, w]), paddle.split(z, [1, 2], 1)
    grown = z[:, :1].expand([-1, 3, 4]), z.tile([1, 2, 1])
    moved = z.reshape([-1, 2]), z.unsqueeze(1).squeeze(1), z.flip(1), z.roll(1, 2), z.unbind(1)
    return *joined, *grown, *moved, paddle.unstack(z, 1), paddle.shape(z), z.numel(), paddle.broadcast_tensors([z, w])


def picks(z, w):
    index, mask = paddle.to_tensor([2, 0]), z.real() > 0
    gathered = paddle.gather(z, index, 1), z.index_select(index, 2), paddle.gather_nd(z, index[1:, None])
    patched = paddle.static.setitem(z, (slice(None), 0), w[:, 1])
    masked = paddle.where(mask, z, w), z.tril(), z.triu(1), z.diagonal(0, 1, 2)
    return z[:, 1:], z[..., ::2], *gathered, patched, *masked, paddle.signal.frame(z, 2, 1)


def padded(z, w):
    pad = paddle.nn.functional.pad
    return (
        pad(z, [0, 0, 1, 0, 0, 2], value=1.5),
        pad(z, [1, 2], value=1.5, data_format="NCL"),
        pad(z, [1, 2], "reflect"),
    )


def constants(z, w):
    filled = paddle.zeros_like(z), paddle.ones_like(z, "float32"), paddle.full(paddle.shape(z), 2, "complex64")
    return (
        *filled,
        z + paddle.full([4], 2.0, "complex64"),
        z * paddle.assign(np.array([1, 1j, -1, 2 - 1j], "complex64")),
    )


CASES = [
    row("parts", parts),
    row("parts_float64", parts, "float64"),
    row("arithmetic", arithmetic),
    row("functions", functions),
    row("products", products),
    row("sums", sums),
    row("shapes", shapes),
    row("picks", picks),
    row("padded", padded),
    row("constants", constants),
    row("no_conversion", lambda z, w: z.tanh(), declines="complex"),
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)
