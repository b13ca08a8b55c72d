"""What makes int8 more accurate does so, and what should not change the answer does not."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import paddle
import paddle.nn.functional as F
import pytest

from converters.graph import graphs, nodes
from converters.graph.builder import Builder, Var
from converters.precision import balance, quantization, recheck
from converters.precision.rounding import Moments, round_weights
from converters.rewrites import rewrite
from tests.converters.rewrites.networks import IMAGES, conv, count, linear, stem
from tests.oracle import assert_same, export, floats, paddle_outputs, plain_graph, session_for


def error_of(rounded, weight, rows):
    return np.linalg.norm(rows @ (rounded.integers * rounded.steps) + rounded.shift - rows @ weight)


@pytest.mark.parametrize("width", [100, 1300])
def test_rounding_errors_cancel_on_correlated_inputs(width):
    weight, mixing = floats(width, 8), floats(6, width)
    seen, fresh = (floats(4000, 6, seed=seed) @ mixing + floats(4000, width, seed=seed) / 20 + 50 for seed in (1, 2))
    moments = Moments(width)
    for rows in np.split(seen, 4):
        moments.add(rows)
    nearest = round_weights(weight, None)
    unbiased = replace(nearest, shift=seen.mean(0) @ (weight - nearest.integers * nearest.steps))
    assert error_of(round_weights(weight, moments), weight, fresh) < error_of(unbiased, weight, fresh) / 2


@pytest.mark.parametrize("rows", [np.zeros((5, 30), "f"), floats(1, 30), np.full((3, 30), np.nan, "f")])
def test_rows_that_show_nothing_leave_each_weight_at_its_nearest_step(rows):
    (moments := Moments(30)).add(rows)
    np.testing.assert_array_equal(*(round_weights(floats(30, 4), given).integers for given in (moments, None)))


@pytest.mark.parametrize(("shape", "window", "dilation"), [((2, 3, 5, 6), (3, 2), 1), ((1, 2, 9), (3,), 2)])
def test_sampled_rows_are_the_convolutions_windows(shape, window, dilation):
    g, x, kernel = Builder(), nodes.placeholder("float32", shape, "x"), floats(4, shape[1], *window)
    spans = [(size - 1) * dilation + 1 for size in window]
    pads = [span // 2 for span in spans] + [(span - 1) // 2 for span in spans]
    (y := g.Conv(Var(g, x), kernel, dilations=[dilation] * len(window), pads=pads)).value.name = "y"
    graph = ir.Graph([x], [y.value], nodes=g.nodes, name="conv")
    rows = quantization.sample_rows(quantization.layers(graph)[0], floats(*shape), 1000, np.random.default_rng(0))
    want = np.moveaxis(session_for(graph).run(None, {"x": floats(*shape)})[0], 1, -1).reshape(-1, 4)
    np.testing.assert_allclose(np.sort(rows @ kernel.reshape(4, -1).T, axis=0), np.sort(want, axis=0), atol=1e-5)


def residual_path(x):
    y = F.max_pool2d(stem(x, 8), 2)
    y = F.relu(y + conv(F.relu(conv(y, 6, 3)), 8))
    return conv(y, 8, 3, groups=8), y.mean([2, 3])


@pytest.mark.parametrize(
    ("network", "passes"),
    [
        (residual_path, 1),
        (lambda x: conv(y := F.hardswish(conv(x, 8)), 5, 3) + conv(y, 5), 1),
        (lambda x: (y := paddle.tanh(x.transpose([0, 2, 3, 1]))) + linear(y, 4) * linear(y, 4, seed=1), 2),
    ],
    ids=["residual_path", "after_hard_swish", "linear"],
)
def test_balancing_keeps_the_answer(network, passes, tmp_path):
    graph = plain_graph(export(tmp_path, network, IMAGES[0], dynamic=(0, 2, 3)))
    rewrite(graph)
    image = next((node.inputs[0] for node in graph if node.op_type == "Conv"), None)
    peaks = {
        value: np.geomspace(1, 1 if value is image else 100, value.shape[stream.axis], dtype="f")
        for stream in balance.streams(graph)
        for value in stream.values
    }
    before = [layer[1].known("") for layer in quantization.layers(graph)]
    balance.balance(graph, peaks)
    graphs.prune(graph)
    assert not any(
        np.array_equal(layer[1].const, old) for layer, old in zip(quantization.layers(graph)[1:], before[1:])
    )
    assert count(graph, "Mul") == passes
    assert_same(session_for(graph).run(None, {"x0": IMAGES[0]}), paddle_outputs(tmp_path, {"x0": IMAGES[0]}))


@pytest.mark.parametrize("allowed", [0.002, 0.02])
def test_a_safe_lead_keeps_the_share_of_wrong_results(allowed):
    rng = np.random.default_rng(0)
    exact = rng.normal(0, 1, (2, 20000, 10)).astype("f")
    rough = exact + rng.normal(0, 0.1, exact.shape).astype("f")
    lead, share = recheck.safe_lead(exact[:1], rough[:1], allowed)
    is_sure = np.diff(np.sort(rough[1])[:, -2:]).ravel() >= lead
    assert 1 - is_sure.mean() == pytest.approx(share, abs=0.01)
    assert allowed / 3 < np.mean(is_sure & (exact[1].argmax(1) != rough[1].argmax(1))) < 1.3 * allowed
