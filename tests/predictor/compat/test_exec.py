import http.client
import signal
import socket
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from tests.models import dense_answer, environment, python, script

CLIENT = """
import sys
import numpy as np
import paddle
from paddle.inference import Config, create_predictor

def infer(folder):
    paddle.enable_static()
    config = Config(folder)
    if paddle.device.is_compiled_with_cuda() or paddle.device.cuda.device_count() or paddle.is_compiled_with_rocm():
        config.enable_use_gpu(100, 0)
    model = create_predictor(config)
    return model.backend, round(float(model.run([np.ones((1, 4), "f")])[0].sum()), 1), "paddle.base" in sys.modules
"""
ANSWER = str(("onnxruntime", round(float(dense_answer(np.ones(4)).sum()), 1), False))


@pytest.fixture
def execute(tmp_path):
    def run(code, *args, module=False, succeeds=True):
        (tmp_path / "app.py").write_text(code if code.startswith(CLIENT) else textwrap.dedent(code))
        target = ["-m", "app"] if module else ["app.py"]
        done = python("-P", "-m", "predictor", "exec", *target, *args, cwd=tmp_path)
        assert not succeeds or done.returncode == 0, done.stderr
        return done.stdout.strip() if succeeds else done

    return run


@pytest.mark.parametrize("module", [False, True])
def test_arguments_are_as_under_python(execute, tmp_path, module):
    args = ["--help", "--", "-m", "a b", "--json"]
    ours = execute("import sys; print(__name__, sys.argv, sys.path[0])", *args, module=module)
    assert ours == python(*(["-m", "app"] if module else ["app.py"]), *args, cwd=tmp_path).stdout.strip()


