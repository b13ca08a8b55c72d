"""Convolutional networks."""

from __future__ import annotations

import itertools

import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn

from benchmarks.networks.parts import (
    Apply,
    classify,
    conv,
    depthwise,
    excite,
    feed_forward,
    gated,
    residual,
    summed,
    widened,
)


def pplcnet() -> nn.Layer:
    act = nn.Hardswish
    layers, width = [conv(3, 16, 3, 2, act=act)], 16
    plan = [(3, 32, 1), (3, 64, 2), (3, 64, 1), (3, 128, 2), (3, 128, 1), (3, 256, 2), *[(5, 256, 1)] * 5]
    for size, outputs, stride in [*plan, (5, 512, 2), (5, 512, 1)]:
        gate = [excite(width, width // 4)] if outputs == 512 else []
        layers += [depthwise(width, size, stride, act), *gate, conv(width, outputs, act=act)]
        width = outputs
    return nn.Sequential(*layers, classify(width, 1280, act))


def efficientnet_b0() -> nn.Layer:
    act = nn.Swish
    layers, width = [conv(3, 32, 3, 2, act=act)], 32
    plan = [(3, 16, 1, 1), (3, 24, 2, 2), (5, 40, 2, 2), (3, 80, 2, 3), (5, 112, 1, 3), (5, 192, 2, 4), (3, 320, 1, 1)]
    for size, outputs, first_stride, count in plan:
        for stride in [first_stride] + [1] * (count - 1):
            wide = width if outputs == 16 else 6 * width
            block = [conv(width, wide, act=act)] if wide != width else []
            block += [depthwise(wide, size, stride, act), excite(wide, width // 4, act, nn.Sigmoid)]
            block.append(conv(wide, outputs))
            layers += [residual(*block)] if width == outputs else block
            width = outputs
    return nn.Sequential(*layers, conv(width, 1280, act=act), classify(1280))


def ghostnet() -> nn.Layer:
    def ghost(inputs: int, outputs: int, act: type[nn.Layer]) -> list[nn.Layer]:
        return [conv(inputs, outputs // 2, act=act), widened(depthwise(outputs // 2, 3, act=act))]

    layers, width = [conv(3, 16, 3, 2, act=nn.ReLU)], 16
    plan = [(3, 16, 16, 1), (3, 48, 24, 2), (3, 72, 24, 1), (5, 72, 40, 2), (5, 120, 40, 1), (3, 240, 80, 2)]
    plan += [(3, 200, 80, 1), (3, 184, 80, 1), (3, 184, 80, 1), (3, 480, 112, 1), (3, 672, 112, 1), (5, 672, 160, 2)]
    for size, wide, outputs, stride in [*plan, *[(5, 960, 160, 1)] * 4]:
        block = [*ghost(width, wide, nn.ReLU), *([depthwise(wide, size, 2)] if stride > 1 else [])]
        block += [*([excite(wide, wide // 4)] if outputs in (40, 112, 160) else []), *ghost(wide, outputs, nn.Identity)]
        skip = nn.Sequential(depthwise(width, size, stride), conv(width, outputs))
        layers.append(residual(*block) if width == outputs else summed(nn.Sequential(*block), skip))
        width = outputs
    return nn.Sequential(*layers, conv(width, 960, act=nn.ReLU), classify(960, 1280))


def resnet34_vd() -> nn.Layer:
    layers = [conv(3, 32, 3, 2, act=nn.ReLU), conv(32, 32, 3, act=nn.ReLU), conv(32, 64, 3, act=nn.ReLU)]
    layers.append(nn.MaxPool2D(3, 2, 1))
    for width, outputs in itertools.pairwise([64] * 4 + [128] * 4 + [256] * 6 + [512] * 3):
        block = nn.Sequential(conv(width, outputs, 3, outputs // width, act=nn.ReLU), conv(outputs, outputs, 3))
        skip = nn.Sequential(nn.AvgPool2D(2, 2, ceil_mode=True), conv(width, outputs))
        layers += [residual(block) if width == outputs else summed(block, skip), nn.ReLU()]
    return nn.Sequential(*layers, classify(512))


class _ChannelNorm(nn.Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = self.create_parameter([width]), self.create_parameter([width])

    def forward(self, x: Tensor) -> Tensor:
        mean = x.mean(1, keepdim=True)
        x = (x - mean) / paddle.sqrt((x - mean).pow(2).mean(1, keepdim=True) + 1e-6)
        return self.weight[:, None, None] * x + self.bias[:, None, None]


class _ConvNextBlock(nn.Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix, self.rest = nn.Conv2D(width, width, 7, padding=3, groups=width), feed_forward(width)
        self.gamma = self.create_parameter([width])

    def forward(self, x: Tensor) -> Tensor:
        return x + (self.gamma * self.rest(self.mix(x).transpose([0, 2, 3, 1]))).transpose([0, 3, 1, 2])


def convnext_tiny() -> nn.Layer:
    layers = [nn.Conv2D(3, 96, 4, 4), _ChannelNorm(96)]
    for width, count in ((96, 3), (192, 3), (384, 9), (768, 3)):
        layers += [_ChannelNorm(width // 2), nn.Conv2D(width // 2, width, 2, 2)] if width > 96 else []
        layers += [_ConvNextBlock(width) for _ in range(count)]
    return nn.Sequential(*layers, classify(768))


def _cross_stage(inputs: int, outputs: int, count: int) -> nn.Layer:
    def forward(x: Tensor, left: nn.Layer, right: nn.Layer, join: nn.Layer) -> Tensor:
        return join(paddle.concat([left(x), right(x)], axis=1))

    half, act = outputs // 2, nn.Silu
    units = [residual(conv(half, half, act=act), conv(half, half, 3, act=act)) for _ in range(count)]
    left = nn.Sequential(conv(inputs, half, act=act), *units)
    return Apply(forward, left, conv(inputs, half, act=act), conv(outputs, outputs, act=act))


class YoloV5Small(nn.Layer):
    """Up to the decoded scores of each anchor."""

    def __init__(self) -> None:
        super().__init__()
        act = nn.Silu

        def stage(width: int, count: int) -> nn.Layer:
            return nn.Sequential(conv(width // 2, width, 3, 2, act=act), _cross_stage(width, width, count))

        stem = nn.Sequential(nn.Conv2D(3, 32, 6, 2, 2), nn.BatchNorm2D(32), act())
        self.stages = nn.LayerList([nn.Sequential(stem, stage(64, 1), stage(128, 2)), stage(256, 3), stage(512, 1)])
        self.before_pools, self.after_pools = conv(512, 256, act=act), conv(1024, 512, act=act)
        self.narrow = nn.LayerList([conv(2 * width, width, act=act) for width in (256, 128)])
        self.up = nn.LayerList([_cross_stage(2 * width, width, 1) for width in (256, 128)])
        self.halve = nn.LayerList([conv(width, width, 3, 2, act=act) for width in (128, 256)])
        self.down = nn.LayerList([_cross_stage(width, width, 1) for width in (256, 512)])
        self.heads = nn.LayerList([nn.Conv2D(width, 255, 1) for width in (128, 256, 512)])

    def forward(self, x: Tensor) -> Tensor:
        levels, laterals = [], []
        for stage in self.stages:
            x = stage(x)
            levels.append(x)
        pools = [self.before_pools(x)]
        for index in range(3):
            pools.append(F.max_pool2d(pools[index], 5, 1, 2))
        x = self.after_pools(paddle.concat(pools, axis=1))
        for index in range(2):
            laterals.append(self.narrow[index](x))
            x = self.up[index](paddle.concat([F.interpolate(laterals[index], scale_factor=2), levels[1 - index]], 1))
        results = [self.heads[0](x)]
        for index in range(2):
            x = self.down[index](paddle.concat([self.halve[index](x), laterals[1 - index]], axis=1))
            results.append(self.heads[index + 1](x))
        rows = [F.sigmoid(y).reshape([0, 3, 85, -1]).transpose([0, 1, 3, 2]).reshape([0, -1, 85]) for y in results]
        return paddle.concat(rows, axis=1)


def speaker_tdnn() -> nn.Layer:
    """One-dimensional convolutions over a spectrogram, as in ECAPA-TDNN."""

    def unit(inputs: int, size: int = 1, dilation: int = 1) -> nn.Layer:
        layer = nn.Conv1D(inputs, 512, size, padding=size // 2 * dilation, dilation=dilation)
        return nn.Sequential(layer, nn.ReLU(), nn.BatchNorm1D(512))

    def average(x: Tensor) -> Tensor:
        return x.mean(2, keepdim=True)

    def block(dilation: int) -> nn.Layer:
        gate = gated(Apply(average), nn.Conv1D(512, 128, 1), nn.ReLU(), nn.Conv1D(128, 512, 1), nn.Sigmoid())
        return residual(unit(512), unit(512, 3, dilation), unit(512), gate)

    return nn.Sequential(unit(80, 5), block(2), block(3), block(4), Apply(average), nn.Conv1D(512, 192, 1))
