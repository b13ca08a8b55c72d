"""Products in int16 and int8, and those of models that are quantised already."""

import contextlib

import numpy as np
import pytest

from converters.converted import EXACT_INTEGERS
from converters.options import Precisions
from tests.converters.kernels.harness import ALL_TARGETS, Fused, compared, graph_of, tiny_caches
from tests.converters.kernels.random_networks import any_window, conv, noise
from tests.oracle import floats, session_for

BOUNDS = {"int16": 1e-3, "int8": 5e-2}  # Of a row's typical result.
each_target = pytest.mark.parametrize("target", ALL_TARGETS)
each_precision = pytest.mark.parametrize("precision", BOUNDS)


def linear_layer(matrix, target, precision):
    graph = graph_of(lambda g, x: x @ matrix.astype("f"), ["n", len(matrix)])
    fused = Fused(graph, target, precisions=Precisions(precision))
    assert fused.compiled.layers[-1][2] == (precision if target.has_vnni else "int16")
    return lambda x, threads=1: fused.run([x.astype("f")], threads)[0]


def errors(got, want):
    return np.sqrt(np.mean(np.square(got - want), axis=1) / np.mean(np.square(want), axis=1))


@each_target
@each_precision
def test_loud_channels_columns_and_rows_drown_no_others(precision, target):
    rng = np.random.default_rng(0)
    channels, columns = 10 ** rng.uniform(-4, 4, 301), 10 ** rng.uniform(-5, 5, 130)
    matrix = rng.normal(size=(301, 130)) / channels[:, None] * columns
    x = rng.normal(size=(53, 301)) * channels * np.geomspace(1e-24, 1e24, 53)[:, None]
    assert errors(linear_layer(matrix, target, precision)(x) / columns, x @ matrix / columns).max() < BOUNDS[precision]


@each_target
@each_precision
def test_odd_rows_become_no_plausible_number_and_leave_the_others_alone(precision, target):
    matrix, x = floats(256, 128), floats(40, 256, seed=1)
    matrix[7] = 0
    run = linear_layer(matrix, target, precision)
    clean = run(x)
    x[0], x[1, 5], x[2, 5], x[3, 5], x[4, 5], x[5, 7] = 0, np.inf, -np.inf, np.nan, -np.nan, np.nan
    x[6], x[7] = x[6] * 1e36, x[7] * 1e-32
    for threads in (1, 3):
        got = run(x, threads)
        assert not got[0].any()
        assert np.isnan(got[1:6]).all()
        assert errors(got[6:8].astype("d"), x[6:8].astype("d") @ matrix).max() < BOUNDS[precision]
        np.testing.assert_array_equal(got[8:], clean[8:])
    np.testing.assert_array_equal(run(x[20:21]), clean[20:21])


@each_target
@each_precision
@pytest.mark.parametrize("depth", [128, 4099])
def test_the_largest_sums_do_not_overflow(depth, precision, target):
    """A row that lies along a column gives the largest sum, and one with a single value the largest integer."""
    matrix = np.random.default_rng(0).choice([-1.0, 1.0], (depth, 128))
    matrix[:, 0] = 1
    x = np.concatenate([matrix.T, -matrix.T, np.eye(9, depth), -np.eye(9, depth)])
    np.testing.assert_allclose(linear_layer(matrix, target, precision)(x), x @ matrix, rtol=6e-3)


@pytest.mark.parametrize("target", ALL_TARGETS[:1])
def test_what_every_row_shares_costs_no_digits(target):
    offsets, first, matrix, x = floats(256, seed=2) * 20, floats(4, 256) / 2, floats(256, 128), floats(30, 4, seed=1)
    graph = graph_of(lambda g, x: g.LeakyRelu(x @ first + np.abs(offsets) + 9) @ matrix, ["n", 4])
    (got,) = (fused := Fused(graph, target, precisions=Precisions("int16"))).run([x])
    assert [precision for *_, precision in fused.compiled.layers] == ["fp32", "int16"]
    assert errors(got - (np.abs(offsets) + 9) @ matrix, x @ first @ matrix).max() < BOUNDS["int16"]


@each_target
@each_precision
@pytest.mark.parametrize("seed", range(3))
def test_any_window_at_any_size_on_any_threads(seed, precision, target):
    def network(g, x):
        rng = np.random.default_rng([seed, target.lanes, len(precision)])
        one, other = (g.Relu(conv(g, x, rng, rng.integers(30, 70), [1, 1])) for _ in range(2))
        joined, windows = g.Concat(one, other, axis=1), [{"size": [1, 1]}, {"size": [3, 3]}, any_window(rng)]
        return [conv(g, joined, rng, rng.integers(90, 140), **window) for window in windows]

    shape = ["n", 20, "h", "w"]
    with tiny_caches() if seed else contextlib.nullcontext():
        fused = Fused(graph_of(network, shape), target, precisions=Precisions(precision))
        assert sum(name != "fp32" for *_, name in fused.compiled.layers) >= 2
        for threads, sizes in enumerate([(1, 20, 1, 1), (3, 20, 7, 5), (1, 20, 23, 41)], 1):
            want = session_for(graph_of(network, shape)).run(None, {"x0": (x := floats(*sizes))})
            for ours, theirs in zip(fused.run([x], threads, want), want):
                assert np.abs(ours - theirs).max() <= BOUNDS[precision] * np.abs(theirs).max()


