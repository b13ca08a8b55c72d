import contextlib
import json
import queue
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.models import environment, onnx_model


class Server:
    """A real `paddle-ort serve` process on free ports."""

    def __init__(self, *args, env=None, files=None):
        command = [sys.executable, "-m", "predictor", "serve", *map(str, args), "--port", "0"]
        command = ["sh", "-c", f'ulimit -n {files}; exec "$@"', "sh", *command] if files else command
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment(env))
        self._lines = queue.Queue()
        threading.Thread(
            target=lambda: [*map(self._lines.put, self.process.stderr), self._lines.put("")], daemon=True
        ).start()
        listening = self.wait_for("listening")
        self.http, self.grpc = (f"127.0.0.1:{listening[key]}" for key in ("port", "grpc_port"))

    def wait_for(self, event):
        seen = []
        while line := self._lines.get(timeout=120):
            seen.append(line)
            if line.startswith("{") and (record := json.loads(line))["event"] == event:
                return record
        raise AssertionError(f"no {event!r} in: {''.join(seen)}")


@pytest.fixture(scope="session")
def start_server():
    pytest.importorskip("tritonclient.http")

    @contextlib.contextmanager
    def start(*args, **options):
        server = Server(*args, **options)
        try:
            server.wait_for("ready")
            yield server
        finally:
            server.process.kill()
            server.process.wait()

    return start


@pytest.fixture(scope="session")
def server(start_server, dense, legacy_dense, counter, two_inputs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    (folder / "echo.onnx").write_bytes(onnx_model("(string[n] x) => (string[n] y) { y = StringConcat(x, x) }"))
    models = [f"dense={dense}", f"dense:2={legacy_dense}", f"counter={counter}", f"pair={two_inputs}", f"echo={folder}"]
    models += [f"sums={Path(__file__).with_name('handler.py')}:Sums"]
    limits = ["--max-body-mb", 1, "--max-tensor-mb", 0.5, "--max-response-mb", 30, "--workers", 2, "--threads", 1]
    with start_server(*models, *limits, env={"DENSE": str(dense), "COUNTER": str(counter)}) as running:
        yield running
