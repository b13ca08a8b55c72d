"""The Dockerfile's steps, without Docker: two fresh environments, another user, and read-only mounts."""

import re
import shutil
import tomllib
from pathlib import Path

import pytest

from benchmarks import dockerfile
from benchmarks.dockerfile import Image, log_lines
from benchmarks.pages import draw_page
from converters.runtime.instruction_sets import INSTRUCTION_SETS, best_instruction_set
from tests.models import ROOT, python, trained

MACHINERY = """
import importlib.util, os, tempfile
print(os.getuid(), [name for name in ("paddle", "paddle2onnx", "onnx", "llvmlite") if importlib.util.find_spec(name)])
print(bool(os.statvfs(os.environ["PADDLE_ORT_CACHE"]).f_flag & os.ST_RDONLY), flush=True)
tempfile.gettempdir()
"""


def test_the_runtime_list_asks_for_the_versions_that_a_full_install_does():
    full = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    listed = [line for line in (ROOT / "requirements-runtime.txt").read_text().splitlines() if line[0] != "#"]
    assert set(listed) <= {item.partition(";")[0] for item in full}


@pytest.mark.skipif(not dockerfile.is_possible(), reason="needs root, and mount namespaces")
@pytest.mark.skipif(not INSTRUCTION_SETS["avx2"].runs_here, reason="needs our kernels")
def test_the_image(tmp_path, dense):
    """One test, since building it is slow. It warms two of the instruction sets, for the same reason."""
    trained("det")
    best = best_instruction_set().name
    image = Image(tmp_path, WARM_OPTIONS=f"--kernels {best} --kernels avx2")
    assert 0 < image.runtime_bytes < 200e6

    found = image.run([image.opt / "runtime" / "bin" / "python", "-c", MACHINERY], {})
    assert found.stdout.splitlines() == ["10001 []", "True"]
    assert "No usable temporary directory" in found.stderr

    draw_page(480, 200, seed=1).save(page := tmp_path / "page.png")
    on_paddle = python(ROOT / "examples" / "read_text.py", page).stdout
    assert len(on_paddle.splitlines()) >= 2
    (older := tmp_path / "cpuinfo").write_text(re.sub(r" avx(512|_vnni)\w*", "", Path("/proc/cpuinfo").read_text()))
    for kernels, mounts in ((best, {}), ("avx2", {"/proc/cpuinfo": older})):
        done = image.run([*image.entrypoint, "/page.png"], {"/page.png": page, **mounts})
        assert done.stdout == on_paddle, done.stderr
        assert [(line["cache"], line["kernels"]) for line in log_lines(done.stderr)] == [("hit", kernels)] * 3
        assert "Warning" not in done.stderr

    shutil.copytree(dense, tmp_path / "cold").chmod(0o755)
    code = "from paddle.inference import Config, create_predictor; create_predictor(Config('/cold'))"
    missed = image.run([image.entrypoint[0], "exec", "-c", code], {"/cold": tmp_path / "cold"})
    assert re.search(r"ConversionError: .*Run `paddle-ort cache warm /cold/inference.json`", missed.stderr)
    shutil.rmtree(tmp_path)  # Two gigabytes.
