"""Which files an address fetches. `tests/clients` has the real download."""

import fnmatch
import shutil

import pytest

from predictor import AnalysisConfig, ModelError
from tests.models import load, onnx_model


@pytest.fixture
def hub(monkeypatch, tmp_path, dense):
    shutil.copytree(dense, tmp_path / "remote" / "org" / "paddle" / "main")
    shutil.copytree(dense, tmp_path / "remote" / "org" / "paddle" / "v2" / "det")
    for revision in ("refs/pr/1", "fix/it"):
        shutil.copytree(dense, tmp_path / "remote" / "org" / "branched" / revision / "det")
    (folder := tmp_path / "remote" / "org" / "onnx" / "main" / "onnx").mkdir(parents=True)
    for name in ("model.onnx", "model_int8.onnx"):
        (folder / name).write_bytes(onnx_model("(float[1] x) => (float[1] y) { y = Neg(x) }"))

    def snapshot_download(repo, repo_type, revision, allow_patterns):
        remote = tmp_path / "remote" / repo / (revision or "main")
        remote.stat()
        for path in remote.rglob("*.*"):
            name = path.relative_to(remote)
            if any(fnmatch.fnmatch(str(name), pattern) for pattern in allow_patterns):
                (tmp_path / "local" / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, tmp_path / "local" / name)
        return tmp_path / "local"

    monkeypatch.setattr(pytest.importorskip("huggingface_hub"), "snapshot_download", snapshot_download)
    return lambda: sorted(path.name for path in (tmp_path / "local").rglob("*.*"))


@pytest.mark.parametrize(
    ("address", "files"),
    [
        ("hf://org/paddle", ["inference.json", "inference.pdiparams"]),
        ("hf://org/paddle@v2/det", ["inference.json", "inference.pdiparams"]),
        ("hf://org/branched@refs/pr/1/det/", ["inference.json", "inference.pdiparams"]),
        ("hf://org/branched@fix%2Fit/det", ["inference.json", "inference.pdiparams"]),
        ("hf:/org/paddle/inference.json", ["inference.json", "inference.pdiparams"]),
        ("hf://org/onnx", ["model.onnx"]),
        ("hf://org/onnx/onnx/model_int8.onnx", ["model_int8.onnx"]),
    ],
)
def test_only_the_model_is_fetched(hub, address, files):
    assert load(address).get_input_count() == 1
    assert hub() == files


@pytest.mark.parametrize(
    ("address", "cause"),
    [("hf://org", "not a hub address"), ("hf://a/b/../c", "not a hub"), ("hf://a/b", "Cannot download")],
)
def test_bad_addresses(hub, address, cause):
    with pytest.raises(ModelError, match=cause):
        AnalysisConfig(address)
