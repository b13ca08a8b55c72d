import numpy as np
import paddle
import pytest

from tests.oracle import bools, case, check, export, floats, ints, legacy_op, plain_graph

X, CUBE = floats(2, 6), floats(2, 3, 4)
OTHER_BATCHES = [(floats(1, 3, 4),), (floats(0, 3, 4),)]


def size(x, axis):
    return paddle.shape(x)[axis]


def reshapes(x):
    return x.reshape([-1, 4]), x.reshape([0, 12]), x.reshape([0, -1, 2]), x.reshape([size(x, 0), 2, 6])


def flattened(x):
    return x.flatten(), x.flatten(1), x.flatten(0, 1), x.flatten(-1)


def splits(x):
    return x.split(2, -1), x.split([1, -1, 1], 2), x.split(1, 1), x.split([size(x, 1), -1], 2), x.unbind(-2)


def joins(x):
    return paddle.concat([x, x[:, :1]], -2), paddle.stack([x, x], -1), paddle.stack([x], 1), paddle.concat([x])


def expansions(x, like):
    return x.expand([2, -1, 5]), x.expand([size(like, 0), -1, 2]), x.expand_as(like), x.expand(paddle.shape(like))


def tiles(x):
    return x.tile([2]), x.tile([2, 1, 1, 3]), x.tile([size(x, 0), 1, 2]), x.tile(paddle.shape(x)[1:]), x.tile([1])


def rolls(x):
    return x.roll(5), x.roll([1, -7], [0, -1]), x.roll(3, 1), x.roll(size(x, 0), 2), x.flip([0, -1]), x.flip([1])


def repeats(x):
    return x.repeat_interleave(2, 0), x.repeat_interleave(3, -1), x.repeat_interleave(2)


def with_shape_output(kind, x, **attrs):
    return legacy_op(kind, {"X": x}, ("Out", "XShape"), ("float32", "float32"), **attrs)[0]


def old_operators(x):
    return (
        with_shape_output("reshape2", x, shape=[0, -1]),
        with_shape_output("unsqueeze2", x, axes=[1, 0]),
        with_shape_output("transpose2", x, axis=[1, 0, 2]),
        legacy_op("reverse", {"X": x}, axis=[0, 2]),
    )


def partial(x):
    return [legacy_op(kind, {"X": [x, x]}, start_index=2, length=3) for kind in ("partial_concat", "partial_sum")]


CASES = [
    case("measures", lambda x: (paddle.shape(x), paddle.numel(x), paddle.is_empty(x)), CUBE, more=OTHER_BATCHES),
    case("reshape", reshapes, CUBE, more=OTHER_BATCHES),
    case("reshape_dynamic", lambda x: (*reshapes(x), x.reshape([0, size(x, 2), -1])), CUBE, dynamic="all"),
    case("reshape_by_input", paddle.reshape, CUBE, np.array([0, -1]), dynamic=[(0,), ()]),
    case("reshape_to_empty", lambda x: x.reshape([1, size(x, 0), 12]), CUBE, more=OTHER_BATCHES),
    case("scalars", lambda x: (x.reshape([1, 1]).reshape([]), x.flatten(), x.squeeze(), x.unsqueeze(-1), x.tile([2]),
                               paddle.stack([x, x]), x.expand([2]), paddle.shape(x), x.flip([])), floats()),
    case("flatten", flattened, CUBE, more=OTHER_BATCHES),
    case("flatten_dynamic", flattened, CUBE, more=OTHER_BATCHES, dynamic="all"),
    case("squeeze", lambda x: (x.squeeze(), x.squeeze([1, 2]), x.squeeze(0), x.squeeze([-1, 3])), floats(2, 1, 3, 1),
         dynamic=()),
    case("squeeze_dynamic", lambda x: (x.squeeze(), x.squeeze(1)), floats(2, 1, 3), more=[(floats(1, 1, 3),)],
         dynamic="all"),
    case("unsqueeze", lambda x: [x.unsqueeze(axes) for axes in ([1, 0], [0, 1], [-1, -1], [2, -3, 0])], X),
    case("transpose", lambda x: (x.transpose([2, 0, 1]), x.transpose([-1, 1, 0]), x.T, x.moveaxis(0, 2)), CUBE),
    case("join", joins, CUBE, more=OTHER_BATCHES),
    case("join_bool", joins, bools(2, 3, 4)),
    case("concat_on_runtime_axis", lambda x, axis: paddle.concat([x, x], axis), X, np.array([0]), declines="axis"),
    case("split", splits, CUBE, more=OTHER_BATCHES),
    case("split_dynamic", lambda x: (x.split(2), x.split([1, -1]), paddle.unstack(x.reshape([2, -1]))), X,
         dynamic="all"),
    case("expand", expansions, floats(3, 1), CUBE, dynamic="all"),
    case("broadcast", lambda *xs: paddle.broadcast_tensors(xs), floats(3, 1), floats(2, 1, 4), floats(4), dynamic=()),
    case("meshgrid", paddle.meshgrid, floats(3), floats(2), floats(4)),
    case("tile", tiles, CUBE, more=OTHER_BATCHES[:1]),
    case("roll_and_flip", rolls, CUBE, more=OTHER_BATCHES),
    case("repeat", repeats, CUBE, more=OTHER_BATCHES[:1], dynamic="all"),
    case("repeat_each", lambda x, n: (x.repeat_interleave(n, 0), x.T.repeat_interleave(n, -1)), ints(4, 2),
         np.array([0, 2, 0, 3]), more=[(ints(2, 2), np.array([1, 0]))]),
    case("old_operators", old_operators, CUBE, legacy=True),
    case("partial", partial, X, legacy=True),
]  # fmt: skip


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)


def test_constant_arguments_give_single_nodes(tmp_path):
    def chain(x):
        x = x.reshape([-1, 6, 2]).transpose([0, 2, 1]).unsqueeze(1).squeeze(1)[:, 1:]
        return paddle.concat(x.split(2, -1), 1).flatten(1)

    graph = plain_graph(export(tmp_path, chain, CUBE))
    expected = ["Reshape", "Transpose", "Unsqueeze", "Squeeze", "Slice", "Split", "Concat", "Reshape"]
    needed = [node.op_type for node in graph if node.op_type not in ("Identity", "Shape", "Gather")]
    assert needed == expected
