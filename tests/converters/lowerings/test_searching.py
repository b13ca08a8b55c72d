import numpy as np
import paddle
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
from paddle import _C_ops as ops

from tests.oracle import case, check, export, floats, ints, plain_graph, session_for, since

X = floats(2, 4, 5)
SIZES = [(floats(3, 7, 40),)]
GAPS = np.array([[1, np.nan, 2, 0], [np.nan, 1, 3, 2], [1, 2, 5, np.nan], [4, 3, 2, 1]], "float32")
BLANK_ROW = [(GAPS * np.array([[1], [np.nan], [1], [1]], "float32"),)]
LARGE = np.array([[2**31 + 5, 7, 2**32 - 1, 3, 2**53 + 1, 2**53, 9, 2**31, *range(10, 34)]])


def best(x):
    options = [{}, {"keepdim": True}, {"axis": 0, "dtype": "int32"}, {"axis": -1, "keepdim": True}]
    return [function(x, **option) for function in (paddle.argmax, paddle.argmin) for option in options]


def sorts(x):
    return paddle.argsort(x, 0), paddle.argsort(x, descending=True, stable=True), paddle.sort(x, descending=True)


def ranks(x):
    tops = paddle.topk(x, 3), paddle.topk(x, 2, axis=1, largest=False)
    return *tops, paddle.kthvalue(x, 2), paddle.kthvalue(x, 3, axis=1, keepdim=True)


def medians(name):
    options = [(axis, keep, mode) for axis in ([1], [-1], []) for keep in (False, True) for mode in ("avg", "min")]
    return lambda x: [getattr(ops, name)(x, *option) for option in options]


def medians_with_nan(x):
    """Beside a NaN, Paddle leaves the indices of an averaged median unset."""
    return ops.median(x, [1], False, "avg")[0], ops.median(x, [1], False, "min")


def medians_skipping_nan(x):
    return [ops.nanmedian(x, [1], False, mode) for mode in ("avg", "min")]


def placed(sequence, values):
    return paddle.searchsorted(sequence, values), paddle.searchsorted(sequence, values, out_int32=True, right=True)


def histograms(x):
    return paddle.histogram(x, 7), paddle.histogram(x, 10, -1, 1), paddle.histogram(x, 3, 0, 4)


SEQUENCE = np.sort(floats(2, 9).round())
CASES = [
    case("argmax_ties", best, X.round(), dynamic="all", more=SIZES),
    case("argmax_skips_nan", best, GAPS, more=[*BLANK_ROW, (GAPS + np.inf,), (GAPS - np.inf,)]),
    case("large_int64", lambda x: (best(x), sorts(x), ranks(x)), LARGE),
    case("zero_d", lambda x: (best(x), sorts(x), paddle.topk(x, 1), paddle.kthvalue(x, 1)), np.array(2, "float32")),
    case("sort_ties", sorts, X.round(), dynamic="all", more=[*SIZES, (X[:0],)]),
    case("stable_sort", lambda x: paddle.argsort(x, stable=True, descending=True), ints(2, 300, dtype="int32")),
    case("ranks", ranks, X, dynamic="all", more=SIZES),
    case("ranks_float64", ranks, X.astype("float64")),
    case("nan_sorts_last", lambda x: (sorts(x), ranks(x)), GAPS),
    case("k_at_run_time", paddle.topk, X, np.array([2]), dynamic=[(0,), ()], more=[(X, np.array([5]))]),
    case("mode", lambda x: (paddle.mode(x), paddle.mode(x, 1, keepdim=True)), X.round(), dynamic="all"),
    case("median", medians("median"), X, dynamic="all", more=SIZES, marks=since(3, 2)),
    case("nanmedian", medians("nanmedian"), X, dynamic="all", more=SIZES),
    case("median_with_nan", medians_with_nan, GAPS, more=BLANK_ROW, marks=since(3, 2)),
    case("nanmedian_with_nan", medians_skipping_nan, GAPS, more=BLANK_ROW),
    case("median_public", lambda x: (paddle.median(x, 1), paddle.nanmedian(x, [0, 2])), ints(2, 4, 5, high=99)),
    case("nonzero", lambda x: (paddle.nonzero(x), paddle.nonzero(x[0, 0] > 9)), X.round().astype("float64")),
    case("searchsorted", placed, SEQUENCE, floats(2, 6).round(), dynamic="all", more=[(SEQUENCE[:, :1], GAPS[:2])]),
    case("bucketize", placed, SEQUENCE[0], np.array([[np.inf, -np.inf, np.nan, 0, -9, 9]], "float32")),
    case("searchsorted_mixed", placed, np.arange(-2, 3), X, dynamic=()),
    case("unique", lambda x: paddle.unique(x, True, False, True), X.round(), more=[(X[:1] * 0,)]),
    case("unique_axis", lambda x: paddle.unique(x, True, False, True, axis=0), floats(9, 2, low=0, high=1).round()),
    case("unique_consecutive", lambda x: paddle.unique_consecutive(x), ints(3, 9, high=2)),
    case("bincount", lambda x: (paddle.bincount(x), paddle.bincount(x, minlength=9)), ints(9), more=[(ints(0),)]),
    case("bincount_weighted", paddle.bincount, ints(9, dtype="int32"), floats(9)),
    case("histogram", histograms, X.round(1), more=[(X * 0,)]),
    case("histogram_integers", histograms, ints(3, 9, low=-4, high=9)),
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)


def test_ties_that_paddle_leaves_open_go_to_the_lowest_index(tmp_path):
    x = ints(2, 300, high=3).astype("float32")
    export(tmp_path, lambda x: (paddle.topk(x, 3)[1], paddle.topk(x, 200)[1], paddle.argsort(x, descending=True)), x)
    for got in session_for(plain_graph(tmp_path)).run(None, {"x0": x}):
        np.testing.assert_array_equal(got, np.argsort(-x, kind="stable")[:, : got.shape[1]])


def test_negative_bins_fail_as_in_paddle(tmp_path):
    session = session_for(plain_graph(export(tmp_path, paddle.bincount, ints(3))))
    with pytest.raises(Fail, match="is negative"):
        session.run(None, {"x0": np.array([2, -1])})
