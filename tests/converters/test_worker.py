import os
import pkgutil
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import psutil
import pytest

from converters.worker import client, jobs
from predictor import AnalysisConfig, ConversionError
from tests.models import environment, eventually, load, python, script

STAGES = ["starting", "reading the model", "converting operators", "building the graph", "comparing with Paddle"]


def worker_pid():
    with client.shared_worker() as worker:
        return worker.process.pid


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_it_is_reused_even_after_the_thread_that_started_it_ends(dense, two_inputs):
    client.stop_shared_worker()
    thread = threading.Thread(target=load, args=(dense, "disable_cache"))
    thread.start()
    thread.join()
    first = worker_pid()
    load(two_inputs, "disable_cache")
    assert worker_pid() == first


def test_it_exits_when_idle(dense, monkeypatch):
    load(dense, "disable_cache")
    monkeypatch.setattr(client, "IDLE_SECONDS", 0.1)
    pid = worker_pid()
    assert eventually(lambda: not psutil.pid_exists(pid))


def test_an_abort_becomes_an_exception(dense):
    with pytest.raises(ConversionError, match="SIGABRT while building the graph"):
        load(dense, ("register_lowering", "matmul", lambda *_: os.abort()))
    assert load(dense, "disable_cache").backend == "onnxruntime"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_handler_can_turn_a_crash_into_a_hang(dense):
    load(dense, "disable_cache")
    caught = int(re.findall(r"SigCgt:\s*(\w+)", Path(f"/proc/{worker_pid()}/status").read_text())[0], 16)
    assert [number for number in (signal.SIGABRT, signal.SIGSEGV) if caught >> (number - 1) & 1] == []


def test_a_hang_meets_the_time_limit(dense):
    load(dense, "disable_cache")
    with pytest.raises(ConversionError, match="time limit of 2 s"):
        load(dense, ("register_lowering", "matmul", lambda *_: time.sleep(600)), ("set_conversion_timeout", 2))


def test_an_abort_in_paddle2onnx_is_pinned_on_its_operator(unconvertible):
    config = AnalysisConfig(unconvertible)
    config.settings.conversion.lowerings = {"eigh": None}
    (blocker,) = config.check_convert_to_onnx().blockers
    assert (blocker.operator, blocker.reason[:11]) == ("pd_op.eigh", "paddle2onnx")


@pytest.mark.parametrize("stage", STAGES[1:])
def test_killed_at_any_stage_it_leaves_no_entry(stage, convnet, cache_folder):
    pid = worker_pid()
    with (
        jobs.reporting_progress(lambda now: now == stage and os.killpg(pid, signal.SIGKILL)),
        pytest.raises(ConversionError, match="SIGKILL"),
    ):
        load(convnet)
    assert not list(cache_folder.rglob("*.entry"))


def test_ctrl_c_stops_it_and_the_next_model_gets_its_own_answer(convnet, dense):
    def interrupt(stage):
        if stage == "converting operators":
            raise KeyboardInterrupt

    pid = worker_pid()
    with jobs.reporting_progress(interrupt), pytest.raises(KeyboardInterrupt):
        load(convnet, "disable_cache")
    assert is_gone(pid)
    assert load(dense, "disable_cache").get_input_tensor_shape() == {"x0": [-1, 4]}


def test_it_never_outlives_its_parent(dense):
    code = """
        import sys, time, predictor, converters.worker.jobs as c
        config = predictor.Config(sys.argv[1])
        config.register_lowering("matmul", lambda *_: time.sleep(600))
        with c.reporting_progress(lambda stage: print(stage, flush=True)):
            predictor.create_predictor(config)
    """
    command = [sys.executable, "-c", textwrap.dedent(code), dense]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True, env=environment()) as parent:
        assert any("building" in line for line in parent.stdout)
        family = parent.children(recursive=True)
        parent.kill()
    assert len(family) == 2
    assert eventually(lambda: all(is_gone(process.pid) for process in family))


def test_a_bare_script_among_shadowing_modules_prints_nothing(dense, cache_folder, tmp_path):
    for name in ("paddle", "onnx", "paddle2onnx", "onnx_ir", "sitecustomize"):
        (tmp_path / f"{name}.py").write_text("import sys; assert 'worker' not in sys.orig_argv[2]; ")
    (tmp_path / "app.py").write_text(
        "import sys, predictor\nc = predictor.Config(sys.argv[1]); c.disable_fallback()\n"
        "print(predictor.create_predictor(c).backend, 'paddle' in sys.modules)"
    )
    path = os.pathsep.join([environment()["PYTHONPATH"], str(tmp_path), "."])
    done = python("app.py", dense, cwd=tmp_path, env={"PYTHONPATH": path})
    assert (done.stdout, done.stderr) == ("onnxruntime False\n", "")


def test_verbose_conversion_shows_what_paddle2onnx_prints(two_inputs, capfd):
    load(two_inputs, "disable_cache")
    assert capfd.readouterr() == ("", "")
    load(two_inputs, "disable_cache", "enable_verbose_conversion")
    assert "Paddle2ONNX" in capfd.readouterr().err


def test_a_warm_start_imports_no_converter(dense):
    load(dense)
    code = """
        import sys, predictor
        predictor.create_predictor(predictor.Config(sys.argv[1]))
        print([m for m in ("paddle", "paddle2onnx", "onnx", "onnx_ir", "filelock", "typer") if m in sys.modules])
    """
    assert script(code, dense) == "[]"


def test_an_interpreter_that_cannot_convert_says_so(dense, cache_folder, tmp_path):
    python("-m", "venv", "--without-pip", tmp_path)
    with pytest.raises(ConversionError, match=r"lacks a package.*PADDLE_ORT_PYTHON"):
        load(dense, ("set_conversion_python", tmp_path / "bin" / "python"))
    assert load(dense, ("set_conversion_python", sys.executable)).backend == "onnxruntime"


@pytest.mark.parametrize("job", jobs.Job)
def test_every_job_names_a_function(job):
    assert callable(pkgutil.resolve_name(job.value))


def test_specialising_needs_no_paddle():
    assert script("import sys, converters.stages.specialising; print('paddle' in sys.modules)") == "False"


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_slow_load_says_so_only_on_a_terminal(is_terminal, dense, cache_folder, monkeypatch, capsys):
    monkeypatch.setattr(jobs, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    load(dense)
    assert ("converting the model" in capsys.readouterr().err) == is_terminal
    load(dense)
    assert not capsys.readouterr().err
