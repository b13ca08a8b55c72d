import numpy as np
import onnx_ir as ir
import pytest

from converters import runtime
from converters.graph import nodes
from converters.graph.builder import Builder, Var
from converters.graph.checks import failing_if, settle_checks
from converters.graph.sizes import checked_by
from converters.rewrites import rewrite
from tests.oracle import floats, session_for


def settled(network, shape=("n", 1, "h", "w")):
    """The values that are still checked, and a function that runs the graph."""
    g, x = Builder(), nodes.placeholder("float32", shape, "x")
    copy = nodes.identity(network(g, Var(g, x)).value)
    copy.outputs[0].name = "y"
    graph = ir.Graph([x], copy.outputs, nodes=[*g.nodes, copy], name="checked")
    settle_checks(graph)
    rewrite(graph, "cpu")
    checked = [node.inputs[0] is x for node in graph.all_nodes() if checked_by(node)]
    session = session_for(graph)
    return checked, lambda array: session.run(None, {"x": array})[0]


def pooled(g, x):
    x = failing_if(g, (x.size(2) < 3), x, "it is too low")
    return g.MaxPool(failing_if(g, x.size(3) < 1, x, "it is empty"), kernel_shape=[3, 1], strides=[2, 1])


def test_checks_for_small_maps_become_one_check_of_the_input():
    checked, run = settled(lambda g, x: pooled(g, pooled(g, g.Relu(x))))
    assert checked == [True]
    assert run(floats(2, 1, 7, 1)).shape == (2, 1, 1, 1)
    for shape in ((2, 1, 6, 1), (0, 1, 6, 1), (1, 1, 7, 0)):
        with pytest.raises(Exception) as raised:
            run(floats(*shape))
        assert (
            runtime.summary(raised.value)
            == "in input x, the model needs a size of at least 7 on axis 2 and 1 on axis 3"
        )


def test_a_check_that_cannot_fail_is_dropped():
    checked, _ = settled(lambda g, x: failing_if(g, ~g.Equal(g.Relu(x).sizes(), x.sizes()), x, "they differ"))
    assert checked == []


def test_a_branch_that_does_not_run_does_not_fail():
    _, run = settled(lambda g, x: g.cond(x.size(2) > 9, lambda: [pooled(g, x)], lambda: [x])[0])
    assert run(floats(1, 1, 2, 2)).shape == (1, 1, 2, 2)


@pytest.mark.parametrize("shape", [(), (4,)])
def test_a_check_of_data_outlives_the_reshapes_around_it(shape):
    _, run = settled(lambda g, x: failing_if(g, x < 0, x, "it is negative").reshape(1, -1), shape)
    assert run(np.ones(shape, "f")).all()
    with pytest.raises(Exception, match="it is negative"):
        run(np.full(shape, -1, "f"))
