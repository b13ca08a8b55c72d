"""`cache warm`, and loading from its cache. tests/clients/test_container.py does it in real environments."""

import os
import shutil
import stat
import tarfile
import warnings

import numpy as np
import paddle
import pytest

from converters import conversion, installed
from converters.cache import keys
from converters.options import REPAIRED_FOR_CUDA, ConversionOptions, Target
from converters.runtime.instruction_sets import INSTRUCTION_SETS, best_instruction_set
from converters.sources.finding import find_model
from converters.worker import jobs
from predictor import AnalysisConfig, CacheWarning, ConversionError, create_predictor
from tests.models import dense_answer, load
from tests.oracle import export, floats, weight

pytestmark = pytest.mark.skipif(not INSTRUCTION_SETS["avx2"].runs_here, reason="needs our kernels")
X = floats(2, 4)


@pytest.fixture(scope="module")
def warmed(tmp_path_factory, dense):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PADDLE_ORT_CACHE", str(folder := tmp_path_factory.mktemp("warmed") / "cache"))
        patch.setenv("PADDLE_ORT_KERNELS", "none")  # It limits this environment, and not the cache.
        AnalysisConfig(dense).warm_cache()
    return folder


@pytest.fixture
def cache(warmed, cache_folder):
    return shutil.copytree(warmed, cache_folder)


@pytest.fixture
def go_slim(monkeypatch):
    """Leaves what a runtime-only install has. It has its own NumPy."""

    def strip(without=(), **versions):
        full = keys.installed_versions(None)
        slim = {name: full[name] for name in ("paddle-ort build", "ONNX Runtime")} | {"numpy": "2.99"} | versions
        monkeypatch.setattr(keys, "installed_versions", lambda _: slim)
        monkeypatch.setattr(installed, "_absent", lambda *names: sorted({*names} & {"paddle", "llvmlite", *without}))

    return strip


def kernels_of(model, *calls):
    with jobs.reporting_progress(pytest.fail):
        predictor = load(model, *calls)
    np.testing.assert_allclose(predictor.run([X])[0], dense_answer(X), atol=1e-5)
    kernels = predictor.engine._kernels
    return kernels and kernels.instruction_set


def entries_for(cache, *targets):
    needles = [f'"target": "{target}"'.encode() for target in targets]
    return [path for path in cache.rglob("*.entry") if any(needle in path.read_bytes() for needle in needles)]


@pytest.mark.filterwarnings("error::predictor.CacheWarning")
def test_every_instruction_set_is_there_for_any_user(dense, cache, go_slim, cli):
    assert {entry["target"] for entry in cli("cache", "--json")["entries"]} == {"portable", *INSTRUCTION_SETS}
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (cache, cache / "models", *cache.rglob("*.entry"))}
    assert modes == {0o755, 0o644}
    go_slim()
    for name in (name for name, item in INSTRUCTION_SETS.items() if item.runs_here):
        assert kernels_of(dense, ("set_cpu_kernels", name)) == name


def test_without_its_own_entry_a_processor_takes_a_lower_one_or_is_told(dense, cache, go_slim):
    go_slim()
    for path in entries_for(cache, *list(INSTRUCTION_SETS)[:-1]):
        path.unlink()
    assert kernels_of(dense) == "avx2"
    with pytest.warns(CacheWarning, match="needs llvmlite. Run `paddle-ort cache warm .* --precision int16`"):
        assert kernels_of(dense, ("set_cpu_precision", "int16")) is None


@pytest.mark.parametrize("as_onnx", [False, True])
def test_a_cache_for_the_gpu_serves_tensorrt_and_other_settings(tmp_path, cache_folder, go_slim, cli, as_onnx):
    export(path := tmp_path / "model", paddle.matmul, floats(3, 1, 2, 4), floats(3, 4, 7), dynamic=())
    if as_onnx:
        cli("convert", path, "--output", path := tmp_path / "model.onnx", "--json")
    cli("cache", "warm", path, "--device", "gpu", "--json")
    go_slim(without=["onnx"])
    stage = conversion.specialise_onnx if as_onnx else conversion.convert
    with warnings.catch_warnings(record=True) as caught, jobs.reporting_progress(pytest.fail):
        for target in (Target("gpu", "cuda"), REPAIRED_FOR_CUDA, Target("gpu")):
            assert not caught
            model = stage(find_model(path), ConversionOptions(), target)
            assert model.is_cache_hit and b"Expand" in bytes(model.graph)
    assert model.report.rewrite_failure == "they need onnx" if as_onnx else "warm_cache()" in str(caught[0].message)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.chmod(0o666), "other users can write .*entry"),
        (lambda path: path.parent.chmod(0o775), "other users can write .*models"),
        (lambda path: os.chown(path, 4321, -1), "belongs to user 4321"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "is damaged"),
    ],
)
def test_an_entry_that_cannot_be_used_gives_one_warning(dense, cache, go_slim, spoil, cause):
    if "belongs" in cause and os.getuid():
        pytest.skip("only root can give a file away")
    go_slim()
    for path in cache.rglob("*.entry"):
        spoil(path)
    with pytest.warns(CacheWarning, match=cause) as caught, pytest.raises(ConversionError, match="cache warm"):
        create_predictor(AnalysisConfig(dense))
    assert len(caught) == 1


