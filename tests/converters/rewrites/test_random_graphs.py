"""Rewriting a random network changes its result only by rounding."""

import numpy as np
import onnx_ir as ir
from hypothesis import given, settings
from hypothesis import strategies as st

from converters.graph import nodes
from converters.graph.builder import Builder, Var
from converters.rewrites import rewrite
from tests.oracle import assert_same, floats, session_for

CHANNELS = [1, 3, 8, 16, 18, 32, 40]


def noise(rng, *shape):
    return (rng.uniform(-1.5, 1.5, shape) / np.sqrt(np.prod(shape[1:]))).astype("f")


def conv(g, x, rng, outputs=None, size=None, groups=1):
    outputs, size = outputs or rng.choice(CHANNELS), size or int(rng.choice([1, 3]))
    bias = noise(rng, outputs) if rng.random() < 0.6 else None
    return g.Conv(x, noise(rng, outputs, x.shape[1] // groups, size, size), bias, group=groups, pads=[size // 2] * 4)


def up(g, x, rng, mode="nearest"):
    options = {"mode": mode, "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return g.Resize(g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), None, np.float32([1, 1, 2, 2]), **options)


def resized_like(g, x, other):
    return g.Resize(x, None, None, g.ints(x.sizes(0, 2), other.sizes(2)), mode="linear").hint(x.shape[:2] + (None,) * 2)


def through_tokens(g, x, rng):
    tokens = x.reshape(x.size(0), x.shape[1], x.size(2) * x.size(3)).transpose(0, 2, 1)
    for outputs in rng.choice([8, 64, 72], 2):
        tokens = g.Gelu(tokens @ noise(rng, outputs, tokens.shape[2]).T + noise(rng, outputs))
    return tokens.transpose(0, 2, 1).reshape(x.size(0), tokens.shape[2], x.sizes(2))


def normalized_tokens(g, x, rng):
    tokens = conv(g, x, rng, rng.choice([16, 24, 48])).transpose(0, 2, 3, 1)
    scale, shift = rng.uniform(-1, 1, (2, tokens.shape[3])).astype("f")
    return g.LayerNormalization(tokens, scale, shift, epsilon=0.1).transpose(0, 3, 1, 2)


def like(g, other, x, rng):
    return other if other.shape[1] == x.shape[1] else conv(g, other, rng, x.shape[1])


# Each keeps the height and width. `other` is any earlier value.
STEPS = [
    lambda g, x, other, rng: conv(g, x, rng),
    lambda g, x, other, rng: conv(g, x, rng, size=3),
    lambda g, x, other, rng: conv(g, x, rng, x.shape[1], groups=x.shape[1]),
    lambda g, x, other, rng: x * float(rng.uniform(-2, 2)) + float(rng.uniform(-1, 1)),
    lambda g, x, other, rng: noise(rng, x.shape[1], 1, 1) - x * noise(rng, x.shape[1], 1, 1),
    lambda g, x, other, rng: g.emit(rng.choice(["Relu", "HardSwish", "Sigmoid", "LeakyRelu", "Gelu"]), x),
    lambda g, x, other, rng: x + like(g, other, x, rng),
    lambda g, x, other, rng: x * g.Tanh(like(g, other, x, rng)),
    lambda g, x, other, rng: x * g.HardSigmoid(conv(g, g.GlobalAveragePool(other), rng, x.shape[1], 1)),
    lambda g, x, other, rng: x + g.GlobalMaxPool(like(g, other, x, rng)),
    lambda g, x, other, rng: g.Concat(x, other, axis=1),
    lambda g, x, other, rng: g.Gather(x, rng.integers(0, x.shape[1], rng.choice(CHANNELS)), axis=1),
    lambda g, x, other, rng: up(g, x, rng, rng.choice(["nearest", "nearest", "linear"])),
    lambda g, x, other, rng: g.AveragePool(
        x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=int(rng.integers(2))
    ),
    lambda g, x, other, rng: g.ConvTranspose(
        g.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2]), noise(rng, x.shape[1], 3, 2, 2), strides=[2, 2]
    ),
    lambda g, x, other, rng: g.Softmax(x, axis=1),
    lambda g, x, other, rng: x * g.Tanh(g.emit(rng.choice(["ReduceMax", "ReduceMean", "ReduceSum"]), other, [1])),
    lambda g, x, other, rng: resized_like(g, g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), other),
    lambda g, x, other, rng: conv(g, conv(g, x, rng, rng.choice([64, 170]), 1), rng, rng.choice([70, 160]), 3),
    lambda g, x, other, rng: through_tokens(g, x, rng),
    lambda g, x, other, rng: normalized_tokens(g, x, rng),
    lambda g, x, other, rng: x / g.Sqrt(g.ReduceMean(other * other, [1]) + 0.5),
    lambda g, x, other, rng: x - g.ReduceMean(like(g, other, x, rng), [2, 3]),
    lambda g, x, other, rng: conv(g, x, rng, x.shape[1]) + conv(g, x, rng, x.shape[1]) + x,
    lambda g, x, other, rng: conv(g, g.Concat(up(g, conv(g, x, rng, 70), rng), other, axis=1), rng, size=1),
]


def network(steps, seed):
    g, rng = Builder(), np.random.default_rng(seed)
    image = nodes.placeholder("float32", ["n", 3, "h", "w"], "x")
    values = [conv(g, Var(g, image), rng)]
    for step in steps:
        values.append(STEPS[step](g, values[-1], values[rng.integers(len(values))], rng))
    copies = [nodes.identity(value.value) for value in (values[-1], values[rng.integers(len(values))])]
    for index, copy in enumerate(copies):
        copy.outputs[0].name = f"y{index}"
    return ir.Graph([image], [copy.outputs[0] for copy in copies], nodes=g.nodes + copies, name="random")


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.lists(st.integers(0, len(STEPS) - 1), min_size=2, max_size=10), st.integers(0, 2**16))
def test_rewrites_keep_the_answer(steps, seed):
    rewrite(graph := network(steps, seed), "cpu")
    fast, plain = session_for(graph), session_for(network(steps, seed))
    for image in (floats(1, 3, 6, 8), floats(3, 3, 4, 2), floats(2, 3, 26, 28)):
        assert_same(fast.run(None, {"x": image}), plain.run(None, {"x": image}))
