import json
import shutil

import numpy as np
import onnx
import pytest

from converters.paddle_model.weights import write_weights
from converters.sources.files import PaddleSource
from converters.sources.finding import find_model, from_buffers
from predictor import AnalysisConfig, ModelError, ModelNotFoundError, create_predictor
from tests.models import B, W, dense_answer, load, onnx_model
from tests.oracle import export, floats, weight

X = floats(3, 4)
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
PAGE = b"\n\n<!DOCTYPE html>\n<html><body>Sign in</body></html>"


def laid_out(source, folder, names):
    """Copies a model's program and weights under other names."""
    program = next(path for path in source.iterdir() if path.suffix in (".json", ".pdmodel"))
    for path, name in zip((program, source / "inference.pdiparams"), names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / name)
    return folder


def assert_is_dense(*args):
    config = AnalysisConfig(*args)
    config.disable_fallback()
    np.testing.assert_allclose(create_predictor(config).run([X])[0], dense_answer(X), atol=1e-5)


@pytest.mark.parametrize(
    ("model", "names"),
    [
        ("dense", ("model.json", "model.pdiparams")),
        ("dense", ("v1.2 final.json", "v1.2 final.pdiparams")),
        ("dense", ("unpacked/inference.json", "unpacked/inference.pdiparams")),
        ("dense", ("模型 é/推理.json", "模型 é/推理.pdiparams")),
        ("legacy_dense", ("inference.pdmodel", "inference.pdiparams")),
        ("legacy_dense", ("__model__", "__params__")),
        ("legacy_dense", ("__model__", "params")),
    ],
)
def test_finds_the_model_among_other_files(model, names, request, tmp_path):
    folder = laid_out(request.getfixturevalue(model), tmp_path, names)
    beside = (folder / names[0]).parent
    for name in ("config.json", "inference.yml", "._inference.pdmodel", "inference.pdiparams.info"):
        (beside / name).write_text('{"labels": []}')
    before = sorted(folder.rglob("*"))
    beside.chmod(0o555)
    assert_is_dense(folder)
    assert sorted(folder.rglob("*")) == before


def test_every_way_to_name_a_model(dense):
    program, params = dense / "inference.json", dense / "inference.pdiparams"
    for args in [(str(dense),), (program, params), (dense, "inference"), (program,), (params,), (dense / "inference",)]:
        assert_is_dense(*args)
    assert_is_dense(program.read_bytes(), params.read_bytes())


def test_one_file_for_each_parameter(legacy_dense, tmp_path):
    from converters.paddle_model.legacy import translation

    shutil.copy(legacy_dense / "inference.pdmodel", tmp_path / "__model__")
    parameters = translation.saved_parameters(translation.parse_description((tmp_path / "__model__").read_bytes(), ""))
    for name, kind in parameters.items():
        write_weights(tmp_path / name, {name: W if kind.rank == 2 else B})
    assert_is_dense(tmp_path)
    write_weights(tmp_path / name, {name: -W if kind.rank == 2 else -B})
    assert not np.allclose(load(tmp_path).run([X])[0], dense_answer(X))
    (tmp_path / name).unlink()
    with pytest.raises(ModelError, match=f"{name} is missing"):
        load(tmp_path)


def test_json_is_preferred_to_its_pdmodel_twin(dense, legacy_dense, tmp_path):
    laid_out(legacy_dense, tmp_path, ["inference.pdmodel"])
    laid_out(dense, tmp_path, ["inference.json", "inference.pdiparams"])
    assert load(tmp_path).get_model_metadata().custom_metadata_map["paddle_ort.source_format"] == "pir"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_program_saved_again_by_an_editor(dense, tmp_path, encoding):
    laid_out(dense, tmp_path, ["inference.json", "inference.pdiparams"])
    text = (dense / "inference.json").read_text().replace(",", ",\r\n")
    (tmp_path / "inference.json").write_bytes(text.encode(encoding))
    assert_is_dense(tmp_path)


def test_a_version_that_is_not_a_number(dense, tmp_path):
    path = laid_out(dense, tmp_path, ["inference.json", "inference.pdiparams"]) / "inference.json"
    document = json.loads(path.read_bytes())
    document["base_code"]["version"] = "4"
    path.write_text(json.dumps(document))
    with pytest.raises(ModelError, match="is not a Paddle program"):
        load(tmp_path)


def test_several_candidates_are_listed(dense, tmp_path):
    for name in ("det", "rec"):
        laid_out(dense, tmp_path, [f"{name}/inference.json", f"{name}/inference.pdiparams"])
    with pytest.raises(ModelError, match=r"(?s)2 models.*det/inference.json.*rec/inference.json"):
        AnalysisConfig(tmp_path)


@pytest.mark.parametrize(("name", "cure"), [("a.txt", "needs a program"), ("m.pdparams", "jit.save")])
def test_a_folder_without_a_model(tmp_path, name, cure):
    (tmp_path / name).touch()
    with pytest.raises(ModelNotFoundError, match=cure):
        AnalysisConfig(tmp_path)


