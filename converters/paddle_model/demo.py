"""The worker job that exports a model for `paddle-ort demo`."""

from __future__ import annotations

from pathlib import Path

import paddle

from converters.worker.channel import Channel

IMAGE = paddle.static.InputSpec([None, 3, 224, 224], "float32", "image")


def export_job(channel: Channel, folder: Path) -> None:
    channel.report_progress("exporting MobileNetV3")
    paddle.seed(0)
    export_untrained(paddle.vision.models.mobilenet_v3_small(), folder, IMAGE)


def export_untrained(network: paddle.nn.Layer, folder: Path, spec: paddle.static.InputSpec) -> None:
    # With its norms' statistics left at 0 and 1, the signal dies out or explodes, and proves nothing.
    for layer in network.sublayers():
        if isinstance(layer, paddle.nn.BatchNorm | paddle.nn.BatchNorm1D | paddle.nn.BatchNorm2D):
            layer._momentum = 0.0
    with paddle.no_grad():
        network(paddle.uniform([2, *(224 if size < 0 else size for size in spec.shape[1:])]).astype(spec.dtype))
    save(network, folder, spec)


def save(network: paddle.nn.Layer, folder: Path, *inputs: paddle.static.InputSpec) -> None:
    network.eval()
    paddle.jit.save(paddle.jit.to_static(network, input_spec=inputs, full_graph=True), str(folder / "inference"))
