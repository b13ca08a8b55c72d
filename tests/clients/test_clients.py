"""Published clients, unmodified, on Paddle and under `paddle-ort exec`."""

import importlib.util
import json
import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest

from benchmarks.dockerfile import log_lines
from benchmarks.paddlex_folders import describe_ocr_models
from benchmarks.pages import draw_page
from predictor.settings.plan import Plan
from predictor.tensors.recordings import recordings_in
from tests.models import load, python, trained

START = """
import json, sys
page, det, rec, cls, keys = sys.argv[1:]
"""
END = """
print("\\n" + json.dumps({
    "texts": list(texts), "boxes": [[list(map(float, point)) for point in box] for box in boxes],
    "scores": list(map(float, scores)), "paddle": "paddle.base" in sys.modules,
    "ours": "onnxruntime" in sys.modules["paddle.inference"].get_version(),
}))
"""
CLIENTS = {
    "rapidocr_paddle": """
        from rapidocr_paddle import RapidOCR
        boxes, texts, scores = zip(*RapidOCR()(page)[0])
    """,
    "rapidocr": """
        from rapidocr import EngineType, ModelType, OCRVersion, RapidOCR
        params = {"Rec.rec_keys_path": keys}
        for stage, folder in (("Det", det), ("Cls", cls), ("Rec", rec)):
            params |= {f"{stage}.engine_type": EngineType.PADDLE, f"{stage}.model_dir": folder}
            params |= {f"{stage}.ocr_version": OCRVersion.PPOCRV4, f"{stage}.model_type": ModelType.MOBILE}
        result = RapidOCR(params=params)(page)
        boxes, texts, scores = result.boxes, result.txts, result.scores
    """,
    "paddleocr": """
        from paddleocr import PaddleOCR
        engine = PaddleOCR(det_model_dir=det, rec_model_dir=rec, cls_model_dir=cls, use_angle_cls=True, show_log=False)
        boxes, readings = zip(*engine.ocr(page)[0])
        texts, scores = zip(*readings)
    """,
    "paddlex": """
        import cv2, paddlex
        (found,) = paddlex.create_model("PP-OCRv4_mobile_det", model_dir=det).predict(page)
        boxes = found["dt_polys"]
        crops = [cv2.imread(page)[b[:, 1].min() : b[:, 1].max(), b[:, 0].min() : b[:, 0].max()] for b in boxes]
        readings = list(paddlex.create_model("PP-OCRv4_mobile_rec", model_dir=rec).predict(crops))
        texts, scores = ([reading[key] for reading in readings] for key in ("rec_text", "rec_score"))
    """,
}
OFFLINE = {"PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK": "True", "NO_ALBUMENTATIONS_UPDATE": "1", "HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ocr")
    draw_page(640, 330, seed=1).save(folder / "page.png")
    models = [shutil.copytree(trained(name), folder / name) for name in ("det", "rec", "cls")]
    keys = trained("rec").parents[1] / "ch_ppocr_rec" / "ppocr_keys_v1.txt"
    describe_ocr_models(folder, keys)
    return [folder / "page.png", *models, keys]


@pytest.mark.parametrize("client", CLIENTS)
def test_the_final_result_is_as_on_paddle(client, arguments, tmp_path):
    if not importlib.util.find_spec(client):
        pytest.skip(f"{client} is not installed")
    (tmp_path / "app.py").write_text(START + textwrap.dedent(CLIENTS[client]) + END)
    results = []
    # With oneDNN, PaddleX's default, Paddle itself fails on the detector.
    for launcher, env in (([], {"PADDLE_PDX_ENABLE_MKLDNN_BYDEFAULT": "False"}), (["-m", "predictor", "exec"], {})):
        done = python(*launcher, tmp_path / "app.py", *arguments, env=OFFLINE | env | {"HOME": str(tmp_path)})
        assert done.returncode == 0, done.stderr
        assert "FallbackWarning" not in done.stderr
        results.append(json.loads(done.stdout.splitlines()[-1]))
    theirs, ours = results
    assert (theirs["ours"], ours["ours"]) == (False, True)
    assert len(theirs["texts"]) >= 4
    assert (ours["texts"], ours["boxes"]) == (theirs["texts"], theirs["boxes"])
    np.testing.assert_allclose(ours["scores"], theirs["scores"], atol=1e-3)
    assert ours["paddle"] == (client == "paddleocr")  # The only one that uses more of Paddle than its predictor.


def test_record_tune_and_run_on_paddleocr(arguments, tmp_path):
    if not importlib.util.find_spec("paddleocr"):
        pytest.skip("paddleocr is not installed")
    (tmp_path / "app.py").write_text(START + textwrap.dedent(CLIENTS["paddleocr"]) + END)

    def command(*args):
        done = python("-m", "predictor", *args, cwd=tmp_path, env=OFFLINE | {"HOME": str(tmp_path)})
        assert done.returncode == 0, done.stderr
        return done

    before = command("exec", "--record", "inputs", "app.py", *arguments)
    assert len(recordings_in(tmp_path / "inputs")) == 3
    for name in ("det", "cls"):  # Tuning one model is enough, and shows that the others get no plan.
        shutil.rmtree(next((tmp_path / "inputs").glob(f"{name}-*")))
    command("tune", "inputs", "-o", "plans", "--seconds", "0.01", "--threads", "1")
    (plan,) = map(Plan.load, (tmp_path / "plans").iterdir())
    after = command("exec", "--plan", "plans", "--log", "python", "app.py", *arguments)
    ran = {Path(line["model"]).parent.name: line for line in log_lines(after.stderr)}
    assert {name: line["plan"] for name, line in ran.items()} == {"det": "no", "rec": "yes", "cls": "no"}
    assert (ran["rec"]["precision"], ran["rec"]["threads"]) == (plan.precision, "1")
    texts = [json.loads(done.stdout.splitlines()[-1])["texts"] for done in (before, after)]
    assert texts[0] == texts[1] != []


@pytest.mark.hub
def test_a_model_from_the_hub(monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    # An environment may ask for years, which overflows when its HTTP client opens a connection.
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", min(constants.HF_HUB_ETAG_TIMEOUT, 300))
    model = load("hf://Xenova/all-MiniLM-L6-v2")
    ids = np.array([[101, 7592, 102]])
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    assert model.run(feeds)[0].shape == (1, 3, 384)