def test_exit_status_and_signals(execute, tmp_path):
    assert execute("raise SystemExit(7)", succeeds=False).returncode == 7
    (tmp_path / "wait.py").write_text("import time; print(flush=True); time.sleep(60)")
    command = [sys.executable, "-m", "predictor", "exec", tmp_path / "wait.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment()) as process:
        process.stdout.readline()
        process.terminate()
    assert process.returncode == -signal.SIGTERM


@pytest.mark.parametrize("first", ["import predictor, converters", ""])
def test_a_script_keeps_its_own_modules_on_a_cold_cache(execute, dense, cache_folder, tmp_path, first):
    for name in ("predictor", "converters"):
        (tmp_path / f"{name}.py").write_text("MINE = True")
    (tmp_path / "client.py").write_text(CLIENT)
    code = f"""
        {first}
        import client, pickle, sys
        print(client.infer(sys.argv[1]))
        import predictor, converters
        assert predictor.MINE and converters.MINE
        assert pickle.loads(pickle.dumps(client.Config(sys.argv[1]))).model_dir() == sys.argv[1]
    """
    assert execute(code, dense) == ANSWER


def test_importing_predictor_gives_the_same_classes(execute):
    code = "import paddle.inference as a, predictor.config.analysis_config as b; print(a.Config is b.AnalysisConfig)"
    assert execute(code) == "True"


@pytest.mark.parametrize(
    "reach",
    ["paddle.zeros", "import paddle.nn.functional", "from paddle.io import Dataset", "paddle.device.set_device('cpu')"],
)
def test_the_rest_of_paddle_loads_on_demand(execute, reach):
    code = f"""
        import sys, paddle
        assert paddle.__version__[0] == "3" and "paddle.base" not in sys.modules
        {reach}
        assert "paddle.base" in sys.modules
        from paddle import inference, nn
        assert sys.modules["paddle.nn"] is nn and nn.functional is sys.modules["paddle.nn.functional"]
        positive = nn.functional.relu(paddle.to_tensor([-1.0, 2.0]))
        print(positive.tolist(), inference.Config.__name__, inference.__version__)
    """
    assert execute(code).startswith("[0.0, 2.0] AnalysisConfig 0.")


def test_questions_about_cuda_get_our_answer(execute):
    code = """
        import paddle, predictor.engines.gpu.driver
        predictor.engines.gpu.driver.usable_devices = lambda: 2
        for _ in range(2):
            print(paddle.is_compiled_with_cuda(), paddle.get_device(), paddle.device.cuda.device_count(), end=" ")
            paddle.ones([1]) + 1  # Loads the real one, which must still know that it has no CUDA.
    """
    assert execute(code) == "True gpu:0 2 True gpu:0 2"


@pytest.mark.parametrize("start", ["spawn", "fork", "forkserver"])
def test_worker_processes_get_ours(execute, dense, start):
    code = f"""
if __name__ == "__main__":
    import multiprocessing
    with multiprocessing.get_context({start!r}).Pool(1) as pool:
        print(pool.apply(infer, [sys.argv[1]]))"""
    assert execute(CLIENT + code, dense) == ANSWER


def test_a_users_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.mine = True")
    path = {"PYTHONPATH": f"{tmp_path}:{environment()['PYTHONPATH']}"}
    assert python("-m", "predictor", "exec", "-c", "import sys; print(sys.mine)", env=path).stdout == "True\n"


@pytest.mark.parametrize("before", ["", "import paddle"])
def test_patching_from_inside_a_program(dense, before):
    code = f"{before}\nimport predictor\npredictor.patch_paddle()\npredictor.patch_paddle()\n{CLIENT}\n"
    found = script(code + "print(infer(sys.argv[1]), paddle.inference is predictor)", dense)
    assert found == f"{ANSWER.replace('False', str(bool(before)))} True"


WHO = "import os, sys, paddle.inference as p; print(p.Config.__name__, os.getenv('PADDLE_ORT_THREADS'), sys.argv[1:])"


@pytest.mark.skipif(sys.platform == "win32", reason="has shell scripts")
@pytest.mark.parametrize("command", ["python app.py", "tool", "./start.sh", "manage", "-u app.py"])
def test_it_runs_what_people_type(tmp_path, command):
    (tmp_path / "bin").mkdir()
    (tmp_path / "tool").mkdir()  # A project's package often has its command's name.
    files = {
        "app.py": WHO,
        "bin/tool": f"#!{sys.executable}\n{WHO}",
        "start.sh": '#!/bin/sh\nexec python app.py "$@"',
        "manage": f"#!/some/other/python3\n{WHO}",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    args = ["exec", "--threads", "3", *command.split(), "--threads", "4", "--", "--help"]
    done = python("-m", "predictor", *args, cwd=tmp_path, env={"PATH": f"{tmp_path / 'bin'}:/usr/bin:/bin"})
    assert done.stdout == "AnalysisConfig 3 ['--threads', '4', '--', '--help']\n", done.stderr


def test_another_environment_is_told_that_it_is_not_covered(tmp_path):
    python("-m", "venv", "--without-pip", tmp_path)
    (tmp_path / "paddle.py").touch()
    done = python("-m", "predictor", "exec", tmp_path / "bin" / "python", "-c", "import paddle", cwd=tmp_path)
    assert (done.returncode, done.stderr.count("paddle-ort is not active in")) == (0, 1)


@pytest.mark.parametrize("options", [[], ["--preload"]])
def test_gunicorn(dense, tmp_path, options):
    pytest.importorskip("gunicorn")
    application = f"""
model = create_predictor(Config({str(dense)!r}))
def app(environ, start_response):
    start_response("200 OK", [])
    answer = round(float(model.run([np.ones((1, 4), "f")])[0].sum()), 1)
    return [str((model.backend, answer, "paddle.base" in sys.modules)).encode()]
"""
    (tmp_path / "app.py").write_text(CLIENT + application)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "predictor", "exec", "gunicorn", "-w2", f"-bfd://{listener.fileno()}"]
        how = {"cwd": tmp_path, "env": environment({"HOME": str(tmp_path)}), "pass_fds": [listener.fileno()]}
        with subprocess.Popen([*command, *options, "app:app"], **how) as server:
            try:
                connection = http.client.HTTPConnection(*listener.getsockname(), timeout=120)
                connection.request("GET", "/")
                assert connection.getresponse().read().decode() == ANSWER
            finally:
                server.terminate()