def test_missing_paths(dense, tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        AnalysisConfig(tmp_path / "nowhere")
    with pytest.raises(FileNotFoundError, match=r"typo\.pdiparams does not exist"):
        create_predictor(AnalysisConfig(dense / "inference.json", tmp_path / "typo.pdiparams"))
    with pytest.raises(ModelError, match="weights are missing"):
        load(laid_out(dense, tmp_path, ["inference.json"]))


@pytest.mark.parametrize("model", ["dense", "legacy_dense"])
@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        (1, lambda data: data[:-1], "truncated"),
        (1, lambda data: data[:10], "truncated"),
        (1, lambda data: b"", "is empty"),
        (1, lambda data: data + data, "does not belong"),
        (1, lambda data: bytes(len(data)), "damaged"),
        (1, lambda data: LFS, "Git LFS"),
        (1, lambda data: PAGE, "web page"),
        (0, lambda data: data[: len(data) // 2], "truncated"),
        (0, lambda data: b"", "is empty"),
        (0, lambda data: LFS, "Git LFS"),
        (0, lambda data: PAGE, "web page"),
    ],
)
def test_a_damaged_file_is_named_and_never_falls_back(model, file, damage, cause, request, tmp_path):
    names = ["inference.json" if model == "dense" else "inference.pdmodel", "inference.pdiparams"]
    path = laid_out(request.getfixturevalue(model), tmp_path, names) / names[file]
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ModelError, match=f"{names[file]} .*{cause}"):
        create_predictor(AnalysisConfig(tmp_path))


def test_weights_of_another_model_with_as_many_bytes(dense, tmp_path):
    other = export(tmp_path, lambda x: x @ weight(W.T.copy()) + weight(B).sum(), floats(2, 300))
    with pytest.raises(ModelError, match=r"float32\[300, 4\] where the program has .*float32\[4, 300\]"):
        create_predictor(AnalysisConfig(dense / "inference.json", other / "inference.pdiparams"))


def test_onnx_files_and_bytes(tmp_path):
    data = onnx_model("(float[n] x) => (float[n] y) { y = Neg(x) }")
    (tmp_path / "m.onnx").write_bytes(data)
    for model in (data, tmp_path, tmp_path / "m.onnx"):
        assert load(model).run([np.ones(1, "f")])[0] == -1
    (tmp_path / "m.onnx").write_bytes(data[:-9])
    with pytest.raises(ModelError, match=r"cannot load .*m\.onnx"):
        load(tmp_path)


def test_an_onnx_model_cannot_read_outside_its_folder(tmp_path):
    (tmp_path / "secret").write_bytes(bytes(16))
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "link").symlink_to(tmp_path / "secret")
    model = onnx.load_from_string(onnx_model("(float[4] x) => (float[4] y) { y = Add(x, w) }"))
    tensor = model.graph.initializer.add(name="w", dims=[4], data_type=1, data_location=onnx.TensorProto.EXTERNAL)
    location = tensor.external_data.add(key="location")
    for location.value in ("../secret", str(tmp_path / "secret"), "link"):
        (tmp_path / "model" / "m.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(ModelError):
            load(tmp_path / "model")


@pytest.mark.parametrize(
    "names",
    [
        ("model", "params"),
        ("INFERENCE.PDMODEL", "INFERENCE.PDIPARAMS"),
        ("Inference.pdmodel", "inference.PdiParams"),
        ("__MODEL__", "__PARAMS__"),
        ("model.forward.pdmodel", "model.pdiparams"),
    ],
)
def test_names_as_they_were_downloaded(legacy_dense, tmp_path, names):
    laid_out(legacy_dense, tmp_path, names)
    for name in ("_optimized.pdmodel", "_optimized.pdiparams", "inference.yml"):
        (tmp_path / name).write_text("not this one")
    program, params = (tmp_path / name for name in names)
    for args in [(tmp_path,), (program,), (params,), (tmp_path / "inference.yml",), (params, program)]:
        assert find_model(*args) == PaddleSource(program, params)
    assert_is_dense(tmp_path)


def test_swapped_buffers(dense):
    program, params = ((dense / name).read_bytes() for name in ("inference.json", "inference.pdiparams"))
    assert from_buffers(params, program) == PaddleSource(program, params)


def test_companions_without_their_model(dense, tmp_path):
    (tmp_path / "inference.yml").touch()
    with pytest.raises(ModelNotFoundError, match="holds settings"):
        find_model(tmp_path / "inference.yml")
    laid_out(dense, tmp_path, ["inference.json", "inference.pdiparams"])
    (tmp_path / "other.pdiparams").touch()
    with pytest.raises(ModelNotFoundError, match="no program beside it has its name"):
        find_model(tmp_path / "other.pdiparams")
