"""Networks with attention."""

from __future__ import annotations

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor, nn

from benchmarks.networks.parts import Apply, as_tokens, conv, feed_forward, residual


class Encoder(nn.Layer):
    """The shape of BERT and MiniLM."""

    def __init__(self, layers: int = 6, width: int = 384, heads: int = 12) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(30522, width), nn.Embedding(512, width)
        self.norm = nn.LayerNorm(width, epsilon=1e-12)
        layer = nn.TransformerEncoderLayer(width, heads, 4 * width, activation="gelu", layer_norm_eps=1e-12)
        self.encoder = nn.TransformerEncoder(layer, layers)

    def forward(self, input_ids: Tensor) -> Tensor:
        mask = (input_ids == 0).astype("float32").unsqueeze([1, 2]) * -1e4
        x = self.words(input_ids) + self.positions(paddle.arange(paddle.shape(input_ids)[1]))
        return self.encoder(self.norm(x), mask)


def _first_token(x: Tensor) -> Tensor:
    return x[:, 0]


def ernie_medium() -> nn.Layer:
    return nn.Sequential(Encoder(6, 768), Apply(_first_token), nn.Linear(768, 768), nn.Tanh(), nn.Linear(768, 2))


class _Attention(nn.Layer):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)

    def adjusted(self, scores: Tensor) -> Tensor:
        return scores

    def forward(self, x: Tensor) -> Tensor:
        length, width = x.shape[1:]
        qkv = self.qkv(x).reshape([-1, length, 3, self.heads, width // self.heads]).transpose([2, 0, 3, 1, 4])
        scores = self.adjusted(qkv[0].matmul(qkv[1].transpose([0, 1, 3, 2])) * (width // self.heads) ** -0.5)
        return self.out(F.softmax(scores).matmul(qkv[2]).transpose([0, 2, 1, 3]).reshape([-1, length, width]))


class DeitSmall(nn.Layer):
    def __init__(self, width: int = 384) -> None:
        super().__init__()
        self.patches = nn.Conv2D(3, width, 16, 16)
        self.first, self.positions = self.create_parameter([1, 1, width]), self.create_parameter([1, 197, width])
        blocks = [
            (residual(nn.LayerNorm(width), _Attention(width, 6)), residual(feed_forward(width))) for _ in range(12)
        ]
        self.blocks = nn.Sequential(*(layer for block in blocks for layer in block), nn.LayerNorm(width))
        self.head = nn.Linear(width, 1000)

    def forward(self, x: Tensor) -> Tensor:
        tokens = paddle.concat([self.first.expand([paddle.shape(x)[0], -1, -1]), as_tokens(self.patches(x))], axis=1)
        return self.head(self.blocks(tokens + self.positions)[:, 0])


class _WindowAttention(_Attention):
    """Swin's, in windows of 7x7 on a square of `side`."""

    def __init__(self, width: int, side: int, shift: int) -> None:
        super().__init__(width, width // 32)
        self.side, self.shift, self.table = side, shift, self.create_parameter([169, self.heads])
        rows, columns = (axis.ravel()[:, None] - axis.ravel() + 6 for axis in np.indices((7, 7)))
        self.register_buffer("offsets", paddle.to_tensor((rows * 13 + columns).ravel()))
        bands = np.digitize(np.arange(side), [side - 7, side - shift])
        regions = (bands[:, None] * 3 + bands).reshape(-1, 7, side // 7, 7).swapaxes(1, 2).reshape(-1, 49)
        self.register_buffer("mask", paddle.to_tensor((regions[:, None] != regions[..., None]) * np.float32(-100)))

    def adjusted(self, scores: Tensor) -> Tensor:
        bias = paddle.index_select(self.table, self.offsets).reshape([49, 49, -1]).transpose([2, 0, 1])
        scores = scores + bias.unsqueeze(0)
        if self.shift:
            windows = scores.reshape([-1, self.mask.shape[0], self.heads, 49, 49]) + self.mask.unsqueeze(1).unsqueeze(0)
            scores = windows.reshape([-1, self.heads, 49, 49])
        return scores

    def forward(self, x: Tensor) -> Tensor:
        side, width, count = self.side, x.shape[2], self.side // 7
        x = x.reshape([-1, side, side, width])
        if self.shift:
            x = paddle.roll(x, (-self.shift, -self.shift), (1, 2))
        x = x.reshape([-1, count, 7, count, 7, width]).transpose([0, 1, 3, 2, 4, 5]).reshape([-1, 49, width])
        x = _Attention.forward(self, x).reshape([-1, count, count, 7, 7, width]).transpose([0, 1, 3, 2, 4, 5])
        x = x.reshape([-1, side, side, width])
        if self.shift:
            x = paddle.roll(x, (self.shift, self.shift), (1, 2))
        return x.reshape([-1, side * side, width])


def _merge_patches(x: Tensor) -> Tensor:
    side, width = round(x.shape[1] ** 0.5), x.shape[2]
    x = x.reshape([-1, side, side, width])
    cells = [x[:, 0::2, 0::2], x[:, 1::2, 0::2], x[:, 0::2, 1::2], x[:, 1::2, 1::2]]
    return paddle.concat(cells, axis=-1).reshape([-1, side * side // 4, 4 * width])


def _mean_token(x: Tensor) -> Tensor:
    return F.adaptive_avg_pool1d(x.transpose([0, 2, 1]), 1).flatten(1)


def swin_tiny() -> nn.Layer:
    layers = [nn.Conv2D(3, 96, 4, 4), Apply(as_tokens), nn.LayerNorm(96)]
    for width, side, count in ((96, 56, 2), (192, 28, 2), (384, 14, 6), (768, 7, 2)):
        if width > 96:
            layers += [Apply(_merge_patches), nn.LayerNorm(2 * width), nn.Linear(2 * width, width, bias_attr=False)]
        for index in range(count):
            attention = _WindowAttention(width, side, 3 if index % 2 and side > 7 else 0)
            layers += [residual(nn.LayerNorm(width), attention), residual(feed_forward(width))]
    return nn.Sequential(*layers, nn.LayerNorm(768), Apply(_mean_token), nn.Linear(768, 1000))


def _as_map(x: Tensor, height: Tensor, width: Tensor) -> Tensor:
    return x.transpose([0, 2, 1]).reshape([0, x.shape[2], height, width])


class _MixBlock(nn.Layer):
    def __init__(self, width: int, reduction: int) -> None:
        super().__init__()
        self.norms = nn.LayerList([nn.LayerNorm(width) for _ in range(3)])
        self.q, self.kv, self.out = nn.Linear(width, width), nn.Linear(width, 2 * width), nn.Linear(width, width)
        self.reduce = nn.Conv2D(width, width, reduction, reduction) if reduction > 1 else None
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mix = nn.Conv2D(4 * width, 4 * width, 3, padding=1, groups=4 * width)

    def forward(self, x: Tensor, height: Tensor, width: Tensor) -> Tensor:
        y, heads = self.norms[0](x), x.shape[2] // 32
        q = self.q(y).reshape([0, 0, heads, 32]).transpose([0, 2, 1, 3])
        if self.reduce is not None:
            y = self.norms[1](as_tokens(self.reduce(_as_map(y, height, width))))
        kv = self.kv(y).reshape([0, 0, 2, heads, 32]).transpose([2, 0, 3, 1, 4])
        y = F.softmax((q @ kv[0].transpose([0, 1, 3, 2])) * 32**-0.5) @ kv[1]
        x = x + self.out(y.transpose([0, 2, 1, 3]).reshape([0, 0, heads * 32]))
        return x + self.narrow(F.gelu(as_tokens(self.mix(_as_map(self.widen(self.norms[2](x)), height, width)))))


class _MixStage(nn.Layer):
    def __init__(self, inputs: int, width: int, reduction: int) -> None:
        super().__init__()
        self.patches = nn.Conv2D(inputs, width, *((7, 4, 3) if inputs == 3 else (3, 2, 1)))
        self.first, self.last = nn.LayerNorm(width), nn.LayerNorm(width)
        self.blocks = nn.LayerList([_MixBlock(width, reduction) for _ in range(2)])

    def forward(self, x: Tensor) -> Tensor:
        x = self.patches(x)
        height, width = paddle.shape(x)[2], paddle.shape(x)[3]
        x = self.first(as_tokens(x))
        for block in self.blocks:
            x = block(x, height, width)
        return self.last(x).reshape([0, height, width, x.shape[2]]).transpose([0, 3, 1, 2])


class SegformerB0(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        plan = [(3, 32, 8), (32, 64, 4), (64, 160, 2), (160, 256, 1)]
        self.stages = nn.LayerList([_MixStage(*row) for row in plan])
        self.laterals = nn.LayerList([nn.Linear(width, 256) for _, width, _ in plan])
        self.head = nn.Sequential(conv(1024, 256, act=nn.ReLU), nn.Conv2D(256, 19, 1))

    def forward(self, image: Tensor) -> Tensor:
        x, levels = image, []
        for index in range(4):
            x = self.stages[index](x)
            y = _as_map(self.laterals[index](as_tokens(x)), paddle.shape(x)[2], paddle.shape(x)[3])
            levels.append(F.interpolate(y, paddle.shape(levels[0])[2:], mode="bilinear") if index else y)
        scores = self.head(paddle.concat(levels[::-1], axis=1))
        return F.interpolate(scores, paddle.shape(image)[2:], mode="bilinear").argmax(1, dtype="int32")
