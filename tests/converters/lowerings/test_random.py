"""Random operators cannot match Paddle value by value, so these compare distributions."""

import numpy as np
import paddle
import pytest
from paddle import _C_ops as ops

from tests.oracle import case, check, export, legacy_op, paddle_outputs, plain_graph, session_for, since

X = np.tile(np.array([0.1, 0, 0.6, 0.3], "float32"), (5000, 1))


def truncated(x):
    return ops.truncated_gaussian_random([20000], 0.5, 2.0, 0, -1.0, 3.0, paddle.float32, paddle.CPUPlace())


def batch_like(x):
    return legacy_op("uniform_random_batch_size_like", {"Input": x}, shape=[-1, 3], min=2.0, max=3.0, dtype=5)


DRAWS = {
    "uniform": lambda x: paddle.uniform(paddle.shape(x), min=-3, max=5),
    "uniform_float64": lambda x: paddle.rand([20000], "float64"),
    "independent_draws": lambda x: paddle.rand([20000]) - paddle.rand([20000]),
    "uniform_inplace": lambda x: ops.uniform_inplace(x, 1.0, 2.0, 0, 0, 0, 1.0),
    "batch_like": batch_like,
    "gaussian": lambda x: paddle.normal(1.0, 3.0, [paddle.shape(x)[0], 4]),
    "gaussian_inplace": lambda x: ops.gaussian_inplace(x, 1.0, 2.0, 0),
    "truncated": truncated,
    "randint": lambda x: paddle.randint(-3, 4, paddle.shape(x), "int32"),
    "random": lambda x: ops.random(x, 2, 6),
    "randperm": lambda x: paddle.randperm(20000)[::2],
    "bernoulli": paddle.bernoulli,
    "exponential": lambda x: ops.exponential_(x * 2, 3.0),
    "with_replacement": lambda x: paddle.multinomial(x, 5, replacement=True),
    "without_replacement": lambda x: (paddle.multinomial(x, 2) * paddle.to_tensor([4, 1])).sum(1),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=since(3, 3) if name == "random" else ()) for name in DRAWS])
def test_distribution_matches_paddle(tmp_path, name):
    export(tmp_path, lambda x: (DRAWS[name](x), x * 2), X, legacy=name == "batch_like")
    session = session_for(plain_graph(tmp_path))
    feeds = {"x0": X}
    ours, again = (session.run(None, feeds)[0] for _ in range(2))
    theirs = paddle_outputs(tmp_path, feeds)[0]
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert not np.array_equal(ours, again)
    points = np.union1d(ours, theirs)
    shares = [np.searchsorted(np.sort(draws, None), points, "right") / draws.size for draws in (ours, theirs)]
    # The Kolmogorov-Smirnov distance; equal distributions exceed this bound once in 10^10 runs.
    assert np.abs(shares[0] - shares[1]).max() < 5 / np.sqrt(ours.size)


@pytest.mark.parametrize("row", [case("seed", lambda x: x + paddle.uniform([4], seed=7), X, declines="fixed seed")])
def test_declines(row):
    check(row)
