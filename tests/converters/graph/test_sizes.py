import numpy as np

from converters.graph import formulas, nodes
from converters.graph.builder import Builder, Var
from converters.graph.sizes import shape_of
from tests.converters.graph.random_graphs import opened, outcome, random_feeds, random_graph


def test_formulas_give_the_sizes_of_real_runs():
    compared = 0
    for seed in range(1500):
        graph, rng = random_graph(seed), np.random.default_rng(seed)
        shape = shape_of(graph.outputs[0])
        session = opened(graph)
        for feeds in (random_feeds(graph, rows, rng) for rows in ((1, 2, 3) if session else ())):
            if (result := outcome(session, feeds)) is None or not result.size:
                continue
            known = {
                formulas.as_symbol(size): real
                for x in graph.inputs
                for size, real in zip(shape_of(x), feeds[x.name].shape)
            }
            for size, real in zip(shape, result.shape, strict=True):
                if formulas.unknowns_in(size) <= known.keys():
                    assert formulas.evaluate(size, known.get) == real, (seed, graph)
                    compared += not isinstance(size, int)
    assert compared > 2000


def test_different_ways_to_one_size_give_one_formula():
    g = Builder()
    x = Var(g, nodes.placeholder("float32", ["n", 1, "h", "w"]))

    def halved(x, size):
        return g.Conv(x, np.ones((1, 1, size, size), "f"), strides=[2, 2], pads=[size // 2] * 4)

    quartered = g.Conv(x, np.ones((1, 1, 7, 7), "f"), strides=[4, 4], pads=[3] * 4)
    tokens = g.Reshape(quartered, [0, 1, -1])
    restored = g.Reshape(tokens, g.ints(-1, 1, quartered.sizes(2)))
    assert shape_of(halved(halved(x, 3), 1).value) == shape_of(quartered.value) == shape_of(restored.value)
    assert shape_of(halved(x, 2).value) != shape_of(halved(x, 3).value)


def test_a_deep_graph():
    g = Builder()
    y = x = Var(g, nodes.placeholder("float32", ["n", "m"]))
    for _ in range(3000):
        y = y + x
    assert shape_of(y.value) == shape_of(x.value)
