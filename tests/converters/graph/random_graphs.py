"""Random graphs that move, mix and measure their axes in every way, whether or not that is wise."""

import contextlib

import numpy as np
import onnx_ir as ir

from converters.errors import Decline
from converters.graph import nodes
from converters.graph.builder import Builder, Var
from converters.graph.checks import failing_if
from tests.oracle import session_for


def axis_of(x, rng):
    return int(rng.integers(x.rank))


def some_size(g, x, other, rng):
    """A number, a size, or a little arithmetic on sizes."""
    one, two = x.size(axis_of(x, rng)), other.size(axis_of(other, rng))
    return [0, -1, -1, 1, 2, 3, one, one, one, two, one * two, one * 2, one / 2, one + 1][rng.integers(14)]


def reshape(g, x, other, rng):
    target = [some_size(g, x, other, rng) for _ in range(rng.integers(1, 4))]
    target[0] = [target[0], 0, x.size(0), other.size(0)][rng.integers(4)]
    if not any(isinstance(size, int) and size == -1 for size in target):
        target.insert(rng.integers(len(target) + 1), -1)
    return g.Reshape(x, g.ints(target), allowzero=int(rng.random() < 0.2)).hint([None] * len(target))


def enlarge(g, x, other, rng):
    sizes = [some_size(g, x, other, rng) if rng.random() < 0.4 else 1 for _ in range(x.rank)]
    return g.emit(rng.choice(["Expand", "Tile"]), x, g.Abs(g.ints(sizes))).hint([None] * x.rank)


def cut(g, x, other, rng):
    bounds = [[None, None, some_size(g, x, other, rng)][rng.integers(3)] for _ in range(2)]
    return x[(slice(None),) * axis_of(x, rng) + (slice(*bounds, [None, 2, -1][rng.integers(3)]),)]


def pad(g, x, other, rng):
    return g.Pad(x, [[1, 0], [1, -1], [0, 0]][rng.integers(3)], None, [axis_of(x, rng)])


def window(g, x, other, rng):
    options = {"strides": [int(rng.integers(1, 3))], "pads": [int(rng.integers(2)), 0]}
    x = x if x.rank == 3 else x.unsqueeze(1)
    if rng.random() < 0.5:
        return g.MaxPool(x, kernel_shape=[2], ceil_mode=int(rng.random() < 0.2), **options)
    return g.emit(rng.choice(["Conv", "ConvTranspose"]), x[:, :1], np.float32([[[1, 2]]]), **options)


def branch(g, x, other, rng):
    test = some_size(g, x, other, rng) + g.const(0) > 2
    return g.cond(test, lambda: [x * 2], lambda: [[g.Neg(x), other][rng.integers(2)]])[0]


def check(g, x, other, rng):
    faults = [other > 2.5, other.size(axis_of(other, rng)) < 2, g.ReduceMax(other, keepdims=0) < 1][rng.integers(3)]
    return failing_if(g, faults, x, "it was asked to")


def join(g, x, other, rng):
    """Concat alone would not compare the sizes of an empty operand."""
    is_empty = g.Equal(g.Size(x), 0) | g.Equal(g.Size(other), 0)
    return g.Concat(failing_if(g, is_empty, x, "an operand is empty"), other, axis=axis_of(x, rng))


STEPS = [
    *[reshape] * 4, enlarge, enlarge, cut, cut, pad, window, branch, check, join,
    lambda g, x, other, rng: x.transpose(*rng.permutation(x.rank).tolist()),
    lambda g, x, other, rng: x.unsqueeze(int(rng.integers(x.rank + 1))),
    lambda g, x, other, rng: g.Flatten(x, axis=axis_of(x, rng)),
    lambda g, x, other, rng: g.Tanh(x) + other,
    lambda g, x, other, rng: g.Where(x > 0, other, rng.normal(size=rng.integers(1, 3, rng.integers(3))).astype("f")),
    lambda g, x, other, rng: x * g.ints(some_size(g, x, other, rng)).astype("f"),
    lambda g, x, other, rng: x + g.arange(x.size(axis_of(x, rng))).astype("f"),
    lambda g, x, other, rng: x @ other.moveaxis(-1, axis_of(other, rng)),
    lambda g, x, other, rng: g.ReduceSum(x, [axis_of(x, rng)], keepdims=int(rng.integers(2))),
    lambda g, x, other, rng: g.Softmax(x, axis=axis_of(x, rng)),
    lambda g, x, other, rng: g.CumSum(x, axis_of(x, rng)),
    lambda g, x, other, rng: g.Split(x, num_outputs=2, axis=axis_of(x, rng), outputs=2)[rng.integers(2)],
    lambda g, x, other, rng: g.TopK(x, [1], axis=axis_of(x, rng), outputs=2)[0],
    lambda g, x, other, rng: g.Gather(x, [0, [0], (other > 0).astype("i")][rng.integers(3)], axis=axis_of(x, rng)),
    lambda g, x, other, rng: g.GatherElements(x, (other > 0).astype("i"), axis=axis_of(x, rng)),
    lambda g, x, other, rng: g.const(np.float32([[1, 2]])).expand(x.size(0), 1).hint([None, 2]),
]  # fmt: skip
SHAPES = [("n", "a"), ("n", 4), ("n", "a", 2), ("n", 2, "a"), ("n", "a", "b"), ("n", 1, 6)]


def random_graph(seed):
    """Its one output is its last value."""
    g, rng = Builder(), np.random.default_rng(seed)
    shapes = [SHAPES[index] for index in rng.integers(len(SHAPES), size=rng.choice([1, 1, 2]))]
    inputs = [nodes.placeholder("float32", shape, f"x{index}") for index, shape in enumerate(shapes)]
    values = [Var(g, value) for value in inputs]
    for step in rng.integers(len(STEPS), size=rng.integers(1, 5)):
        with contextlib.suppress(Decline):  # The operands do not suit the step.
            result = STEPS[step](g, values[-1], values[rng.integers(len(values))], rng)
            values += [result] if 0 < result.rank < 5 and result.const is None else []
    copy = nodes.identity(values[-1].value)
    copy.outputs[0].name = "y"
    return ir.Graph(inputs, copy.outputs, nodes=[*g.nodes, copy], name="random")


def random_feeds(graph, rows, rng):
    sizes = {"n": rows, "a": rng.choice([1, 2, 3, 4, 6]), "b": rng.choice([1, 2, 4])}
    shapes = {x.name: [size if isinstance(size, int) else sizes[size.value] for size in x.shape] for x in graph.inputs}
    return {name: rng.normal(size=shape).astype("f") for name, shape in shapes.items()}


def opened(graph):
    """A session, or None if ONNX Runtime sees that every run would fail."""
    with contextlib.suppress(Exception):
        return session_for(graph)


def outcome(session, feeds):
    """The result, or None if the run fails."""
    with contextlib.suppress(Exception):
        return session.run(None, feeds)[0]
