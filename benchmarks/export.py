"""python -m benchmarks.export NAME FOLDER: saves an untrained model of paddle.vision, or "encoder"."""

from __future__ import annotations

import sys
from pathlib import Path

import paddle
from paddle import nn

from converters.demo_model import export_classifier


class Encoder(nn.Layer):
    """The shape of BERT and MiniLM."""

    def __init__(self, layers: int = 6, width: int = 384, heads: int = 12) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(30522, width), nn.Embedding(512, width)
        self.norm = nn.LayerNorm(width, epsilon=1e-12)
        layer = nn.TransformerEncoderLayer(width, heads, 4 * width, activation="gelu", layer_norm_eps=1e-12)
        self.encoder = nn.TransformerEncoder(layer, layers)

    def forward(self, input_ids: paddle.Tensor) -> paddle.Tensor:
        mask = (input_ids == 0).astype("float32").unsqueeze([1, 2]) * -1e4
        x = self.words(input_ids) + self.positions(paddle.arange(paddle.shape(input_ids)[1]))
        return self.encoder(self.norm(x), mask)


def export_encoder(network: Encoder, folder: Path) -> None:
    network.eval()
    ids = paddle.static.InputSpec([None, None], "int64", "input_ids")
    paddle.jit.save(paddle.jit.to_static(network, input_spec=[ids], full_graph=True), str(folder / "inference"))


if __name__ == "__main__":
    paddle.seed(0)
    if sys.argv[1] == "encoder":
        export_encoder(Encoder(), Path(sys.argv[2]))
    else:
        export_classifier(getattr(paddle.vision.models, sys.argv[1])(), Path(sys.argv[2]))
