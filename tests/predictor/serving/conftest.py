import contextlib
import json
import queue
import subprocess
import sys
import threading

import pytest

from tests.models import environment


class Server:
    """A real `paddle-ort serve` process on free ports."""

    def __init__(self, *args, env=None):
        command = [sys.executable, "-m", "predictor", "serve", *map(str, args), "--port", "0"]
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
    def start(*args, env=None):
        server = Server(*args, env=env)
        try:
            server.wait_for("ready")
            yield server
        finally:
            server.process.kill()
            server.process.wait()

    return start
