"""python -m benchmarks.export NAME FOLDER: saves a model for the benchmarks.

NAME is a network of benchmarks.networks or paddle.vision.models, untrained; or "hub_resnet50" or "hub_minilm", trained.
"""

from __future__ import annotations

import re
import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import nn

from benchmarks.networks import convolutional, transformers
from converters.paddle_model.demo import IMAGE, export_untrained, save

_IDS = paddle.static.InputSpec([None, None], "int64", "input_ids")
_ANY_IMAGE = paddle.static.InputSpec([None, 3, None, None], "float32", "image")
_SPECTROGRAM = paddle.static.InputSpec([None, 80, None], "float32", "spectrogram")
_NETWORKS = {
    "encoder": (transformers.Encoder, _IDS),
    "ernie_medium": (transformers.ernie_medium, _IDS),
    "deit_small": (transformers.DeitSmall, IMAGE),
    "swin_tiny": (transformers.swin_tiny, IMAGE),
    "segformer_b0": (transformers.SegformerB0, _ANY_IMAGE),
    "yolov5_small": (convolutional.YoloV5Small, _ANY_IMAGE),
    "speaker_tdnn": (convolutional.speaker_tdnn, _SPECTROGRAM),
}


def hub_weights(repository: str) -> dict[str, np.ndarray]:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download(repository, "model.safetensors"))


def assign(network: nn.Layer, weights: dict[str, np.ndarray], renames: dict[str, str]) -> None:
    """PyTorch keeps a linear layer's matrix transposed."""
    for pattern, replacement in renames.items():
        weights = {re.sub(pattern, replacement, name): array for name, array in weights.items()}
    linear = {f"{name}.weight" for name, layer in network.named_sublayers() if isinstance(layer, nn.Linear)}
    network.set_state_dict(
        {name: weights[name].T.copy() if name in linear else weights[name] for name in network.state_dict()}
    )


def hub_resnet50(folder: Path) -> None:
    network = paddle.vision.models.resnet50()
    renames = {
        r"resnet.embedder.embedder": "layer.0",
        r"classifier.1": "fc",
        "running_mean": "_mean",
        "running_var": "_variance",
    }
    renames |= {rf"resnet.encoder.stages.{n}.layers": f"layer{n + 1}" for n in range(4)}
    renames |= {rf"layer\.{n}.convolution": f"conv{n + 1}" for n in range(3)}
    renames |= {rf"layer\.{n}.normalization": f"bn{n + 1}" for n in range(3)}
    renames |= {"shortcut.convolution": "downsample.0", "shortcut.normalization": "downsample.1"}
    assign(network, hub_weights("microsoft/resnet-50"), renames)
    save(network, folder, IMAGE)


def hub_minilm(folder: Path) -> None:
    weights = hub_weights("sentence-transformers/all-MiniLM-L6-v2")
    first_segment = weights["embeddings.token_type_embeddings.weight"][0]
    weights["positions.weight"] = weights["embeddings.position_embeddings.weight"] + first_segment
    renames = {
        "embeddings.word_embeddings": "words",
        "embeddings.LayerNorm": "norm",
        r"encoder\.layer": "encoder.layers",
    }
    renames |= {r"attention.self.(.)\w+": r"self_attn.\1_proj", "attention.output.dense": "self_attn.out_proj"}
    renames |= {"attention.output.LayerNorm": "norm1", "output.LayerNorm": "norm2"}
    renames |= {"intermediate.dense": "linear1", "output.dense": "linear2"}
    assign(network := transformers.Encoder(), weights, renames)
    save(network, folder, _IDS)


if __name__ == "__main__":
    paddle.seed(0)
    name, target = sys.argv[1], Path(sys.argv[2])
    if name.startswith("hub_"):
        {"hub_resnet50": hub_resnet50, "hub_minilm": hub_minilm}[name](target)
    else:
        make, spec = _NETWORKS.get(name) or (getattr(convolutional, name, None), IMAGE)
        export_untrained((make or getattr(paddle.vision.models, name))(), target, spec)
