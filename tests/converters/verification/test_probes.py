"""Generated inputs reach the sizes and values at which faults show."""

import numpy as np
import paddle
import paddle.nn.functional as F
import psutil
import pytest

from converters.graph.checks import failing_if
from converters.options import ConversionOptions
from converters.sources.finding import find_model
from converters.stages.converting import convert_source
from tests.oracle import export, floats, ints, weight


def verdict(folder, **lowerings):
    return convert_source(find_model(folder), ConversionOptions(lowerings=lowerings)).report.verification


def conv1d(x, size, stride):
    return F.conv1d(x, weight(floats(2, x.shape[1], size) / size), stride=stride)


WINDOWS = {
    "deep": (lambda x: F.conv3d(x, weight(floats(2, 1, 9, 3, 3))), floats(1, 1, 9, 4, 4)),
    "long": (lambda x: conv1d(x, 400, 160), floats(1, 1, 400)),
    "stacked": (lambda x: conv1d(conv1d(conv1d(x, 10, 5), 8, 4), 30, 2), floats(1, 1, 900)),
    "pooled": (lambda x: F.avg_pool1d(conv1d(x, 3, 3), 200), floats(1, 1, 900)),
    "wide": (lambda x: F.conv2d(x, weight(floats(2, 1, 1, 3)), dilation=(1, 2000)), floats(1, 1, 2, 4001)),
    "framed": (lambda x: paddle.signal.frame(x[:, 0], 512, 128), floats(1, 1, 512)),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_probes_cover_the_longest_window(name, tmp_path):
    network, x = WINDOWS[name]
    export(tmp_path, lambda x: paddle.sin(network(x)), x, dynamic=(0, 2, 3, 4))
    assert verdict(tmp_path).status == "verified"
    assert verdict(tmp_path, sin=lambda g, x: g.Sin(x) * 1.01).diverges_at.operator == "pd_op.sin"


def test_a_refusal_is_a_mismatch_unless_deliberate_or_where_paddle_has_no_real_answer(tmp_path):
    def fails(g, x):
        return g.Reshape(x, g.Shape(x) + 1).hint(x.shape)

    export(tmp_path / "full", paddle.sin, floats(2, 6))
    assert verdict(tmp_path / "full", sin=fails).status == "mismatch"
    assert verdict(tmp_path / "full", sin=lambda g, x: failing_if(g, x < 9, x, "it is small")).status == "unverified"
    export(tmp_path / "empty", lambda x: paddle.sin(x[:, 900:]), floats(2, 999), dynamic="all")
    assert verdict(tmp_path / "empty", sin=fails).status == "unverified"


def through(dtype):
    return lambda g, x: g.Abs(x.astype(dtype)).astype(x.dtype)


@pytest.mark.parametrize(
    ("dtype", "narrow", "after"),
    [
        ("int32", np.float32, lambda n: n),
        ("int64", np.float32, lambda n: n.max(axis=1)),
        ("int64", np.int32, lambda n: n),
        ("int64", np.float32, lambda n: F.embedding(n % 7, weight(floats(7, 3)))),
    ],
)
def test_integers_that_a_narrower_type_cannot_hold(dtype, narrow, after, tmp_path):
    export(tmp_path, lambda n: after(paddle.abs(n)), ints(2, 6, dtype=dtype))
    assert verdict(tmp_path).status == "verified"
    assert verdict(tmp_path, abs=through(narrow)).status == "mismatch"


@pytest.mark.parametrize("network", [lambda n: paddle.arange(n + 1), lambda n: paddle.ones([1]).tile([n * 2])])
def test_integers_that_are_sizes_stay_small(network, tmp_path, monkeypatch):
    monkeypatch.setattr("converters.samples.probes._large", None)
    assert verdict(export(tmp_path, network, np.array(3))).status == "verified"


def test_a_slice_from_the_end(tmp_path):
    export(tmp_path, lambda x, i: x[:, i], floats(2, 5), np.array(1))
    assert verdict(tmp_path).status == "verified"
    assert verdict(tmp_path, slice=None).status == "mismatch"


def decoder_step(ids, past, mask, offset=True):
    x = F.embedding(ids, weight(floats(9, 8))).reshape([0, 0, 2, 4]).transpose([0, 2, 1, 3])
    keys = paddle.concat([past, x], axis=2)
    new, every = paddle.shape(x)[2], paddle.shape(keys)[2]
    causal = (
        paddle.tril(paddle.ones([32, 32]))[every - new : every, :every] if offset else paddle.ones([new, new]).tril()
    )
    scores = paddle.matmul(x, keys, transpose_y=True) / 4 + (causal - 1) * 1e4
    return F.softmax(scores + (mask.astype("float32")[:, None, None] - 1) * 1e9) @ keys, keys


@pytest.mark.parametrize("mask_type", ["int64", "float32"])
@pytest.mark.parametrize("offset", [True, False], ids=["any_cache", "empty_cache_or_one_token"])
def test_a_decoder_step_gets_enough_tokens_for_its_causal_mask(mask_type, offset, tmp_path):
    inputs = ints(1, 2), floats(1, 2, 3, 4), ints(1, 5, dtype=mask_type)
    export(tmp_path, lambda *xs: decoder_step(*xs, offset), *inputs, dynamic=[(0, 1), (0, 2), (0, 1)])
    assert verdict(tmp_path).status == "verified"
    assert verdict(tmp_path, tril=lambda g, x: x).status == "mismatch"


def grouped_step(ids, positions, mask, past):
    """The cache's length comes before its heads, the mask has both lengths, and one token takes another branch."""
    x = F.embedding(ids, weight(floats(9, 8))) * paddle.gather_nd(weight(floats(4, 8)), positions[..., None])
    keys = paddle.concat([past, x.reshape([0, 0, 2, 4])], axis=1)
    new, every = paddle.shape(ids)[1], paddle.shape(keys)[1]
    causal = lambda: mask * (paddle.arange(every) <= paddle.arange(every - new, every)[:, None]).astype("float32")  # noqa: E731
    allowed = paddle.static.nn.cond(new > 1, causal, lambda: mask * 1.0)
    scores = paddle.sin(x) @ keys.flatten(2).transpose([0, 2, 1])
    return F.softmax(scores + (allowed[:, 0] - 1) * 9) @ keys.flatten(2), keys


def test_sizes_are_fitted_to_a_mask_with_two_free_lengths(tmp_path):
    inputs = ints(1, 2), ints(1, 2), floats(1, 1, 2, 5), floats(1, 3, 2, 4)
    export(tmp_path, grouped_step, *inputs, dynamic=[(0, 1), (0, 1), (0, 2, 3), (0, 1)])
    found = verdict(tmp_path)
    assert (found.status, len(found.compared)) == ("verified", 2)
    assert "x2 float32[2, 1, 5, 8]" in found.compared[1]
    assert verdict(tmp_path, sin=lambda g, x: g.Sin(x) * 1.01).status == "mismatch"


def test_fitted_sizes_hide_no_refusal_of_others(tmp_path):
    export(tmp_path, paddle.sin, floats(2, 6), dynamic="all")
    only_77 = lambda g, x: g.Reshape(g.Sin(g.Reshape(x, [0, 7, 11])), g.Shape(x)).hint(x.shape)  # noqa: E731
    assert verdict(tmp_path, sin=only_77).status == "mismatch"


def test_a_costly_model_that_refuses_odd_sizes_hides_no_failure_on_a_batch(tmp_path, monkeypatch):
    monkeypatch.setattr("converters.verification.verifier._COSTLY_BYTES", -1)
    pyramid = lambda x: paddle.sin(x + F.interpolate(F.avg_pool2d(x, 2), scale_factor=2))  # noqa: E731
    export(tmp_path, pyramid, floats(1, 1, 4, 4), dynamic=(0, 2, 3))
    assert verdict(tmp_path).status == "verified"
    one_image = lambda g, x: g.Sin(x).reshape(1, x.sizes(1)).hint(x.shape)  # noqa: E731
    assert "ONNX Runtime fails where Paddle does not" in verdict(tmp_path, sin=one_image).detail


def test_a_large_guess_that_the_graph_refuses_leaves_no_process(tmp_path):
    """Paddle starts on it at once, and would never finish."""

    def halving(x):
        return paddle.static.nn.while_loop(lambda y: y < 100, lambda y: [y / 2], [x.max()])[0]

    before = set(psutil.Process().children())
    assert verdict(export(tmp_path, halving, floats(1, 2**19) + 200)).status == "unverified"
    assert set(psutil.Process().children()) <= before


def test_a_probe_that_keeps_a_loop_going_verifies_nothing(tmp_path):
    def halving(x):
        return paddle.static.nn.while_loop(lambda y: y.max() < 100, lambda y: [y / 2], [x])[0]

    found = verdict(export(tmp_path, halving, floats(2, 3) + 200))
    assert (found.status, "in a loop, it does not end" in found.detail) == ("unverified", True)


def test_a_length_of_one_verifies_nothing(tmp_path):
    """The sizes must differ by more than probes are fitted to, or broadcast."""
    network = lambda x, y: F.pad(x, [0, 0, 0, 3000]) * y  # noqa: E731
    export(tmp_path, network, floats(1, 1), floats(1, 3001), dynamic="all")
    found = verdict(tmp_path)
    assert (found.status, len(found.compared)) == ("unverified", 2)
