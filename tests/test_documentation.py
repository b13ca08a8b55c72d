"""The manual's examples run, and its generated tables are current."""

import re
import shutil

import pytest
from PIL import Image, ImageDraw, ImageFont

from converters.lowerings.__main__ import table
from predictor import AnalysisConfig
from tests.models import ROOT, python, trained
from tests.oracle import export, floats, weight

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These need a GPU, a cluster or a running server, and have tests of their own.
NOT_RUN = ("gpu.md", "serving.md")


def output_of(*args, **options):
    done = python(*args, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_examples(page, folder):
    import paddle

    def network(x):
        return paddle.nn.functional.conv2d(x, weight(floats(8, 3, 3, 3))).mean(axis=[2, 3])

    export(folder / "model_dir", network, floats(1, 3, 224, 224))
    (folder / "page.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    output_of("-W", "error::UserWarning:__main__", "page.py", cwd=folder)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text() and page.name not in NOT_RUN], ids=str
)
def test_the_code_on_a_page_runs(page, tmp_path):
    run_examples(page.read_text(), tmp_path)


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def test_the_operator_table_is_current():
    assert (ROOT / "docs" / "operators.md").read_text() == table() + "\n"


def test_the_migration_page_files_every_config_method_rightly():
    rows = re.findall(
        r"^\| (Takes effect|Hint|Only Paddle|Getter) \|(.*)$",
        (ROOT / "docs" / "migration.md").read_text(),
        re.MULTILINE,
    )
    listed = {name: kind for kind, names in rows for name in re.findall(r"`(\w+)`", names)}
    titles = {"hint": "Hint", "paddle": "Only Paddle", "getter": "Getter"}
    from paddle.inference import Config

    for name in (name for name in dir(Config) if name[0].islower()):
        kind = titles.get(getattr(getattr(AnalysisConfig, name), "kind", ""))
        assert listed[name] == kind if kind else listed[name] in ("Takes effect", "Getter"), name


def test_worker_threads(convnet):
    assert output_of(ROOT / "examples" / "worker_threads.py", convnet).splitlines() == [
        f"[{n}, 4]" for n in range(1, 9)
    ]


def test_streaming_decoder():
    assert re.fullmatch(r"onnxruntime \[(\d, ){11}\d\]\n", output_of(ROOT / "examples" / "streaming_decoder.py"))


def test_ocr(tmp_path):
    page, lines = Image.new("RGB", (480, 160), "white"), ["Invoice 2041", "Total 385"]
    for index, line in enumerate(lines):
        ImageDraw.Draw(page).text((30, 24 + 64 * index), line, "black", ImageFont.load_default(32))
    page.save(tmp_path / "page.png")
    keys = shutil.copy(trained("rec").parents[1] / "ch_ppocr_rec" / "ppocr_keys_v1.txt", tmp_path)
    text = output_of(ROOT / "examples" / "ocr.py", tmp_path / "page.png", trained("det"), trained("rec"), keys)
    assert text.replace(" ", "").split() == [line.replace(" ", "") for line in lines]
