"""Quick forms of the trials that should not break it."""

import contextlib
import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import tracemalloc
import zipfile

import numpy as np
import onnxruntime as ort
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.endurance import export_stack
from converters import conversion
from converters.graph import packing
from converters.options import ConversionOptions
from converters.paddle_model.opening import open_model
from converters.sources.files import PaddleSource
from converters.sources.finding import find_model
from converters.worker.isolation import isolated
from predictor import ModelError
from tests.models import ROOT, dense_answer, environment, load, python, script
from tests.oracle import floats

X = floats(2, 4)
FUZZ = settings(derandomize=True, deadline=2000, max_examples=300, database=None)


def test_resources_level_off(convnet):
    code = """
        import json, sys, predictor
        from benchmarks.endurance import soak
        print(json.dumps(soak(predictor.create_predictor(predictor.Config(sys.argv[1])), 6000, 6)))
    """
    # One malloc heap: with one for each thread, RSS wanders by 20 MB either way, which would hide a leak.
    wrong, levels = json.loads(script(code, convnet, env={"MALLOC_ARENA_MAX": "1"}))
    assert wrong == 0
    assert levels[-1][1:] == levels[1][1:]
    assert levels[-1][0] <= levels[1][0] + 8


def test_ctrl_c_stops_an_endless_run_and_leaves_the_predictor_usable(counter):
    model = load(counter)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs start with it ignored.
    (backstop := threading.Timer(60, model.cancel)).start()
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        model.run([X, np.array(2**62)])
    assert backstop.is_alive()
    backstop.cancel()
    assert model.run([X, np.array(3)])[0] == 3


def test_a_full_disk_costs_only_the_cache(dense, cache_folder, monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("converters.cache.store.zlib.crc32", no_space)  # Midway through writing an entry.
    np.testing.assert_allclose(load(dense).run([X])[0], dense_answer(X), atol=1e-5)
    assert not list((cache_folder / "models").iterdir())


def test_files_replaced_while_loading_do_not_poison_the_cache(dense, cache_folder, tmp_path):
    params = shutil.copytree(dense, tmp_path / "model") / "inference.pdiparams"
    other = params.read_bytes()[:-4] + np.float32(99).tobytes()
    with client_sees_change(params, other):
        load(params.parent)
    np.testing.assert_allclose(load(dense).run([X])[0], dense_answer(X), atol=1e-5)


@contextlib.contextmanager
def client_sees_change(path, data):
    """Replaces the file after it was hashed and before the worker reads it."""
    convert = conversion._convert
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(conversion, "_convert", lambda *args: (path.write_bytes(data), convert(*args))[1])
        yield


@FUZZ
@given(
    st.booleans(),
    st.booleans(),
    st.lists(st.tuples(st.floats(0, 1), st.binary(max_size=9), st.integers(0, 9)), min_size=1, max_size=3),
)
def test_damaged_files_open_or_are_refused_within_their_own_size(dense, legacy_dense, is_legacy, in_program, edits):
    source = find_model(legacy_dense if is_legacy else dense)
    files = [bytearray(source.params.read_bytes()), bytearray(source.read_program())]
    for place, new, removed in edits:
        start = int(place * (len(files[1]) if in_program else 40))  # The first header, for the weights.
        files[in_program][start : start + removed] = new
    tracemalloc.start()
    try:
        with contextlib.suppress(ModelError), open_model(PaddleSource(bytes(files[1]), bytes(files[0]))) as model:
            model.signature()
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_work_grows_in_proportion_to_the_operators(tmp_path):
    """Counted in calls, since tests are never timed."""
    from converters.stages.converting import convert_source

    def calls(layers):
        isolated(export_stack, tmp_path / str(layers), layers, 4)
        count = [0]
        sys.setprofile(lambda *_: count.__setitem__(0, count[0] + 1))
        try:
            assert convert_source(find_model(tmp_path / str(layers)), ConversionOptions("cpu")).report
        finally:
            sys.setprofile(None)
        return count[0]

    assert calls(200) < 11 * calls(20)


def test_a_model_past_the_protobuf_limit_is_written_with_external_data(dense, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "MAX_PROTOBUF_BYTES", 1000)
    paths = packing.save_job(None, conversion.convert(find_model(dense), ConversionOptions()), tmp_path / "m.onnx")
    assert [path.name for path in paths] == ["m.onnx.data", "m.onnx"]
    np.testing.assert_allclose(load(tmp_path).run([X])[0], dense_answer(X), atol=1e-5)


def test_no_connection_is_attempted(dense, cache_folder):
    """In an empty network namespace every attempt fails for want of a route, and the kernel counts those."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode:
        pytest.skip("cannot make a network namespace")
    code = """
import pathlib, socket, sys, time, numpy, predictor
def attempts():
    names, values = (line.split() for line in pathlib.Path("/proc/net/snmp").read_text().splitlines()[:2])
    return values[names.index("OutNoRoutes")]
predictor.create_predictor(predictor.Config(sys.argv[1])).run([numpy.ones((1, 4), "f")])
time.sleep(1)
print(attempts(), socket.socket().connect_ex(("127.0.0.1", 9)) and attempts())"""
    done = subprocess.run(
        ["unshare", "-n", sys.executable, "-c", code, dense], capture_output=True, text=True, env=environment()
    )
    assert done.stdout.split() == ["0", "1"], done.stderr


def test_a_slim_deployment_needs_only_numpy_and_onnx_runtime(dense, tmp_path):
    packing.save_job(None, conversion.convert(find_model(dense), ConversionOptions()), tmp_path / "m.onnx")
    (site := tmp_path / "site").mkdir()
    for module in (np, ort):
        folder = type(site)(module.__file__).parent
        for path in folder.parent.glob(f"{folder.name}*"):
            (site / path.name).symlink_to(path)
    code = """import sys, numpy, predictor
model = predictor.create_predictor(predictor.Config(sys.argv[1]))
print(round(float(model.clone().run([numpy.ones((1, 4), "f")])[0].sum()), 1), model.try_shrink_memory(0) >= 0)"""
    done = python(
        "-S", "-c", code, tmp_path / "m.onnx", env={"PYTHONPATH": f"{ROOT}{os.pathsep}{site}", "PADDLE_ORT_CACHE": ""}
    )
    assert done.stdout == f"{dense_answer(np.ones(4)).sum():.1f} True\n", done.stderr


def test_the_wheel_holds_every_source_file(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "__pycache__", "*.egg-info")
    copy = shutil.copytree(ROOT, tmp_path / "copy", ignore=ignored)
    built = python("-m", "pip", "wheel", "--no-deps", "--quiet", "-w", tmp_path, copy)
    assert built.returncode == 0, built.stderr
    names = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    sources = [
        path for package in ("predictor", "converters") for path in (copy / package).rglob("*") if path.is_file()
    ]
    assert {str(path.relative_to(copy)) for path in sources} <= names
    assert any(name.endswith("LICENSE") for name in names)
