"""What fuses, and what must be left to ONNX Runtime. Each row is also compared with it."""

import numpy as np
import pytest

from converters import runtime
from converters.kernels import regions
from converters.kernels.readers import matrices
from tests.converters.kernels import random_networks as parts
from tests.converters.kernels.harness import GPU_TARGETS, TARGETS, Fused, compared, graph_of, tiny_caches
from tests.converters.kernels.random_networks import attention, conv, linear, noise, normed, shuffle, up
from tests.oracle import floats

IMAGE, TOKENS = ["n", 24, "h", "w"], ["n", "t", 24]
SIZES = {4: [(1, 24, 13, 21), (5, 24, 2, 3)], 3: [(1, 70, 24), (3, 5, 24), (4, 1, 24)]}


def gate(g, x, rng):
    return g.HardSigmoid(conv(g, g.Relu(conv(g, g.GlobalAveragePool(x), rng, 6, [1, 1])), rng, x.shape[1], [1, 1]))


def pyramid(g, x, rng):
    fine = conv(g, x, rng, 16, [2, 2], pads=[0, 0, 1, 1])
    return g.Concat(y := up(g, fine, rng), conv(g, y, rng, 8) + conv(g, y, rng, 8), axis=1)


# The input's shape, the network, and how many layers it may come to.
FUSED = {
    "epilogue": (IMAGE, lambda g, x, rng: g.Gelu(conv(g, x, rng, 24) * 2 + noise(rng, 24, 1, 1)), 3),
    "residual": (IMAGE, lambda g, x, rng: g.Relu((y := conv(g, x, rng, 40)) + conv(g, y, rng, 40, [3, 3])), 4),
    "swish": (IMAGE, lambda g, x, rng: (y := conv(g, x, rng, 20)) * g.Reciprocal(g.Exp(-y) + 1), 3),
    "gate": (IMAGE, lambda g, x, rng: (y := conv(g, x, rng, 20)) * gate(g, y, rng), 8),
    "joined_without_a_copy": (IMAGE, lambda g, x, rng: conv(g, g.Concat(conv(g, x, rng, 8), x, axis=1), rng, 9), 4),
    "shuffled_without_a_copy": (IMAGE, lambda g, x, rng: conv(g, shuffle(g, conv(g, x, rng, 20), rng), rng, 9), 5),
    "narrow_groups": (IMAGE, lambda g, x, rng: conv(g, x, rng, 24, [3, 3], groups=6), 3),
    "wide_groups": (IMAGE, lambda g, x, rng: conv(g, x, rng, 10, [3, 3], groups=2), 5),
    "choices": (IMAGE, lambda g, x, rng: g.Where((y := conv(g, x, rng, 20)) > 0.3, g.Where(y <= 1, y, -y), 0.5), 3),
    "labels": (IMAGE, lambda g, x, rng: g.ArgMax(g.Relu(conv(g, x, rng, 35) - 2), axis=1).astype("f"), 3),
    "pyramid": (IMAGE, pyramid, 8),
    "signal": (TOKENS, parts.signal, 1),
    "feed_forward": (
        TOKENS, lambda g, x, rng: normed(g, x + linear(g, g.Gelu(linear(g, x, rng, 96)), rng, 24), rng), 3
    ),
    "wide_head": (TOKENS, lambda g, x, rng: g.Softmax(linear(g, x, rng, 1001)), 2),
    "deep": (TOKENS, lambda g, x, rng: linear(g, g.Relu(linear(g, x, rng, 3000)), rng, 70), 2),
}  # fmt: skip
LEFT = {
    "Conv": (IMAGE, lambda g, x, rng: conv(g, x, rng, 1)),
    "MaxPool": (
        IMAGE, lambda g, x, rng: g.MaxPool(conv(g, x, rng, 8), kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)
    ),
    "Softmax": (TOKENS, lambda g, x, rng: g.Softmax(linear(g, x, rng, 20), axis=1)),
    "Transpose": (IMAGE, lambda g, x, rng: conv(g, x, rng, 8).transpose(0, 1, 3, 2)),
    "Concat": (IMAGE, lambda g, x, rng: g.Concat(y := conv(g, x, rng, 8), y, axis=2)),
    "Reshape": (TOKENS, lambda g, x, rng: linear(g, x, rng, 8).reshape(-1, 4)),
}  # fmt: skip


