import base64
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from predictor import pipelines
from tests.models import load
from tests.oracle import floats
from tests.predictor.serving.clients import call, infer
from tests.predictor.serving.conftest import Server

PATH = "/v2/models/m/infer"


@pytest.fixture(scope="module")
def server(classifier):
    pytest.importorskip("aiohttp")
    running = Server(f"m={classifier}", "--workers", 2, "--threads", 1)
    try:
        running.wait_for("ready")
        yield running
    finally:
        running.process.kill()
        running.process.wait()


@pytest.fixture(autouse=True)
def _no_host_is_looked_up():
    """These tests are clients of a server on loopback."""


def test_each_client_gets_the_answer_for_its_own_image(server, classifier):
    images = []
    for colour in np.random.default_rng(0).integers(0, 256, (8, 3)).tolist():
        Image.new("RGB", (60, 50), tuple(colour)).save(file := io.BytesIO(), "JPEG")
        images.append(file.getvalue())
    with ThreadPoolExecutor(8) as clients:
        replies = list(clients.map(lambda image: call(server, PATH, image), images))
    for (status, got), expected in zip(replies, map(pipelines.open_pipeline(classifier), images)):
        assert (status, got["label_names"]) == (200, expected["label_names"])
        assert got["scores"] == pytest.approx(expected["scores"], abs=1e-4)


def test_the_same_name_takes_json_and_tensors(server, classifier, photo):
    as_json = {"image": base64.b64encode(photo).decode()}
    assert call(server, "/v2/models/m/call", as_json, {"Content-Type": "application/json"}) == call(server, PATH, photo)
    x = floats(2, 3, 32, 32)
    np.testing.assert_allclose(infer(server, "m", x0=x), load(classifier).run([x])[0], atol=1e-5)


def test_a_bad_image_is_the_clients_fault(server, photo):
    status, reply = call(server, PATH, photo[:-500])
    assert status == 400
    assert "cut short" in reply["error"]
