import numpy as np
import pytest

from converters.rewrites.cuda_repairs import repair_for_cuda
from tests.converters.kernels.harness import graph_of
from tests.oracle import assert_same, floats, session_for


@pytest.mark.parametrize(
    ("left", "right", "is_expanded"),
    [
        ([3, 1], [3], True),
        (["a", "b"], ["c"], True),
        ([3, 3], [3], False),
        ([3, 3], [1, 1], False),
        (["a"], ["b"], False),
    ],
)
def test_batches_that_could_be_taken_for_alike_are_expanded(left, right, is_expanded):
    repair_for_cuda(graph := graph_of(lambda g, x, y: x @ y, [*left, 2, 4], [*right, 4, 7]))
    assert ("Expand" in [node.op_type for node in graph]) == is_expanded
    x, y = (
        floats(*({"a": 3, "b": 1, "c": 3}.get(size, size) for size in batch), *matrix)
        for batch, matrix in ((left, (2, 4)), (right, (4, 7)))
    )
    assert_same(session_for(graph).run(None, {"x0": x, "x1": y}), [x @ y])


@pytest.mark.parametrize("axes", [[1], [-1, 0], None])
def test_a_reduction_that_may_be_empty_keeps_its_axes(axes):
    repair_for_cuda(graph := graph_of(lambda g, x: g.ReduceSum(x, axes, keepdims=0), [2, "n"]))
    assert [node.attributes["keepdims"].value for node in graph if node.op_type == "ReduceSum"] == [1]
    for x in (floats(2, 0), floats(2, 5)):
        assert_same(session_for(graph).run(None, {"x0": x}), [np.asarray(x.sum(axes and tuple(axes)))])
