import os
import shutil
import stat
import subprocess
import sys

import numpy as np
import paddle
import pytest

from converters import conversion
from converters.cache import store
from converters.converted import ConvertedModel
from converters.options import ConversionOptions, Target
from converters.report import ConversionReport
from converters.sources.finding import find_model
from converters.worker import jobs
from predictor import AnalysisConfig, CacheWarning
from tests.models import ROOT, dense_answer, environment, load, script
from tests.oracle import floats

X = floats(2, 4)


def converts(model, *calls):
    """Whether loading the model needed the worker."""
    stages = []
    with jobs.reporting_progress(stages.append):
        np.testing.assert_allclose(load(model, *calls).run([X])[0], dense_answer(X), atol=1e-5)
    return bool(stages)


def only_warning(model):
    with pytest.warns(CacheWarning) as caught:
        assert converts(model)
    (warning,) = caught
    return str(warning.message)


def test_the_key_is_the_content_and_the_options(dense, cache_folder, tmp_path):
    assert converts(dense)
    assert not converts(shutil.copytree(dense, tmp_path / "moved"))
    assert not converts(dense, ("set_cpu_math_library_num_threads", 1))
    assert converts(dense, "disable_rewrites")
    assert converts(dense, "disable_cache")


@pytest.mark.skipif(os.name != "posix", reason="the interpreter is a shell script")
def test_the_key_has_the_versions_of_the_interpreter_that_converts(dense, cache_folder, tmp_path, monkeypatch):
    theirs, ours, python = tmp_path / "theirs", tmp_path / "ours", tmp_path / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{theirs}" exec "{sys.executable}" "$@"\n')
    python.chmod(0o700)
    monkeypatch.setenv("PADDLE_ORT_PYTHON", str(python))
    assert converts(dense)
    (ours / "paddlepaddle-8.0.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(ours)
    assert not converts(dense)
    (theirs / "paddlepaddle-9.0.dist-info").mkdir(parents=True)
    assert only_warning(dense).endswith(f"made with paddlepaddle {paddle.__version__}, and this is 9.0.")


def test_changed_weights_are_not_mistaken_for_the_old(dense, cache_folder, tmp_path):
    params = shutil.copytree(dense, tmp_path / "copy") / "inference.pdiparams"
    before = load(params.parent).run([X])[0]
    times = params.stat()
    params.write_bytes(params.read_bytes()[:-4] + np.float32(99).tobytes())
    os.utime(params, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert not np.allclose(load(params.parent).run([X])[0], before)


def test_it_is_private(dense, cache_folder):
    load(dense)
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in cache_folder.rglob("*")} == {0}


@pytest.mark.parametrize("damage", [lambda d: d[:-50], lambda d: b"", lambda d: d[:2000] + b"\xff" * 4 + d[2004:]])
def test_a_damaged_entry_is_rebuilt(dense, cache_folder, damage):
    load(dense)
    for entry in list(cache_folder.rglob("*.entry")):
        data = damage(entry.read_bytes())
        entry.unlink()
        entry.write_bytes(data)
    assert "is damaged" in only_warning(dense)
    assert not converts(dense)


def test_an_unwritable_cache_only_costs_time(dense, cache_folder):
    cache_folder.write_text("not a folder")
    assert "cannot keep" in only_warning(dense)
    assert converts(dense)


def test_the_least_recently_used_go_first(cache_folder, monkeypatch):
    monkeypatch.setenv("PADDLE_ORT_CACHE_MB", "2.5")
    model = ConvertedModel(ConversionReport(), bytes(2**20))
    for age, key in enumerate("ab"):
        store.store(key, model, key, "portable", {})
        os.utime(cache_folder / "models" / f"{key}.entry", (age, age))
    assert store.load("a")
    store.store("c", model, "c", "portable", {})
    with pytest.raises(OSError, match="PADDLE_ORT_CACHE_MB"):
        store.store("too large", ConvertedModel(ConversionReport(), bytes(3 * 2**20)), "", "portable", {})
    assert {entry.key for entry in store.entries()} == {"a", "c"}


def test_clearing_leaves_other_files_and_live_predictors(dense, cache_folder):
    model = load(dense)
    (cache_folder / "models" / "mine.txt").write_text("keep")
    assert store.clear() > 0
    assert [path.name for path in (cache_folder / "models").iterdir()] == ["mine.txt"]
    np.testing.assert_allclose(model.run([X])[0], dense_answer(X), atol=1e-5)


def test_a_refusal_is_cached_too(unconvertible, cache_folder):
    first = AnalysisConfig(unconvertible).check_convert_to_onnx()
    with jobs.reporting_progress(pytest.fail):
        assert AnalysisConfig(unconvertible).check_convert_to_onnx() == first


def test_eight_processes_on_a_cold_cache_convert_once(dense, cache_folder):
    code = """import sys, numpy, predictor, converters.worker.jobs as c
with c.reporting_progress(lambda stage: print("converted") if stage == "reading the model" else None):
    print(predictor.create_predictor(predictor.Config(sys.argv[1])).run([numpy.ones((1, 4), "f")])[0].sum())"""
    command = [sys.executable, "-c", code, dense]
    children = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment()) for _ in range(8)]
    lines = [line for child in children for line in child.communicate()[0].split()]
    assert lines.count("converted") == 1
    assert [float(line) for line in lines if line != "converted"] == [
        pytest.approx(dense_answer(np.ones(4)).sum(), 1e-4)
    ] * 8


@pytest.mark.skipif(sys.platform != "linux", reason="needs memfd")
def test_a_model_given_as_bytes_never_reaches_the_disk(dense, cache_folder, tmp_path):
    code = """
        import pathlib, sys, predictor, converters.worker.jobs as c
        folder, temporary = map(pathlib.Path, sys.argv[1:])
        seen = []
        def look(stage):
            seen.extend((p.is_symlink(), p.name) for p in temporary.rglob("*") if p.is_symlink() or p.is_file())
        config = predictor.Config(*((folder / f"inference.{end}").read_bytes() for end in ("json", "pdiparams")))
        with c.reporting_progress(look):
            predictor.create_predictor(config)
        print(sorted({is_link for is_link, _ in seen}))
    """
    (temporary := tmp_path / "tmp").mkdir()
    assert script(code, dense, temporary, env={"TMPDIR": str(temporary)}) == "[True]"
    assert not cache_folder.exists()
    assert not list(temporary.iterdir())


def test_the_key_covers_all_of_the_converters_source(tmp_path):
    shutil.copytree(ROOT / "converters", tmp_path / "converters")
    code = "from converters.cache import keys; print(keys.cache_key('', keys.ConversionOptions()))"
    before = script(code, env={"PYTHONPATH": str(tmp_path)}, cwd=tmp_path)
    with (tmp_path / "converters" / "lowerings" / "unary.py").open("a") as file:
        file.write("# An edit.")
    assert script(code, env={"PYTHONPATH": str(tmp_path)}, cwd=tmp_path) != before


def test_another_target_reuses_the_portable_graph(dense, cache_folder):
    load(dense, ("set_graph_optimization_level", "basic"))
    steps = []
    with jobs.reporting_progress(steps.append):
        conversion.convert(find_model(dense), ConversionOptions(), Target("gpu"))
    assert "specialising for gpu" in steps
    assert "reading the model" not in steps