def attention(size):
    def network(g, q, k, v, mask):
        q, k, v = (g.Reshape(x, [0, 0, 2, size]).transpose(0, 2, 1, 3) for x in (q, k, v))
        weights = g.Softmax(q @ k.transpose(0, 1, 3, 2) * size**-0.5 + mask)
        return g.Reshape((weights @ v).transpose(0, 2, 1, 3), [0, 0, 2 * size])

    return graph_of(network, ["n", "q", 2 * size], *[["n", "k", 2 * size]] * 2, ["n", 1, 1, "k"])


@each_target
@pytest.mark.parametrize("size", [32, 42])
def test_attention_at_any_length_with_huge_values_under_its_mask(size, target):
    fused, plain = Fused(attention(size), target, precisions=Precisions("int16")), session_for(attention(size))
    assert "int16" in fused.compiled.lowest.values()
    for threads, (queries, keys, loudness) in enumerate([(1, 70, 1), (64, 64, 0), (50, 97, 1), (101, 700, 3)], 1):
        q, k, v = (floats(2, count, 2 * size, seed=seed) for seed, count in enumerate((queries, keys, keys)))
        mask = np.zeros((2, 1, 1, keys), "f")
        mask[..., 5], v[:, 5], v[1] = -np.inf, 1e25, np.abs(v[1]).max()
        arrays = [q * loudness, k, v, mask]
        (want,) = plain.run(None, {f"x{index}": array for index, array in enumerate(arrays)})
        for ours, theirs in zip(fused.run(arrays, threads, [want])[0], want):
            assert np.abs(ours - theirs).max() < 3e-3 * np.abs(theirs).max()
    q[0, 3, 0], v[1, 7, size] = np.nan, np.inf
    spoilt = np.zeros(want.shape, bool)
    spoilt[0, 3, :size] = spoilt[1, :, size:] = True
    np.testing.assert_array_equal(np.isnan(fused.run([q, k, v, mask])[0]), spoilt)


QUANTISERS = {
    "ties_to_even": lambda g, x: g.Clip(g.Round(x * 32), -128.0, 127.0) * 0.25 / 8,
    "ties_away": lambda g, x: g.Floor(g.Abs(y := g.Clip(x, -2.0, 2.0) * 63.5) + 0.5) * g.Sign(y) * 0.01,
    "unsigned": lambda g, x: g.Clip(g.Round(x * 128), 0.0, 255.0),
}
TOO_MANY_LEVELS = {
    "wide": lambda g, x: g.Clip(g.Round(x * 64), -128.0, 128.0),
    "unbounded": lambda g, x: g.Round(x * 99),
}


def quantised(quantiser, off_grid=0.0):
    rng = np.random.default_rng(0)
    levels = np.rint(rng.uniform(-1, 1, (96, 48, 3, 3)) * rng.integers(0, 128, (96, 1, 1, 1)))
    kernel = ((levels + off_grid * noise(rng, 96, 48, 3, 3)) * rng.uniform(0.001, 0.1, (96, 1, 1, 1))).astype("f")
    return graph_of(lambda g, x: g.Conv(quantiser(g, x), kernel, pads=[1] * 4), ["n", 48, "h", "w"])


@each_target
@pytest.mark.parametrize("name", QUANTISERS)
def test_a_quantised_layer_runs_exactly_in_integers(name, target):
    fused = compared(lambda: quantised(QUANTISERS[name]), target, [[x := floats(2, 48, 6, 7) * 3]], threads=[2])
    assert EXACT_INTEGERS in {precision for *_, precision in fused.compiled.layers}
    x[0, 5, 0, 0], reached = np.nan, np.zeros((2, 96, 6, 7), bool)
    reached[0, :, :2, :2] = True
    np.testing.assert_array_equal(np.isnan(fused.run([x])[0]), reached)


@pytest.mark.parametrize("target", ALL_TARGETS[:1])
@pytest.mark.parametrize(
    ("quantiser", "off_grid"), [*((item, 0) for item in TOO_MANY_LEVELS.values()), (QUANTISERS["unsigned"], 0.1)]
)
def test_what_does_not_fit_bytes_stays_in_floats(quantiser, off_grid, target):
    fused = compared(lambda: quantised(quantiser, off_grid), target, [[floats(2, 48, 6, 7) * 3]], threads=[2])
    assert {precision for *_, precision in fused.compiled.layers} == {"fp32"}
