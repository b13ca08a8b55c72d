"""Layers that several of the networks use."""

from __future__ import annotations

from collections.abc import Callable

import paddle
from paddle import Tensor, nn

Activation = Callable[[], nn.Layer]


class Apply(nn.Layer):
    """`function(x, *layers)` as a layer."""

    def __init__(self, function: Callable[..., Tensor], *layers: nn.Layer) -> None:
        super().__init__()
        self.function, self.parts = function, nn.LayerList(layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, *self.parts)


def _plus(x: Tensor, branch: nn.Layer) -> Tensor:
    return x + branch(x)


def _times(x: Tensor, gate: nn.Layer) -> Tensor:
    return x * gate(x)


def _beside(x: Tensor, branch: nn.Layer) -> Tensor:
    return paddle.concat([x, branch(x)], axis=1)


def _sum(x: Tensor, one: nn.Layer, other: nn.Layer) -> Tensor:
    return one(x) + other(x)


def residual(*layers: nn.Layer) -> nn.Layer:
    return Apply(_plus, nn.Sequential(*layers))


def gated(*layers: nn.Layer) -> nn.Layer:
    return Apply(_times, nn.Sequential(*layers))


def widened(*layers: nn.Layer) -> nn.Layer:
    """The input's channels, then the layers'."""
    return Apply(_beside, nn.Sequential(*layers))


def summed(one: nn.Layer, other: nn.Layer) -> nn.Layer:
    return Apply(_sum, one, other)


def conv(
    inputs: int, outputs: int, size: int = 1, stride: int = 1, groups: int = 1, act: Activation = nn.Identity
) -> nn.Layer:
    layer = nn.Conv2D(inputs, outputs, size, stride, size // 2, groups=groups, bias_attr=False)
    # Centred on its activations' bends, a deep untrained network magnifies rounding until no two engines agree.
    return nn.Sequential(layer, nn.BatchNorm2D(outputs, bias_attr=nn.initializer.Constant(1.0)), act())


def depthwise(width: int, size: int, stride: int = 1, act: Activation = nn.Identity) -> nn.Layer:
    return conv(width, width, size, stride, width, act)


def excite(width: int, narrow: int, act: Activation = nn.ReLU, gate: Activation = nn.Hardsigmoid) -> nn.Layer:
    return gated(nn.AdaptiveAvgPool2D(1), nn.Conv2D(width, narrow, 1), act(), nn.Conv2D(narrow, width, 1), gate())


def classify(width: int, hidden: int = 0, act: Activation = nn.ReLU) -> nn.Layer:
    neck = [nn.Conv2D(width, hidden, 1), act()] if hidden else []
    return nn.Sequential(nn.AdaptiveAvgPool2D(1), *neck, nn.Flatten(), nn.Linear(hidden or width, 1000))


def feed_forward(width: int, act: Activation = nn.GELU, ratio: int = 4) -> nn.Layer:
    hidden = ratio * width
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden), act(), nn.Linear(hidden, width))


def as_tokens(x: Tensor) -> Tensor:
    return x.flatten(2).transpose([0, 2, 1])
