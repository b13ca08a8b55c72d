import numpy as np
import pytest

from converters.runtime.tolerance import HALF_PRECISION, compare, compare_for_timing, sensitivity_of


def test_what_counts_as_the_same():
    table = np.float32([[1, 0.9, 100, 200, 600, 500]] * 2)
    assert not compare(table * (1 + 1e-5), table).problem
    assert compare(table + np.float32([0, 0.01, 0, 0, 0, 0]), table).problem
    special = np.float32([np.nan, np.inf, 1])
    assert compare(special, special).error == 0
    for other in (np.float32([0, np.inf, 1]), special.astype("float64"), special[None]):
        assert compare(other, special).problem


@pytest.mark.parametrize(
    ("dtype", "rounded_by", "share"),
    [
        ("float64", [], 1e-6),
        ("float32", [], 1e-3),
        ("float32", ["float16"], 1e-2),
        ("float32", ["float16", "bfloat16"], 5e-2),
        ("float32", [HALF_PRECISION], 0.1),
    ],
)
def test_the_documented_bounds(dtype, rounded_by, share):
    want = np.array([1, 0], dtype) * 1e-9
    for error, agrees in ([1.05, 0], True), ([1.15, 0], False), ([0, 0.09], True), ([0, 0.11], False):
        got = (want + np.array(error) * share * 1e-9).astype(dtype)
        assert (not compare(got, want, rounded_by).problem) == agrees


def test_sensitivity_is_bounded_and_never_comes_from_chance():
    want = np.float32([100, 0])
    assert sensitivity_of(want, want, want + 0.125) == 0.5
    assert sensitivity_of(want, want, want + 50) == 1
    assert sensitivity_of(want, want + 0.125, want + 0.125) == 0
    assert [bool(compare(want + gap, want, sensitivity=0.5).problem) for gap in (0.5, 0.6)] == [False, True]


def test_only_a_benchmark_lets_a_label_differ():
    labels = np.zeros(2000, int)
    one, three = (np.arange(2000) < 1).astype(int), (np.arange(2000) < 3).astype(int)
    assert compare(one, labels, [HALF_PRECISION], 5).problem
    assert not compare_for_timing(one, labels).problem
    assert compare_for_timing(three, labels).problem
