"""The oracle is PaddleX itself, on native Paddle, reading the same file."""

import json
import re
import shutil

import pytest

from benchmarks.pages import draw_page
from predictor import ModelError, pipelines
from predictor.pipelines import results
from tests.models import script

ON_PADDLE = {"device": "cpu", "engine_config": {"run_mode": "paddle", "cpu_threads": 1}}


def assert_same(ours, theirs):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = [ours[key] for key in theirs], list(theirs.values())
    if isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    else:
        assert ours == (pytest.approx(theirs, abs=1e-3) if isinstance(theirs, float) else theirs)


def answer_checked(path, oracle, file):
    ours = json.loads(json.dumps(pipelines.handler_factory(path)()(file.read_bytes())))
    (theirs,) = oracle.predict(str(file))
    assert_same(ours | {"input_path": str(file), "page_index": None}, theirs.json["res"])
    return ours


def model_on_paddle(paddlex, folder):
    name = json.loads((folder / "inference.yml").read_text("utf-8"))["Global"]["model_name"]
    return paddlex.create_predictor(name, model_dir=str(folder), **ON_PADDLE)


@pytest.mark.parametrize(
    ("kind", "count", "line"),
    [
        ("classifier", 3, r"0\.\d{3}  [a-z]{3}"),
        ("detector", 4, r"0\.\d{3}  ant  \[10, 11, 60, 75\]"),
        ("segmenter", 4, r" *\d+\.\d%  class \d"),
    ],
)
def test_a_model_answers_as_on_paddle(kind, count, line, paddlex, photo, request, tmp_path):
    folder = request.getfixturevalue(kind)
    (tmp_path / "photo.jpg").write_bytes(photo)
    lines = results.as_lines(answer_checked(folder, model_on_paddle(paddlex, folder), tmp_path / "photo.jpg"))
    assert len(lines) == count
    assert re.fullmatch(line, lines[0])


def test_ocr_and_its_models_answer_as_on_paddle(paddlex, ocr, tmp_path):
    draw_page(320, 192, seed=1).save(page := tmp_path / "page.jpg")
    read = answer_checked(ocr, paddlex.create_pipeline(str(ocr), **ON_PADDLE), page)
    assert results.as_lines(read) == read["rec_texts"]
    assert len(read["rec_texts"]) == 2

    det, rec = ocr.with_name("det"), ocr.with_name("rec")
    assert len(results.as_lines(answer_checked(det, model_on_paddle(paddlex, det), page))) == 2
    draw_page(320, 192, seed=1).crop(read["rec_boxes"][0]).save(line := tmp_path / "line.png")
    (text,) = results.as_lines(answer_checked(rec, model_on_paddle(paddlex, rec), line))
    assert text.replace(" ", "") == read["rec_texts"][0].replace(" ", "")


def write_pipeline(folder, name="image_classification", **module):
    modules = {"ImageClassification": {"model_name": "PP-LCNet_x1_0", "topk": 1, **module}}
    (folder / "pipeline.yaml").write_text(json.dumps({"pipeline_name": name, "SubModules": modules}), "utf-8-sig")
    return folder / "pipeline.yaml"


@pytest.mark.parametrize(
    ("place", "module"),
    [
        ("PP-LCNet_x1_0_infer", {"model_dir": None}),
        ("models/a", {"model_dir": "models/a"}),
        ("a", {"model_dir": "a", "engine": "genai_client", "use_hpip": True}),
    ],
)
def test_a_pipeline_finds_its_models_beside_it_and_runs_them_here(place, module, classifier, photo, tmp_path):
    shutil.copytree(classifier, tmp_path / place)
    write_pipeline(tmp_path, **module)
    best = pipelines.handler_factory(classifier)()(photo)["label_names"][:1]
    assert pipelines.handler_factory(tmp_path)()(photo)["label_names"] == best


def test_a_download_need_not_be_unpacked(classifier, photo, tmp_path):
    archive = shutil.make_archive(tmp_path / "PP-LCNet_x1_0_infer", "tar", classifier.parent, classifier.name)
    paths = (archive, write_pipeline(tmp_path, topk=3), classifier / "inference.yml")
    assert [pipelines.open_pipeline(path)(photo) for path in paths] == [pipelines.open_pipeline(classifier)(photo)] * 3


def test_what_is_a_pipeline(classifier, dense, tmp_path):
    file = write_pipeline(tmp_path)
    (other := tmp_path / "other").mkdir()
    (other / "settings.yaml").write_text("threads: 2")
    assert all(map(pipelines.is_pipeline, [classifier, classifier / "inference.yml", file, tmp_path]))
    assert not any(map(pipelines.is_pipeline, [dense, classifier / "inference.json", other, other / "settings.yaml"]))


def test_a_bad_pipeline_gets_its_cause(paddlex, tmp_path):
    for name, cause in [("image_classification", "nothing is downloaded"), ("ts_forecast", "that take an image")]:
        with pytest.raises(ModelError, match=cause):
            pipelines.open_pipeline(write_pipeline(tmp_path, name))
    for text, cause in [
        ("pipeline_name: [", "not plain YAML"),
        ("pipeline_name:", "is for None"),
        ("&a {pipeline_name: OCR, b: *a}", "holds itself"),
        ("pipeline_name: OCR", "PaddleX cannot use"),
    ]:
        (tmp_path / "pipeline.yaml").write_text(text)
        with pytest.raises(ModelError, match=cause):
            pipelines.open_pipeline(tmp_path / "pipeline.yaml")


def test_a_bad_description_gets_its_cause(classifier, dense, tmp_path):
    with pytest.raises(ModelError, match="has no inference.yml"):
        pipelines.open_pipeline(dense)
    folder, text = shutil.copytree(classifier, tmp_path / "m"), (classifier / "inference.yml").read_text()
    for old, new, cause in [
        ("PP-LCNet_x1_0", "Mine", "no processing for .*'Mine'"),
        ("Global", "Other", "no Global.model_name"),
        ('"NormalizeImage": null', '"NormalizeImage": {"scale": "print(1)"}', "scale must be a number"),
        ("CropImage", "Unheard", "PaddleX cannot use .*Unheard"),
    ]:
        (folder / "inference.yml").write_text(text.replace(old, new))
        with pytest.raises(ModelError, match=cause):
            pipelines.open_pipeline(folder)


def test_from_the_first_import_there_is_no_network_and_no_paddle(classifier, photo, tmp_path):
    (tmp_path / "photo.jpg").write_bytes(photo)
    code = """
        import os, sys
        os.environ.pop("PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK", None)
        sys.addaudithook(lambda event, _: event == "socket.getaddrinfo" and os._exit(9))
        from predictor import cli, pipelines
        assert pipelines.is_pipeline(sys.argv[1]) and not {"paddlex", "PIL", "yaml"} & set(sys.modules)
        answer = pipelines.handler_factory(sys.argv[1])()(open(sys.argv[2], "rb").read())
        print(len(answer["scores"]), "paddle" in sys.modules)
    """
    assert script(code, classifier, tmp_path / "photo.jpg") == "3 False"
