import numpy as np
import paddle
import pytest

from tests.oracle import case, check, floats, ints, legacy_op, weight


def unique(x):
    """Paddle itself fails on most operators that read the misdeclared results."""
    return paddle.unique(x, True, True, True, dtype="int32"), paddle.unique(x).reshape([1, -1])


def runs(x):
    return paddle.unique_consecutive(x, True, True), paddle.unique_consecutive(x, True, True, axis=0, dtype="int32")


def flat_sums(x):
    sums = paddle.cumsum(x)
    return paddle.shape(sums * 2), paddle.concat([sums, sums]).mean(), paddle.logcumsumexp(x).argsort()


def counts(x, weights):
    histograms = paddle.histogram(x, 3, weight=weights), paddle.histogram(x, 3, 1, 3, density=True)
    return *histograms, paddle.bincount(x, weights)


def ranks(a):
    rank = paddle.linalg.matrix_rank
    return rank(a), rank(a + a.mT, hermitian=True), rank(a, 1.5), rank(a, paddle.to_tensor([0.5, 2.0]))


def padded_transpose(x):
    return paddle.nn.functional.conv2d_transpose(x, weight(floats(2, 3, 3, 3)), stride=2, padding=1, output_padding=1)


def legacy(x):
    kth = legacy_op("kthvalue", {"X": x}, ("Out", "Indices"), ("float32", "float32"), k=2, axis=-1)
    return *kth, legacy_op("determinant", {"Input": x}) * 2


LOW_RANK = np.stack([floats(5, 2).round() @ floats(2, 5).round(), floats(5, 5)])
CASES = [
    case("unique", unique, ints(9) + 2**40),
    case("unique_consecutive", runs, ints(12, 2, high=2)),
    case("flattened_sums", flat_sums, floats(2, 4, 5), dynamic=(0, 2)),
    case("weighted_counts", counts, ints(9), ints(9, seed=1)),
    case("floats_of_integers", lambda x: (x.exp(), x.expm1(), x.log(), x.log2(), x.log1p()), ints(2, 6)),
    case("truth_of_floats", lambda x: (x.all(1), x.any()), floats(2, 4).round() / 4),
    case("slogdet", lambda x: paddle.linalg.slogdet(x) * 2, floats(2, 3, 3), more=[(floats(1, 3, 3) * 0,)]),
    case("matrix_rank", ranks, LOW_RANK, dynamic=()),
    case("padded_transpose", padded_transpose, floats(1, 2, 4, 5), dynamic=(2, 3)),
    case("legacy", legacy, floats(2, 3, 3), legacy=True),
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)
