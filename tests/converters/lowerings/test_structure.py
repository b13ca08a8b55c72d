import numpy as np
import paddle
import pytest

from tests.oracle import case, check, floats, legacy_op, weight


def count(n):
    return np.array(n, "int64")


def branch(x):
    if x.sum() > 0:  # noqa: SIM108
        y = x * 2
    else:
        y = x[:, :2] - 1
    return y


def halve_until_small(x):
    steps = paddle.zeros([], "int64")
    while x.abs().max() > 0.3:
        x = x / 2
        steps = steps + 1
    return x, steps


def collect(x, n):
    items = [x]
    for _ in range(n):
        x = paddle.sin(x) + 1
        items.append(x)
    return paddle.stack(items, axis=1), paddle.concat(items, axis=0), items[-1]


def grow(x, n):
    for i in range(n):
        if i % 2 == 0:
            x = paddle.concat([x, x[:, :1] * 3], axis=1)
    return x.mean(axis=1), x


def swap(x, y, n):
    for _ in range(n):
        x, y = y, x + y
    return x, y


def fill_rows(x, n):
    """Not traced: after `table[i] = ...` in a loop, Paddle's exporter loses the result in some heap layouts."""

    def fill(i, table):
        return i + 1, paddle.static.setitem(table, i, x.sum(axis=0) * i.astype("float32"))

    return paddle.static.nn.while_loop(lambda i, _: i < n, fill, [paddle.zeros([], "int64"), paddle.zeros([6, 4])])[1]


def overwrite_item(x):
    array = paddle.tensor.create_array("float32")
    for position, item in ((0, x), (1, x * 2), (0, x * 3)):
        paddle.tensor.array_write(item, paddle.full([1], position, "int64"), array)
    first = paddle.tensor.array_read(array, paddle.full([1], 0, "int64"))
    return first, paddle.tensor.array_length(array), paddle.tensor.manipulation.tensor_array_to_tensor(array, axis=0)


def pop_last(x, n):
    items = [x, x + 1]
    for _ in range(n):
        items.append(items[-1] * 2)
    last = items.pop()
    return last, paddle.stack(items[1:])


def static_loop(x, n):
    w = weight(floats(4, 4))
    start = paddle.zeros([], "int64")
    return paddle.static.nn.while_loop(
        lambda i, h: i < n, lambda i, h: (i + 1, paddle.nn.functional.linear(h, w)), [start, x]
    )


def static_branch(x):
    paddle.logical_not = lambda test: legacy_op("logical_not", {"X": test}, dtypes=["bool"])  # Exports are forked.
    return paddle.static.nn.cond(x.mean() > 0, lambda: x * 2, lambda: x - 1)


def nested(x, n):
    # Not `for` inside `for`: on that, Paddle's exporter fails or crashes in about one heap layout of fifty.
    i = paddle.zeros([], "int64")
    while i < n:
        j = paddle.zeros([], "int64")
        while j < i:
            x = x + j.astype("float32")
            j = j + 1
        i = i + 1
    return x


def skip_and_stop(x, n):
    for i in range(n):
        if i % 2 == 1:
            continue
        if x.sum() > 20:
            break
        x = x * 2 + 1
    return x


def append_some(x, n):
    items = [x]
    for _ in range(n):
        if x.sum() > 0:
            items.append(x * 2)
        x = -x
    return paddle.concat(items)


def beam_search(x, n):
    scores, paths = paddle.zeros([1]), paddle.zeros([1, 1], "int64")
    for _ in range(n):
        steps = paddle.sin(x[0] * (paths[:, -1:] + 1).astype("float32"))
        scores, best = (scores.unsqueeze(1) + steps).flatten().topk(2)
        paths = paddle.concat([paddle.gather(paths, best // 4), (best % 4).unsqueeze(1)], 1)
    return paths, scores


X, POSITIVE, NEGATIVE = floats(2, 4), floats(3, 4, low=0), floats(1, 4, high=0)
TRIPS = [(floats(3, 4), count(0)), (floats(1, 4), count(1))]

CASES = [
    case("if", branch, POSITIVE, more=[(NEGATIVE,)], traced=True),
    case("if_legacy", static_branch, POSITIVE, more=[(NEGATIVE,)], legacy=True),
    case("while_on_value", halve_until_small, X, more=[(X / 100,)], traced=True),
    case("while_with_weights", static_loop, X, count(3), more=TRIPS),
    case("while_legacy", static_loop, X, count(3), more=TRIPS, legacy=True),
    case("append", collect, X, count(3), more=TRIPS, traced=True),
    case("if_inside_while_grows", grow, X, count(5), more=TRIPS, dynamic="all", traced=True),
    case("nested_loops", nested, X, count(4), more=TRIPS, traced=True),
    case("continue_and_break", skip_and_stop, X, count(9), more=TRIPS, traced=True),
    case("append_inside_if", append_some, X, count(4), more=TRIPS, traced=True),
    case("beam_search", beam_search, X, count(3), more=TRIPS, traced=True),
    case("swap", swap, X, X * 2, count(4), traced=True),
    case("write_in_place", fill_rows, X, count(4), more=TRIPS),
    case("array_overwrite", overwrite_item, X),
    case("array_pop_and_slice", pop_last, X, count(3), traced=True),
    case("copies", lambda x: (paddle.assign(x), x.clone() * 2), X),
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)
