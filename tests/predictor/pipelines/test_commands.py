import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from benchmarks.pages import draw_page
from predictor import AnalysisConfig, pipelines
from predictor.cli.options import samples_from
from tests.models import load


@pytest.fixture
def album(cli, photo):
    """In the working folder: photo.jpg, and more/ with two images among other files."""
    for name in ("photo.jpg", "more/PHOTO.JPG", "more/deep/photo.jpg", "more/._photo.jpg", "more/notes.txt"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(photo)
    Image.open("photo.jpg").rotate(90, expand=True).point(lambda level: level // 3).save("more/PHOTO.JPG")
    return ["photo.jpg", "more/PHOTO.JPG", "more/deep/photo.jpg"]


def test_run_prints_each_image_and_goes_on_after_a_bad_one(cli, album, classifier, photo):
    handler = pipelines.open_pipeline(classifier)
    Path("cut.jpg").write_bytes(photo[:-500])
    printed = cli("run", classifier, "cut.jpg", "photo.jpg", "more/", "-o", "out.json", status=2)
    answer = handler(photo)
    assert f"photo.jpg\n  {answer['scores'][0]:.3f}  {answer['label_names'][0]}\n" in printed
    assert "error: cut.jpg: The image is cut short" in printed
    bad, *good = json.loads(Path("out.json").read_text())["images"]
    assert bad.keys() == {"file", "error"}
    assert good == [{"file": name, "result": handler(Path(name).read_bytes())} for name in album]


@pytest.mark.parametrize("kind", ["classifier", "detector", "segmenter"])
def test_run_saves_drawings_and_does_not_read_them_back(kind, cli, album, request):
    for _ in range(2):
        found = cli("run", request.getfixturevalue(kind), ".", "--draw", "drawn", "--json")["images"]
        assert [entry["drawings"] for entry in found] == [[f"drawn/{name}.png"] for name in album]
    drawing, original = np.array(Image.open("drawn/photo.jpg.png")), np.array(Image.open("photo.jpg"))
    assert drawing.shape == original.shape
    assert (drawing != original).any()


def test_ocr_draws_its_text_beside_the_page(cli, ocr):
    draw_page(320, 192, seed=1).save("page", "PNG")
    assert "page\n  Monday33442\n  Journeyproduct\n" in cli("run", ocr, "page", "--draw", ".")
    beside = np.array(Image.open("page.png").convert("RGB"))[:, 320:]
    assert (beside.max(axis=2) < 10).sum() > 100  # Ink. PaddleX leaves it out, silently, if it has no font.


def test_run_loses_no_image_and_names_each_mistake(cli, album, classifier, dense, ocr):
    shutil.copy("photo.jpg", "photo.jpg.png")
    assert "would overwrite photo.jpg.png" in cli("run", classifier, ".", "--draw", ".", status=2)
    assert Path("photo.jpg.png").read_bytes() == Path("photo.jpg").read_bytes()
    Path("empty").mkdir()
    for args, cause in [
        ((classifier, "absent.jpg"), "does not exist"),
        ((classifier, "empty"), "no images in"),
        ((classifier, "photo.jpg", "-o", "out.npz"), "name it out.json"),
        ((classifier, "photo.jpg", "--draw", "photo.jpg"), "takes a folder"),
        ((classifier, "photo.jpg", "-o", classifier / "inference.json"), "would overwrite"),
        ((dense, "photo.jpg"), "has no inference.yml"),
        ((ocr,), "Give the images"),
    ]:
        assert cause in cli("run", *args, status=2)
    assert "would overwrite" in cli("tune", classifier, "more", "-o", "more/PHOTO.JPG", status=2)
    assert "Give one of its models" in cli("check", ocr, status=2)


def test_images_become_the_inputs_that_paddlex_feeds(album, detector, classifier, photo):
    first, turned, _ = samples_from(["photo.jpg", "more"], AnalysisConfig(detector))
    np.testing.assert_allclose([first["x1"][0], turned["x1"][0]], [[32 / 120, 32 / 160], [32 / 160, 32 / 120]], 1e-6)
    (sample,) = samples_from(["photo.jpg"], AnalysisConfig(classifier))
    best = pipelines.open_pipeline(classifier)(photo)["scores"][0]
    assert load(classifier).run(sample)[0].max() == pytest.approx(best, abs=1e-4)


def test_check_bench_and_tune_take_images(cli, album, classifier):
    assert "your samples" in cli("check", classifier, "--samples", "more")
    found = cli("bench", classifier, "photo.jpg", "more", "--no-paddle", "--seconds", 0.01, "--workers", 1, "--json")
    assert (found["samples"], found["inputs"]) == (3, {"x0": [1, 3, 32, 32]})
    assert cli("tune", classifier, "more", "--seconds", 0.01, "--json")["candidates"][0]["agreement"] == 1


def test_without_the_extra_each_command_says_how_to_get_it(cli, album, dense, monkeypatch):
    monkeypatch.setitem(sys.modules, "paddlex", None)
    for args in (["run"], ["check", "--samples"], ["bench"], ["tune"]):
        assert "pip install '.[paddlex]'" in cli(args[0], dense, *args[1:], "photo.jpg", status=2)
