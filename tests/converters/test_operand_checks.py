"""Each check's own reason, on an input that Paddle refuses or dies on. The sweep finds missing checks."""

import numpy as np
import paddle
import pytest
from paddle.nn import functional as F

from converters import runtime
from converters.errors import ChildDiedError
from converters.worker.isolation import isolated
from predictor import RunError
from tests.models import load
from tests.oracle import bools, export, floats, ints, paddle_outputs, plain_graph, session_for, since, weight

X, IDS, IMAGE, LOWEST = floats(3, 4), ints(3, 2, high=3), floats(1, 3, 6, 6), np.iinfo("int64").min


def ids(value):
    return np.full_like(IDS, value)


def joined_list(x, y):
    array = paddle.tensor.create_array("float32", [x, y])
    return paddle.tensor.manipulation.tensor_array_to_tensor(array, axis=0)[0]


def in_a_branch(x, y):
    return paddle.static.nn.cond(y.sum() < 100, lambda: paddle.concat([x, y], 1), lambda: y)


# The network, sound inputs, refused inputs, and the reason.
REFUSED = {
    "embedding": (lambda x: F.embedding(x, weight(floats(200, 4))), [IDS], [ids(-100)], "an id is out of range"),
    "one_hot_above": (lambda x: F.one_hot(x, 5), [IDS], [ids(5)], "a class is out of range"),
    "one_hot_below": (lambda x: F.one_hot(x, 5), [IDS], [ids(-1)], "a class is out of range"),
    "gather": (paddle.gather, [X, IDS[0]], [X, ids(3)[0]], "an index is out of range"),
    "gather_nd": (paddle.gather_nd, [X, IDS], [X, ids(3)], "an index is out of range"),
    "index_sample": (paddle.index_sample, [X, IDS], [X, ids(-1)], "an index is out of range"),
    "scatter": (lambda x, at: paddle.scatter(x, at, x), [X, IDS[0]], [X, ids(-4)[0]], "an index is out of range"),
    "row": (lambda x, at: x[at[0]], [X, IDS[0]], [X, ids(3)[0]], "an index is out of range"),
    "by_zero": (paddle.floor_divide, [IDS, ids(1)], [IDS, ids(0)], "divided by zero"),
    "quotient": (paddle.floor_divide, [IDS, ids(1)], [ids(LOWEST), ids(-1)], "overflows"),
    "remainder": (paddle.remainder, [IDS, ids(1)], [ids(LOWEST), ids(-1)], "overflows"),
    "where": (paddle.where, [bools(3, 4), X, X], [bools(3, 4), X, X[:1]], "sizes of its operands differ"),
    "expand": (lambda x, y: x.expand(paddle.shape(y)), [X, X], [X, X[:1]], "do not broadcast"),
    "bmm": (paddle.bmm, [floats(2, 3, 3)] * 2, [floats(2, 3, 3), floats(1, 3, 3)], "sizes of its operands differ"),
    "max": (lambda x: x.max(0), [X], [X[:0]], "at least 1 on axis 0"),
    "reflect": (lambda x: F.pad(x, [2] * 4, "reflect"), [IMAGE], [IMAGE[:, :, :2]], "at least 3 on axis 2"),
    "concat": (lambda x, y: paddle.concat([x, y], 1), [X, X], [X[:0], X], "sizes of its operands differ"),
    "concat_in_a_branch": (in_a_branch, [X, X], [X[:0], X], "sizes of its operands differ"),
    "concat_of_one_input": (lambda x: paddle.concat([x[1:], x[:1]], 1), [X[:2]], [X[:1]], "empty|differ"),
    "list": (joined_list, [X, X], [X, X[:1]], "differ in size"),
}


def feeds(arrays):
    return {f"x{index}": np.ascontiguousarray(array) for index, array in enumerate(arrays)}


@since(3, 3, "it refuses other inputs")
@pytest.mark.parametrize("name", REFUSED)
def test_what_paddle_refuses_fails_with_a_reason(name, tmp_path):
    network, sound, refused, reason = REFUSED[name]
    session = session_for(plain_graph(export(tmp_path, network, *sound, dynamic=(0, 2, 3))))
    session.run(None, feeds(sound))
    with pytest.raises((ChildDiedError, ValueError, IndexError, RuntimeError)):
        paddle_outputs(tmp_path, feeds(refused))

    def error():
        with pytest.raises(Exception, match=runtime.CHECK_MARK) as caught:
            session.run(None, feeds(refused))
        raise ValueError(runtime.summary(caught.value))

    with pytest.raises(ValueError, match=reason):
        isolated(error)


def test_squeezing_an_axis_that_is_not_1_says_so(tmp_path):
    model = load(export(tmp_path, lambda x: x.squeeze(1), floats(2, 1, 3), dynamic="all"))
    assert model.run([floats(2, 1, 3)])[0].shape == (2, 3)
    with pytest.raises(RunError, match="squeeze.*axis 1 does not have size 1"):
        model.run([floats(2, 2, 3)])


def test_a_model_of_fixed_sizes_has_no_checks_on_them(tmp_path):
    def network(x):
        x = F.max_pool2d(F.conv2d(x, weight(floats(4, 3, 3, 3))), 2)
        return paddle.concat([x, x], 1).max(1).expand([2, -1, -1])

    graph = plain_graph(export(tmp_path, network, IMAGE, dynamic=()))
    assert not [node for node in graph if runtime.CHECK_MARK in (node.name or "")]


def test_positions_past_their_table_are_refused_unless_there_are_none(tmp_path):
    table = floats(5, 4)

    def embedded(x):
        positions = paddle.arange(paddle.shape(x)[1], dtype="int64").unsqueeze(0).expand(paddle.shape(x))
        return F.embedding(positions, weight(table))

    model = load(export(tmp_path, embedded, floats(2, 3), dynamic="all"))
    np.testing.assert_array_equal(model.run([floats(2, 5)])[0], [table, table])
    assert model.run([floats(0, 6)])[0].shape == (0, 6, 4)
    with pytest.raises(RunError, match="an id is out of range"):
        model.run([floats(2, 6)])