@pytest.mark.parametrize("name", ["ONNX Runtime", "paddle-ort build", "paddlepaddle"])
def test_a_verdict_is_only_for_the_versions_that_gave_it(dense, cache, go_slim, name):
    go_slim(**{name: "0.1"})
    with pytest.warns(CacheWarning, match=f"made with {name} .*, and this is 0.1"), pytest.raises(ConversionError):
        load(dense)


def test_samples_cannot_be_compared_without_paddle(dense, cache, go_slim):
    go_slim()
    with pytest.warns(CacheWarning, match="keeps its cached verdict"):
        assert kernels_of(dense, ("set_verification_samples", {"x0": X})) == best_instruction_set().name


def test_a_model_with_declared_sizes_runs_at_others_too(tmp_path, cache_folder, cli, go_slim):
    model = export(tmp_path / "fixed", lambda x: x * weight(np.float32([2])) + x, floats(2, 4), dynamic=())
    cli("cache", "warm", model, "--kernels", "avx2")
    go_slim()
    with jobs.reporting_progress(pytest.fail):
        np.testing.assert_allclose(load(model).run([x := floats(3, 5)])[0], x * 3, atol=1e-6)


def test_samples_verify_a_model_that_no_generated_input_suits(tmp_path, cache_folder, cli, go_slim):
    def network(x):
        return (paddle.sin(x) * weight(np.float32([2]))).reshape([0, 47, 59])

    model = export(tmp_path / "picky", network, x := floats(2, 47 * 59), dynamic="all")
    assert "Give real inputs with --samples" in cli("cache", "warm", model, status=1)
    np.save(tmp_path / "x.npy", x)
    for kernels in ("avx2", best := best_instruction_set().name):
        cli("cache", "warm", model, "--kernels", kernels, "--samples", "x.npy")
    go_slim()
    with jobs.reporting_progress(pytest.fail), warnings.catch_warnings(action="error"):
        result = load(model, ("set_cpu_kernels", best)).run([x])[0]
    np.testing.assert_allclose(result, 2 * np.sin(x).reshape(2, 47, 59), atol=1e-6)


def test_an_archive_is_warmed_with_its_files(dense, cache, tmp_path, cli):
    with tarfile.open(archive := tmp_path / "model.tar", "w") as tar:
        tar.add(dense, "model")
    cli("cache", "warm", archive)
    assert all(path.stat().st_mode & stat.S_IROTH for path in (cache / "archives", *cache.glob("archives/**/*")))
    cli("cache", "clear")
    assert not list(cache.glob("archives/*"))


def test_a_private_model_stays_private(dense, cache_folder, tmp_path, cli):
    (shutil.copytree(dense, tmp_path / "mine") / "inference.pdiparams").chmod(0o600)
    assert "Other users cannot read" in cli("cache", "warm", "mine", "--kernels", "avx2")
    assert [stat.S_IMODE(path.stat().st_mode) for path in cache_folder.rglob("*.entry")] == [0o600] * 2


def test_what_would_need_paddle_fails_the_build(unconvertible, dense, cache, cli, monkeypatch):
    assert "cannot run without Paddle" in cli("cache", "warm", unconvertible, status=1)
    assert "must be among" in cli("cache", "warm", dense, "--kernels", "sse", status=2)
    assert "takes no model" in cli("cache", "clear", dense, status=2)
    monkeypatch.setenv("PADDLE_ORT_CACHE_MB", str(entries_for(cache, "avx2")[0].stat().st_size * 1.05 / 2**20))
    entries_for(cache, "avx2")[0].unlink()
    assert "Raise PADDLE_ORT_CACHE_MB" in cli("cache", "warm", dense, "--kernels", "avx2", status=2)
