"""Paired products are as good as plain ones, on ordinary rows and on odd ones. Any AVX-512 processor can run them."""

import numpy as np
import pytest

from converters.kernels.layers import dense
from converters.runtime.instruction_sets import INSTRUCTION_SETS, best_instruction_set
from tests.converters.kernels.harness import Fused, graph_of

pytestmark = pytest.mark.skipif(best_instruction_set("avx512") != INSTRUCTION_SETS["avx512"], reason="needs avx512")


@pytest.fixture
def layer(monkeypatch):
    def make(matrix, name="avx512-amd", is_paired=True):
        made.clear()
        graph = graph_of(lambda g, x: x @ matrix.astype("f"), ["n", len(matrix)])
        fused = Fused(graph, INSTRUCTION_SETS[name])
        assert any(made) == is_paired
        return lambda x, threads=1: fused.run([x.astype("f")], threads)[0]

    made, real = [], dense.paired_product
    monkeypatch.setattr(dense, "paired_product", lambda *args: made.append(found := real(*args)) or found)
    return make


@pytest.mark.parametrize(("depth", "columns"), [(128, 128), (241, 100), (1536, 240), (1031, 130)])
def test_the_error_is_close_to_a_plain_products(depth, columns, layer):
    rng = np.random.default_rng(0)
    loudness = 10 ** rng.uniform(-4, 4, depth)
    matrix = (rng.normal(size=(depth, columns)) / loudness[:, None] * 10 ** rng.uniform(-6, 6, columns)).astype("f")
    x = (np.maximum(rng.normal(size=(53, depth)), 0) * loudness * 10 ** rng.uniform(-9, 9, (53, 1))).astype("f")
    want = x.astype("d") @ matrix
    usual = np.sqrt(np.square(x.astype("d")) @ np.square(matrix.astype("d")))  # For each result on its own.
    paired, plain = (np.abs(run(x) - want) / usual for run in (layer(matrix), layer(matrix, "avx512", False)))
    assert paired.mean() < 4 * plain.mean()
    assert paired.max() < 2e-5


def test_odd_rows_are_right_and_leave_the_others_alone(layer):
    rng = np.random.default_rng(0)
    matrix, x = rng.normal(size=(600, 128)).astype("f"), rng.normal(size=(40, 600)).astype("f")
    matrix[7], matrix[:, 9] = 0, 0
    run = layer(matrix)
    clean = run(x)
    x[0], x[1], x[2], x[3, 5], x[4, 5], x[5, 7], x[6, 7] = 0, x[1] * 1e-30, x[2] * 1e30, np.inf, np.nan, np.inf, 1e30
    with np.errstate(invalid="ignore"):
        want = np.sum(x[:7, :, None].astype("d") * matrix, axis=1)
    for threads in (1, 3):
        got = run(x, threads)
        np.testing.assert_array_equal(got[7:], clean[7:])
        for ours, theirs in zip(got, want):
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * scale)


def test_small_whole_numbers_stay_exact(layer):
    rng = np.random.default_rng(0)
    matrix, x = rng.choice([-3, -2, -1, 1, 2, 3], (200, 128)), rng.integers(0, 9, (21, 200))
    np.testing.assert_array_equal(layer(matrix)(x), x @ matrix)


def test_a_sparse_matrix_is_multiplied_plainly(layer):
    x = np.geomspace(1e-9, 1e9, 128, dtype="f")[None]
    np.testing.assert_array_equal(layer(np.eye(128), is_paired=False)(x), x)
