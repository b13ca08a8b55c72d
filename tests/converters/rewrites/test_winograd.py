"""Wide 3x3 convolutions give Paddle's answer at every size, on both sides of the switch to Winograd's form."""

import numpy as np
import paddle.nn.functional as F
import pytest

from converters.files import find_model
from converters.isolation import isolated
from converters.options import ConversionOptions
from converters.pipeline import convert_source
from converters.rewrites.blocked import winograd
from tests.converters.rewrites.networks import blocked_kernels, conv, count, rewritten, stem
from tests.oracle import export, floats, session_for

pytestmark = blocked_kernels

# Every remainder of a tile on each axis, a batch, and maps too small or too thin for tiles.
SIZES = [(1, 28, 29), (2, 30, 27), (1, 29, 26), (1, 27, 32), (1, 8, 83), (3, 5, 6), (1, 2, 400)]
IMAGES = [floats(batch, 4, height, width) for batch, height, width in SIZES]


def residual(x, channels):
    y = stem(x, channels)
    return F.hardswish(conv(F.relu(conv(y, channels, 3)), channels, 3, seed=1) + y)


@pytest.mark.parametrize("channels", [70, 160], ids=["rows", "rows_and_columns"])
@pytest.mark.parametrize("is_static", [False, True])
def test_wide_layers(channels, is_static, tmp_path):
    inputs, dynamic = ([IMAGES[1], IMAGES[1][:1]], (0,)) if is_static else (IMAGES, (0, 2, 3))
    counts, graph = rewritten(tmp_path, lambda x: residual(x, channels), inputs, dynamic=dynamic)
    assert counts["winograd"] == 2
    assert count(graph, "If") == (0 if is_static else 2)


@pytest.mark.parametrize("dilation", [2, 3])
def test_dilated_layers(dilation, tmp_path):
    counts, _ = rewritten(tmp_path, lambda x: conv(stem(x, 70), 90, 3, dilation=dilation, padding=dilation), IMAGES)
    assert counts["winograd"] == 1


def test_an_empty_batch(tmp_path):
    _, graph = rewritten(tmp_path, lambda x: residual(x, 160), IMAGES[:1])
    assert session_for(graph).run(None, {"x0": IMAGES[0][:0]})[0].shape == (0, 160, 28, 29)


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: conv(stem(x, 32), 32, 3),
        lambda x: conv(stem(x, 96), 96, 3, stride=2),
        lambda x: conv(stem(x, 96), 96, 3, dilation=3, padding=3),
        lambda x: conv(stem(x, 96), 96, 3, padding=0),
        lambda x: conv(stem(x, 192), 192, 3, groups=2),
        lambda x: conv(F.max_pool2d(stem(x, 96), 4), 96, 3),
    ],
    ids=["narrow", "strided", "dilation_leaves_a_remainder", "unpadded", "grouped", "small"],
)
def test_other_layers_stay_direct(layer, tmp_path):
    assert "winograd" not in rewritten(tmp_path, layer, IMAGES[:1], dynamic=(0,))[0]


def test_verification_reaches_the_form_for_large_maps(tmp_path, monkeypatch):
    export(tmp_path, lambda x: conv(stem(F.max_pool2d(x, 8), 64), 64, 3), IMAGES[0], dynamic=(0, 2, 3))
    monkeypatch.setattr(winograd, "_G", winograd._G * 1.01)
    report = isolated(lambda: convert_source(find_model(tmp_path), ConversionOptions(target="cpu")).report)
    assert "without rewrites" in report.verification.detail


def test_the_larger_kernels_have_a_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(winograd, "_MAX_EXTRA_BYTES", 3 * np.zeros((64, 64, 3, 3), "f").nbytes)
    assert rewritten(tmp_path, lambda x: residual(x, 64), IMAGES[:1])[0]["winograd"] == 1
