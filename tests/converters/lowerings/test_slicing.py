import numpy as np
import paddle
import pytest

from tests.oracle import bools, case, check, floats, ints, legacy_op

X, SMALL = floats(3, 4, 5), floats(2, 4, 2)
S = np.s_


def at(*numbers):
    return tuple(np.array(number) for number in numbers)


def read(*indices):
    return lambda x: [x[index] for index in indices]


def written(x, index, value):
    return paddle.static.setitem(x.clone(), index, value)


def write(value, *indices):
    return lambda x: [written(x, index, value) for index in indices]


def read_at(x, i, j):
    return x[i], x[:, i:j], x[1, :, i], x[i, j], x[..., i:j:2], x[:, j:i:-1], x[i, ::2]


def write_at(x, i, j):
    return written(x, S[:, i], 7.0), written(x, S[:, i:j], x[:, :1]), written(x, S[i, ::2], x[0, 0])


def write_tensors(x):
    return (
        written(x, S[:, 1], x[:, 0] * 2),
        written(x, S[1:, :, -1], x[0, :, 0]),
        written(x, S[:, None, 1:3], x[:, None, :2]),
        written(x, S[0, ::-1], x[1:2]),
        written(x, S[...], x[0]),
        written(x, S[:, ::2, 1::3], x[0, :2, :1]),
    )


def crops(x, offsets):
    return paddle.crop(x, [2, 2, 3], [1, 0, 1]), paddle.crop(x, [1, -1, 2], offsets), paddle.crop(x, [1, 2, 2])


def old_slices(x):
    bounds = {"axes": [0, 2], "starts": [-1, 1], "ends": [2**31 - 1, 5], "infer_flags": [1, 1], "decrease_axis": [0]}
    return legacy_op("slice", {"Input": x}, **bounds), legacy_op(
        "strided_slice", {"Input": x}, strides=[1, 2], **bounds
    )


BASIC = read(S[1], S[-1, :, -2], S[:, 1:-1], S[..., 3:1], S[None, 0, None, :, 1:99], S[0, 1, 1], S[-9:2])
STEPS = read(S[::2], S[::-1], S[1, ::-2], S[..., 3:0:-1], S[..., -4::-1], S[..., -9::-1], S[:, 1:3:-1], S[:, 9:-9:-3])
FANCY = read(S[[1, 0]], S[:, [0, -1], [1, 0]], S[[0, 1], :, [1, 0]], S[..., [[0], [1]]], S[1, :, [0, 1]], S[True])
CASES = [
    case("basic", BASIC, X, more=[(SMALL,)], dynamic="all"),
    case("basic_static", BASIC, bools(3, 4, 5), dynamic=()),
    case("steps", STEPS, X, more=[(SMALL,)], dynamic="all"),
    case("fancy", FANCY, X, more=[(SMALL,)], dynamic="all"),
    case("masks", lambda x: (x[x > 0], x[x[:, 0, 0] > 0], x[:, x[0, :, 0] > 0], x[x[..., 0] > 0]), X,
         more=[(-abs(X),)]),
    case("runtime_bounds", read_at, X, *at(1, 3), more=[(X, *at(-2, -1)), (X, *at(2, 0))]),
    case("last_at_runtime", lambda x, i: x[:, i], X, *at(-1)),
    case("bounds_in_a_vector", lambda x, a: paddle.slice(x, [0, -1], a, a + 2), X,
         np.array([1, 2], "int32"), dynamic=()),
    case("old_slices", old_slices, X, legacy=True),
    case("crop", crops, X, np.array([1, 1, 2], "int32"), dynamic=()),
    case("write_numbers", write(0.5, S[1], S[:, -1], S[:, 1:-1, 1], S[..., 3:1], S[-9:1], S[0, 1, 1], S[:, -2:]), X,
         more=[(SMALL,)], dynamic="all"),
    case("write_steps", write(7, S[::2], S[:, ::-2, 1:], S[1, 3:0:-1, ::3]), ints(3, 4, 5), dynamic="all"),
    case("write_bools", write(True, S[:, 1], S[::2]), bools(3, 4)),
    case("write_infinity", write(float("-inf"), S[:, 1]), X),
    case("write_fancy", write(2.0, S[[1, 0]], S[:, [0, -1], [1, 0]], S[[0, 1], :, [1, 0]], S[1:, [0, 2]]), X),
    case("write_masks", lambda x: (written(x, x > 0, 0.0), written(x, x[:, 0, 0] > 0, x[0]),
                                   written(x, S[:, x[0, :, 0] > 0], 1.0)), X, more=[(-abs(X),)]),
    case("write_tensors", write_tensors, X, more=[(floats(2, 4, 5),)]),
    case("write_at_runtime", write_at, X, *at(1, 3), more=[(X, *at(-2, -1)), (X, *at(-1, 4))]),
    case("slice_scatter", lambda x: (paddle.slice_scatter(x, x[:, :2], [1], [0], [4], [2]),
                                     paddle.select_scatter(x, x[:, 0], 1, 2)), X, dynamic=()),
]  # fmt: skip


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)
