import pytest

from tests.oracle import case, check, floats, legacy_op

X = floats(2, 3, 4)


def reduce_everything(x):
    names = ("sum", "mean", "max", "min", "prod")
    return [
        legacy_op(f"reduce_{name}", {"X": x}, dim=[0], keep_dim=keep, reduce_all=True)
        for name in names
        for keep in (False, True)
    ]


def truth(x):
    return [legacy_op(f"reduce_{name}", {"X": x}, dtypes=["bool"], dim=[0], reduce_all=True) for name in ("all", "any")]


def mul(kept):
    return lambda x, y: legacy_op("mul", {"X": x, "Y": y}, x_num_col_dims=kept, y_num_col_dims=1)


def first_interpolations(x):
    targets = [{"out_h": 9, "out_w": 4}, {"scale": 2.0}, {"scale": 0.7}]
    return [
        legacy_op(f"{mode}_interp", {"X": x}, interp_method=mode, align_corners=corners, align_mode=align, **target)
        for mode in ("nearest", "bilinear")
        for corners, align in ((True, 1), (False, 0), (False, 1))
        for target in targets
    ]


def normalized(x):
    return legacy_op("norm", {"X": x}, ["Out", "Norm"], ["float32"] * 2, axis=1, epsilon=0.1)[0]


CASES = [
    case("interp_v1", first_interpolations, floats(2, 2, 5, 7), dynamic=(0, 2, 3), legacy=True),
    case("norm", normalized, floats(2, 3, 4), legacy=True),
    case("reduce_all", reduce_everything, X, legacy=True),
    case("reduce_all_of_bools", truth, X > 0, legacy=True),
    case("mul_over_a_sequence", mul(2), X, floats(4, 5), legacy=True, dynamic=[(0, 1), ()]),
    case("mul_flattens", mul(1), X, floats(12, 5), legacy=True, dynamic=[(0,), ()]),
    case("mul_static", mul(2), floats(2, 3, 2, 2), floats(4, 5), legacy=True, dynamic=()),
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)
