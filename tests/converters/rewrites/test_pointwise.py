"""1x1 convolutions move before resizing and merge; the answer is Paddle's."""

import paddle
import paddle.nn.functional as F
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from tests.converters.rewrites.networks import IMAGES, blocked_kernels, conv, rewritten, stem, up
from tests.oracle import floats, session_for

pytestmark = blocked_kernels


def like(x, other, **options):
    return F.interpolate(x, size=paddle.shape(other)[2:], mode="bilinear", **options)


def level(x, channels, stride):
    return F.relu(conv(x, channels, 3, stride=stride))


def head(x):
    fine = stem(x, 16)
    coarse = [
        like(conv(level(x, 32, 2), 96), fine),
        like(F.adaptive_avg_pool2d(stem(x, 80), 1), fine, align_corners=True),
    ]
    return F.relu(conv(paddle.concat([fine, *coarse], axis=1), 48))


# Name: (function, the (outputs, inputs) of the 1x1 kernels that read a blocked map).
CASES = {
    "before_nearest": (lambda x: conv(up(level(x, 64, 2)), 32), [(32, 64)]),
    "head": (head, [(48, 16), (48, 32), (48, 80)]),
    "only_resized_parts": (
        lambda x: conv(paddle.concat([up(level(x, 64, 2)), up(level(x, 80, 2), mode="bilinear")], axis=1), 16),
        [(16, 64), (16, 80)],
    ),
    "parts": (lambda x: conv(paddle.concat([stem(x, 64), stem(x, 80)], axis=1), 16), [(16, 64), (16, 80)]),
    "narrow_parts": (lambda x: conv(paddle.concat([stem(x, 16), stem(x, 15)], axis=1), 96), [(96, 32)]),
    "joined_anyway": (lambda x: (conv(y := paddle.concat([stem(x, 64), stem(x, 80)], axis=1), 16), y), [(16, 144)]),
    "two_in_a_row": (lambda x: conv(conv(stem(x, 32), 64), 48), [(48, 32)]),
    "bottleneck": (lambda x: conv(conv(stem(x, 64), 16), 80), [(16, 64), (80, 16)]),
    "first_has_another_reader": (lambda x: (conv(y := conv(stem(x, 64), 48), 16), y), [(16, 48), (48, 64)]),
    "activation_between": (lambda x: conv(F.relu(conv(stem(x, 32), 64)), 48), [(48, 64), (64, 32)]),
}


@pytest.mark.parametrize("name", CASES)
def test_kernels(name, tmp_path):
    function, expected = CASES[name]
    _, graph = rewritten(tmp_path, function, IMAGES)
    kernels = [node.inputs[1].shape for node in graph.all_nodes() if node.op_type == "Conv"]
    assert sorted(tuple(shape[:2]) for shape in kernels if shape[3] == 1 and shape[1] > 4) == expected


@pytest.mark.parametrize(("channels", "outputs", "resized"), [(64, 32, 32), (16, 96, 16)])
def test_the_narrower_map_is_resized(channels, outputs, resized, tmp_path):
    _, graph = rewritten(tmp_path, lambda x: conv(up(level(x, channels, 2)), outputs), IMAGES)
    assert [node.outputs[0].shape[1] for node in graph if node.op_type == "Upsample"] == [resized]


@pytest.mark.parametrize("other", [(1, 4, 8, 4), (1, 4, 2, 2), (2, 4, 4, 8)])
def test_parts_that_could_not_be_joined_still_fail(other, tmp_path):
    def joined(x, y):
        return conv(paddle.concat([up(level(x, 64, 2)), up(level(y, 64, 2))], axis=1), 16)

    _, graph = rewritten(tmp_path, joined, [(floats(1, 4, 4, 8), floats(1, 4, 4, 8, seed=1))])
    assert all(node.op_type != "Concat" for node in graph)
    with pytest.raises((Fail, InvalidArgument, RuntimeException)):
        session_for(graph).run(None, {"x0": floats(1, 4, 4, 8), "x1": floats(*other)})


@pytest.mark.parametrize("is_read_again", [False, True])
def test_an_addend_is_overwritten_only_after_its_last_use(is_read_again, tmp_path):
    def network(x):
        second = F.relu(conv(F.relu(conv(first := stem(x), 16)), 40) + first)
        third = conv(F.relu(conv(second, 16)), 40) + second
        return (third, first, second * third) if is_read_again else third

    counts, graph = rewritten(tmp_path, network, IMAGES)
    sums = [node for node in graph if node.op_type == "Conv" and len(node.inputs) == 4]
    assert counts["add_in_place"] == len(sums) == 2
    assert all(not node.outputs[0].shape.has_unknown_dim() for node in sums)
    assert all(node.outputs[0].shape == node.inputs[3].shape for node in sums)
