"""Users' own Paddle operators, with both libraries compiled here."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import paddle
import pytest

from predictor import AnalysisConfig, ConversionError, FallbackWarning, UncheckedWarning, create_predictor
from tests.models import load, script
from tests.oracle import floats

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
X = floats(3, 4)
HERE = Path(__file__).parent


def compile_library(source, target, *flags):
    subprocess.run(["g++", "-std=c++17", "-shared", "-fPIC", "-w", HERE / source, "-o", target, *flags], check=True)
    return target


@pytest.fixture(scope="module")
def custom(tmp_path_factory):
    """(model folder, Paddle library) for y = sin(x * x * 1.5), where the inner part is custom."""
    folder = tmp_path_factory.mktemp("custom")
    root = Path(paddle.__file__).parent
    flags = [f"-I{root}/include", f"-I{root}/include/third_party", f"-L{root}/base", "-l:libpaddle.so"]
    library = compile_library("paddle_square.cc", folder / "paddle_square.so", *flags, f"-Wl,-rpath,{root}/base")
    code = """
        import sys, paddle
        paddle.utils.cpp_extension.load_op_meta_info_and_register_op(sys.argv[1])
        paddle.enable_static()
        x = paddle.static.data("x", [-1, 4])
        (y,) = paddle._C_ops._run_custom_op("scaled_square", x, 1.5)
        paddle.static.save_inference_model(sys.argv[2], [x], [paddle.sin(y)], paddle.static.Executor())
    """
    script(code, library, folder / "model" / "inference")
    return folder / "model", library


def scaled_square(g, x, *, factor):
    return x * x * factor


def test_without_help_it_is_named_and_runs_on_paddle(custom):
    config = AnalysisConfig(custom[0])
    config.register_paddle_ops_library(custom[1])
    with pytest.warns(FallbackWarning, match="scaled_square.*register_lowering"):
        np.testing.assert_allclose(create_predictor(config).run([X])[0], np.sin(X * X * 1.5), atol=1e-5)


def test_a_users_lowering_is_verified_when_paddle_has_the_library(custom):
    lowered, known = ("register_lowering", "scaled_square", scaled_square), ("register_paddle_ops_library", custom[1])
    with pytest.warns(UncheckedWarning):
        model = load(custom[0], lowered)
    np.testing.assert_allclose(model.run([X])[0], np.sin(X * X * 1.5), atol=1e-5)
    assert model.report.verification.status == "skipped"
    assert load(custom[0], lowered, known).report.verification.status == "verified"
    with pytest.raises(ConversionError, match="first divergence: custom_op.scaled_square"):
        load(custom[0], ("register_lowering", "scaled_square", lambda g, x: x * x), known)


def test_a_node_of_an_ort_library_whose_content_is_in_the_cache_key(custom, tmp_path):
    calls = [("map_custom_op", "scaled_square", "ScaledSquare", "example", ["factor"])]
    calls += [("register_paddle_ops_library", custom[1])]
    right = compile_library("ort_square.cc", tmp_path / "right.so", "-DOFFSET=0")
    model = load(custom[0], *calls, ("register_custom_ops_library", right))
    np.testing.assert_allclose(model.run([X])[0], np.sin(X * X * 1.5), atol=1e-5)
    assert model.report.verification.status == "verified"
    compile_library("ort_square.cc", tmp_path / "wrong.so", "-DOFFSET=1").replace(right)
    with pytest.raises(ConversionError, match="different answer"):
        load(custom[0], *calls, ("register_custom_ops_library", right))