def fused(shape, network, target):
    def make():
        return graph_of(lambda g, x: network(g, x, np.random.default_rng(0)), shape)

    with tiny_caches():
        return compared(make, target, [[floats(*size)] for size in SIZES[len(shape)]])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", FUSED)
def test_it_is_one_region(name, target):
    shape, network, layers = FUSED[name]
    found = fused(shape, network, target)
    assert (found.left, len(found.compiled.regions[0])) == (["Region"], layers)


@pytest.mark.parametrize("target", TARGETS[:1])
@pytest.mark.parametrize("name", LEFT)
def test_it_is_left_to_onnx_runtime(name, target):
    assert name in fused(*LEFT[name], target).left


@pytest.mark.parametrize("target", TARGETS + GPU_TARGETS)
@pytest.mark.parametrize("seed", range(4))
def test_attention(seed, target):
    found = fused(TOKENS, lambda g, x, rng: attention(g, x, np.random.default_rng(seed)), target)
    assert not {"MatMul", "Softmax"} & set(found.left)


@pytest.mark.parametrize("target", TARGETS + GPU_TARGETS)
def test_one_token_against_a_cache(target):
    def step(g, x, keys, values, mask):
        rng = np.random.default_rng(0)
        q, k, v = (g.Reshape(linear(g, x, rng, 24), [0, 0, 2, 12]).transpose(0, 2, 1, 3) for _ in range(3))
        keys, values = g.Concat(keys, k, axis=2), g.Concat(values, v, axis=2)
        mixed = g.Softmax(q @ keys.transpose(0, 1, 3, 2) / 3 + mask) @ values
        return [linear(g, g.Reshape(mixed.transpose(0, 2, 1, 3), [0, 0, 24]), rng, 24), keys]

    cache = ["n", 2, "p", 12]
    inputs = [
        [floats(n, t, 24), floats(n, 2, p, 12), floats(n, 2, p, 12, seed=1), floats(*mask, p + t)]
        for n, t, p, mask in [(1, 1, 100, (1, 1, 1)), (2, 1, 15, (2, 2, 1)), (2, 9, 0, (1, 1, 9)), (1, 3, 4, (1, 2, 3))]
    ]
    assert "Softmax" not in compared(lambda: graph_of(step, TOKENS, cache, cache, list("abcd")), target, inputs).left


@pytest.mark.parametrize("target", TARGETS + GPU_TARGETS)
def test_windows_of_attention_share_their_masks(target):
    def network(g, x):
        rng = np.random.default_rng(0)
        windows = x.reshape(x.size(0) * 3, 7, 24)
        q, k, v = (g.Reshape(linear(g, windows, rng, 24), [0, 0, 2, 12]).transpose(0, 2, 1, 3) for _ in range(3))
        scores = (q @ k.transpose(0, 1, 3, 2) + noise(rng, 2, 7, 7)).reshape(-1, 3, 2, 7, 7) + 9 * noise(
            rng, 3, 1, 7, 7
        )
        return g.Reshape((g.Softmax(scores.reshape(-1, 2, 7, 7)) @ v).transpose(0, 2, 1, 3), [0, 0, 24])

    inputs = [[floats(n, 21, 24)] for n in (1, 2, 5)]
    assert "Softmax" not in compared(lambda: graph_of(network, ["n", 21, 24]), target, inputs).left


def two_maps(g, x, y):
    rng = np.random.default_rng(0)
    return conv(g, x, rng, 24, [3, 3], pads=[0] * 4) + conv(g, y, rng, 24, [1, 1])


@pytest.mark.parametrize("target", TARGETS[:1] + GPU_TARGETS)
def test_sizes_broadcast_at_run_time_or_are_refused_with_a_cause(target):
    sizes = [((2, 5, 6), (2, 3, 4)), ((2, 3, 6), (1, 4, 1)), ((1, 5, 3), (3, 1, 9))]
    inputs = [[floats(n, 24, *sides) for n, *sides in pair] for pair in sizes]
    found = compared(lambda: graph_of(two_maps, IMAGE, ["m", 24, "i", "j"]), target, inputs)
    assert found.run([floats(0, 24, 5, 6), floats(0, 24, 3, 4)])[0].shape == (0, 24, 3, 4)
    causes = {
        "do not broadcast": ((1, 5, 6), (1, 3, 5)),
        "batches differ": ((2, 5, 6), (3, 3, 4)),
        "too small": ((1, 1, 6), (1, 1, 4)),
    }
    for cause, pair in causes.items():
        with pytest.raises(RuntimeError) as raised:
            found.run([floats(n, 24, *sides) for n, *sides in pair])
        assert cause in runtime.summary(raised.value)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("value", [1e20, np.nan, np.inf])
