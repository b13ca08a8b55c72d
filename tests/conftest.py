import gc
import os

import pytest

import predictor  # noqa: F401  (before Paddle and ONNX Runtime, as it turns the telemetry off)
from converters.runtime import trim_heap
from tests import models


@pytest.fixture(scope="module", autouse=True)
def _cheap_forks():
    """Tests fork thousands of times. Each fork copies the heap's page tables, and a collection in it the heap."""
    gc.collect()
    gc.freeze()
    trim_heap()


@pytest.fixture(scope="session", autouse=True)
def _session_cache(tmp_path_factory):
    os.environ["PADDLE_ORT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """An empty cache of the test's own."""
    monkeypatch.setenv("PADDLE_ORT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def _exported(make):
    @pytest.fixture(scope="session", name=make.__name__)
    def fixture(tmp_path_factory):
        return make(tmp_path_factory.mktemp(make.__name__))

    return fixture


dense = _exported(models.dense)
legacy_dense = _exported(models.legacy_dense)
two_inputs = _exported(models.two_inputs)
convnet = _exported(models.convnet)
perceptron = _exported(models.perceptron)
hungry = _exported(models.hungry)
counter = _exported(models.counter)
unconvertible = _exported(models.unconvertible)
