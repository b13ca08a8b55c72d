"""What users stored or wrote for a released commit keeps working. The files are in tests/released/COMMIT."""

import re
import subprocess

import numpy as np
import pytest

from tests.models import ROOT, load
from tests.oracle import assert_same
from tests.test_documentation import NOT_RUN, run_examples

RELEASES = sorted((ROOT / "tests" / "released").iterdir())


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_stored_models_and_plans_open(release):
    answers = np.load(release / "answers.npz")
    for expected, model, *calls in [
        ("paddle", "model.onnx"),
        ("paddle", "model_dir", ("set_tuning_plan", release / "fp32.json")),
        ("int8", "model_dir", ("set_tuning_plan", release / "int8.json")),
    ]:
        assert_same(load(release / model, *calls).run({"x0": answers["x0"]}), [answers[expected]])


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_the_code_in_its_manual_runs(release, tmp_path):
    def git(*args):
        return subprocess.run(["git", "-C", ROOT, *args], capture_output=True, text=True).stdout

    pages = re.findall(r"[^:\n]+\.md$", git("grep", "-l", "```python", release.name), re.MULTILINE)
    if not pages:
        pytest.skip("needs the repository's history")
    for page in pages:
        if not page.endswith(NOT_RUN):
            run_examples(git("show", f"{release.name}:{page}"), tmp_path)
