"""Small models with PaddleX's descriptions, and a guard against the network."""

import io
import os
import socket

import numpy as np
import paddle
import pytest
from paddle.nn import functional
from PIL import Image

from benchmarks.paddlex_folders import describe, ocr_pipeline
from tests.models import trained
from tests.oracle import export, floats, weight

LABELS = ["ant", "bee", "cat", "dog"]


@pytest.fixture(scope="session")
def paddlex(tmp_path_factory):
    os.environ["PADDLE_PDX_CACHE_HOME"] = str(tmp_path_factory.mktemp("paddlex"))
    return pytest.importorskip("paddlex")


@pytest.fixture(autouse=True)
def _no_host_is_looked_up(monkeypatch):
    """Checked at the end too, since PaddleX swallows some errors."""
    hosts = []

    def refuse(host, *_, **__):
        hosts.append(host)
        raise OSError("No network here.")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    yield
    assert hosts == []


@pytest.fixture(scope="session")
def photo():
    """A JPEG file's bytes."""
    patches = np.random.default_rng(0).integers(0, 256, (3, 4, 3), np.uint8)
    Image.fromarray(patches).resize((160, 120)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def _features(x):
    return functional.conv2d(x, weight(floats(4, 3, 1, 1)))


@pytest.fixture(scope="session")
def classifier(paddlex, tmp_path_factory):
    folder = export(
        tmp_path_factory.mktemp("classifier"),
        lambda x: functional.softmax(_features(x).mean(axis=[2, 3])),
        floats(1, 3, 32, 32),
    )
    steps = [{"ResizeImage": {"resize_short": 40}}, {"CropImage": {"size": 32}}, {"NormalizeImage": None}]
    return describe(
        folder,
        "PP-LCNet_x1_0",
        PreProcess={"transform_ops": [*steps, {"ToCHWImage": None}]},
        PostProcess={"Topk": {"topk": 3, "label_list": LABELS}},
    )


@pytest.fixture(scope="session")
def detector(paddlex, tmp_path_factory):
    def network(image, scale):
        scores = functional.sigmoid(_features(image).mean(axis=[2, 3])).reshape([4, 1])
        corners = weight(np.float32([[2, 3, 12, 20], [5, 1, 30, 9], [8, 8, 16, 30], [1, 20, 25, 31]]))
        corners = corners / paddle.tile(paddle.flip(scale, [1]), [1, 2])
        boxes = paddle.concat([weight(np.float32([[0], [1], [2], [3]])), scores, corners], axis=1)
        return boxes, paddle.full([1], 4, "int32")

    folder = export(
        tmp_path_factory.mktemp("detector"), network, floats(1, 3, 32, 32), np.float32([[1, 1]]), dynamic=()
    )
    steps = [{"type": "Resize", "target_size": [32, 32]}, {"type": "NormalizeImage"}, {"type": "Permute"}]
    return describe(folder, "PicoDet-S", Preprocess=steps, label_list=LABELS, draw_threshold=0.05)


@pytest.fixture(scope="session")
def segmenter(paddlex, tmp_path_factory):
    folder = export(
        tmp_path_factory.mktemp("segmenter"),
        lambda x: _features(x).argmax(axis=1, dtype="int32"),
        floats(1, 3, 8, 8),
        dynamic=(0, 2, 3),
    )
    return describe(folder, "PP-LiteSeg-T", Deploy={"transforms": [{"type": "Normalize"}]})


@pytest.fixture(scope="session")
def ocr(paddlex, tmp_path_factory):
    """The pipeline file, beside the folders det and rec."""
    return ocr_pipeline(tmp_path_factory.mktemp("ocr"), trained("det"), trained("rec"))