def test_an_outlier_spoils_only_what_its_windows_reach(value, target):
    def network(g, x):
        rng = np.random.default_rng(0)
        return conv(g, conv(g, x, rng, 40, [3, 3])[:, :20], rng, 20, [3, 3], groups=5)

    found, x = Fused(graph_of(network, IMAGE), target), floats(2, 24, 14, 14)
    (clean,), far = found.run([x]), np.ones((2, 20, 14, 14), bool)
    x[0, 3, 6, 7], far[0, :, 4:9, 5:10] = value, False
    np.testing.assert_array_equal(found.run([x])[0][far], clean[far])


@pytest.mark.parametrize("target", TARGETS[:1] + GPU_TARGETS)
@pytest.mark.parametrize("height", [1, 2])
def test_windows_that_are_taller_than_the_map(height, target):
    def network(g, x):
        rng = np.random.default_rng(0)
        windows = [
            {"size": [3, 3]}, {"size": [3, 1]}, {"size": [5, 5], "groups": 24}, {"size": [5, 3], "strides": [2, 1]},
            {"size": [3, 3], "dilations": [3, 1], "pads": [3, 1, 3, 1]},
            {"size": [2, 1], "dilations": [4, 1], "pads": [2, 0, 2, 0]},
        ]  # fmt: skip
        return [conv(g, x, rng, 24, **window) for window in windows]

    found = compared(lambda: graph_of(network, ["n", 24, height, "w"]), target, [[floats(3, 24, height, 11)]])
    assert set(found.left) == {"Region"}


@pytest.mark.parametrize("target", TARGETS[:1])
def test_no_region_holds_too_many_weights(target, monkeypatch):
    def network(g, x, rng):
        for outputs in (24, 24, 24, 24, 24, 100):
            x = g.Relu(linear(g, x, rng, outputs))
        return x

    for module in (regions, matrices):
        monkeypatch.setattr(module, "MAX_WEIGHT_BYTES", 2 * 24 * 24 * 4)
    found = fused(TOKENS, network, target)
    assert ([len(region) for region in found.compiled.regions], "MatMul" in found.left) == ([2, 2, 1], True)


@pytest.mark.parametrize("target", TARGETS[:1])
def test_branches_that_meet_late_are_one_region(target):
    def network(g, *inputs):
        rng = np.random.default_rng(0)
        branches = [g.Relu(linear(g, x, rng, 24)) for x in inputs]
        for _ in range(2):
            branches = [g.Relu(linear(g, one + other, rng, 24)) for one, other in zip(branches[::2], branches[1::2])]
        return [*branches, linear(g, inputs[0], rng, 24) + branches[0], linear(g, inputs[3], rng, 24) + branches[0]]

    found = compared(lambda: graph_of(network, *[TOKENS] * 4), target, [[floats(2, 5, 24)] * 4], threads=[2])
    assert found.left == ["Region"]


@pytest.mark.parametrize("target", TARGETS[:1] + GPU_TARGETS)
def test_layers_in_loops_and_branches(target):
    def network(g, x):
        rng = np.random.default_rng(0)
        start = linear(g, x, rng, 24)
        (looped,) = g.loop(lambda _, y: [g.Tanh(linear(g, y.hint([None, None, 24]), rng, 24)) + start], [x], count=3)
        return g.cond(x.size(1) > 9, lambda: [linear(g, start, rng, 24)], lambda: [looped])

    assert fused(TOKENS, lambda g, x, rng: network(g, x), target).left.count("Region") == 3


@pytest.mark.parametrize("target", TARGETS[:1])
def test_more_threads_than_cores_or_than_the_pool_has(target):
    found, x = Fused(parts.random_network(1), target, is_fenced=False), floats(1, 1, 200, 200)
    expected = found.open(1).run(None, found.feeds([x], 1))
    for pool, asked in ((16, 16), (2, 9), (1, 4)):
        for got, want in zip(found.open(pool).run(None, found.feeds([x], asked)), expected):
            np.testing.assert_array_equal(got, want)
