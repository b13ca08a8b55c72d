import numpy as np
import pytest

from tests.oracle import case, check, export, floats, ints, legacy_op, plain_graph, weight


def scale(*values):
    return weight(np.float32(values))


def linear(kind, x, scales, axis=-1, **attrs):
    inputs = {"X": x, "Scale": scales, "ZeroPoint": scale(0)}
    return legacy_op(f"{kind}_linear", inputs, ["Y"], quant_axis=axis, **attrs)


def round_trips(x):
    results = []
    for axis, scales in ((-1, scale(1.27)), (0, scale(1, 0)), (1, scale(0.5, 1.27, 3))):
        for attrs in ({}, {"round_type": 1}, {"only_observer": True}, {"bit_length": 4, "qmin": -8, "qmax": 7}):
            levels = linear("quantize", x, scales, axis, **attrs)
            results += [levels, linear("dequantize", levels, scales, axis, **attrs)]
    return results


def fake(kind, inputs, **attrs):
    return legacy_op(f"fake_{kind}_abs_max", inputs, ("Out", "OutScale"), ["float32"] * 2, **attrs)


def own_scale(x):
    kinds = ("quantize", "quantize_dequantize")
    whole = [fake(kind, {"X": x}, round_type=rounding, bit_length=6) for kind in kinds for rounding in (0, 1)]
    return whole + [fake("channel_wise_quantize_dequantize", {"X": x}, quant_axis=axis) for axis in (0, 1)]


def unset_scales(x):
    return fake("channel_wise_quantize", {"X": x})  # Exporters set is_test.


def saved_scale(x):
    kinds = ("quantize_range", "quantize_moving_average", "quantize_dequantize_moving_average")
    inputs = {"X": x, "InScale": scale(127 / 64)}
    return [fake(kind, inputs, is_test=True, round_type=rounding)[0] for kind in kinds for rounding in (0, 1)]


def dequantize(x):
    by_channel = "fake_channel_wise_dequantize_max_abs"
    return [
        legacy_op("fake_dequantize_max_abs", {"X": x, "Scale": scale(3)}, max_range=127.0),
        legacy_op(by_channel, {"X": x, "Scales": [scale(1, 2)]}, quant_bits=[8], quant_axis=0),
        legacy_op(by_channel, {"X": x, "Scales": [scale(1, 2, 3), scale(4)]}, quant_bits=[8, 4]),
        legacy_op(by_channel, {"X": x, "Scales": [scale(*range(8)), scale(4)]}, quant_bits=[8, 8], x_num_col_dims=2),
    ]


def from_int8(x):
    whole = legacy_op("dequantize_abs_max", {"X": x, "Scale": scale(3)}, max_range=127.0)
    return whole, linear("dequantize", x, scale(1, 2, 3), 1)


def observe(x):
    return legacy_op("moving_average_abs_max_scale", {"X": x}, ("Out", "OutScale"), ["float32"] * 2, is_test=True)[0]


def quantised_weights(x):
    trained = fake("channel_wise_quantize_dequantize", {"X": weight(floats(40, 50))}, quant_axis=1)[0]
    frozen = linear("dequantize", linear("quantize", weight(floats(40, 50)), scale(2)), scale(2))
    return legacy_op("assign", {"X": x}), trained, frozen


X = floats(2, 3, 8)
TIES = [(np.round(X * 128) / 128,), (X * 0,)]

CASES = [
    case("linear", round_trips, X, more=TIES, dynamic=(2,), legacy=True),
    case("own_scale", own_scale, X, more=TIES, dynamic=(2,), legacy=True),
    case("saved_scale", saved_scale, X, more=TIES, legacy=True),
    case("unset_scales", unset_scales, X, legacy=True, declines="unset output"),
    case("dequantize", dequantize, np.round(X * 60), dynamic=(), legacy=True),
    case("from_int8", from_int8, ints(2, 3, low=-128, high=128, dtype="int8"), legacy=True),
    case("observer", observe, X, legacy=True),
    case("weights", quantised_weights, X, legacy=True),
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)


def test_quantised_weights_become_constants(tmp_path):
    graph = plain_graph(export(tmp_path, quantised_weights, X, legacy=True))
    assert {node.op_type for node in graph} == {"Identity"}
