"""A server on loopback under good, slow, huge and malformed requests at once, with loads and unloads.

python -m benchmarks.soak [--seconds 600]

Exits with 1 on a wrong answer, a good request that fails, growing memory, or a health check past 0.2 s.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import gzip
import http.client
import itertools
import json
import multiprocessing
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import grpc
import numpy as np
import onnx
import psutil
from tritonclient.grpc import service_pb2

from benchmarks import models, reporting
from predictor import AnalysisConfig, create_predictor

TIMEOUT, HEALTH_SECONDS, GROWTH_MB, MOST_REQUESTS = 8, 0.2, 64, 200_000
GRPC_INFER = "/inference.GRPCInferenceService/ModelInfer"
HANDLER = """
import pathlib, numpy, predictor

def create():
    model = predictor.create_predictor(predictor.AnalysisConfig(pathlib.Path(__file__).parents[1] / "rec"))
    return lambda data: model.run([numpy.frombuffer(data, "f").reshape(1, 3, 48, -1)])[0].max(axis=-1)[0]
"""
Message = tuple[bytes, dict[str, str]]  # A body and its headers.


def binary(x: np.ndarray) -> Message:
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape, "parameters": {"binary_data_size": x.nbytes}}
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    return head + x.tobytes(), {"Inference-Header-Content-Length": str(len(head))}


def as_json(shape: tuple[int, ...], data: str) -> Message:
    return f'{{"inputs": [{{"name": "x", "datatype": "FP32", "shape": {list(shape)}, "data": {data}}}]}}'.encode(), {}


def zipped(message: Message) -> Message:
    return gzip.compress(message[0], 1), message[1] | {"Content-Encoding": "gzip"}


def for_grpc(model: str, x: np.ndarray) -> bytes:
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape}
    request = service_pb2.ModelInferRequest(model_name=model, inputs=[tensor], raw_input_contents=[x.tobytes()])
    return request.SerializeToString()


def head_of(model: str, headers: dict[str, object]) -> bytes:
    lines = [f"POST /v2/models/{model}/infer HTTP/1.1", "Host: x", *(f"{k}: {v}" for k, v in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode()


def fetch(port: int, path: str, message: Message | None = None) -> tuple[int, bytes]:
    body, headers = message or (None, {})
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10 * TIMEOUT)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        return response.status, response.read()


class Clients:
    """Each kind of client is a generator of (what it did, whether the server did right)."""

    def __init__(self, port: int, grpc_port: int, rec: Path) -> None:
        self.port, self.grpc_target = port, f"127.0.0.1:{grpc_port}"
        self.lines = list(np.random.default_rng(0).random((4, 1, 3, 48, 96), "f"))
        with create_predictor(AnalysisConfig(rec)) as local:
            self.answers = [local.run([x])[0] for x in self.lines]

    def infer(self, model: str, message: Message) -> tuple[int, bytes]:
        return fetch(self.port, f"/v2/models/{model}/infer", message)

    def channel(self) -> grpc.Channel:
        options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
        return grpc.insecure_channel(self.grpc_target, [*options, ("grpc.enable_http_proxy", 0)])

    def good(self) -> Iterator[tuple[str, bool]]:
        with self.channel() as channel:
            for x, answer in itertools.cycle(zip(self.lines, self.answers)):
                for name, message in {"binary": binary(x), "gzip": zipped(binary(x))}.items():
                    status, body = self.infer("rec", message)
                    yield name, status == 200 and _close(np.frombuffer(body[-answer.nbytes :], "f"), answer)
                status, body = self.infer("rec", as_json(x.shape, json.dumps(x.tolist())))
                yield "JSON", status == 200 and _close(json.loads(body)["outputs"][0]["data"], answer)
                status, body = fetch(self.port, "/v2/models/best/call", (x.tobytes(), {}))
                yield "handler", status == 200 and _close(json.loads(body), answer.max(axis=-1))
                reply = service_pb2.ModelInferResponse.FromString(channel.unary_unary(GRPC_INFER)(for_grpc("rec", x)))
                yield "gRPC", _close(np.frombuffer(reply.raw_output_contents[0], "f"), answer)

    def managing(self) -> Iterator[tuple[str, bool]]:
        message, answer = binary(self.lines[0]), self.answers[0]
        for action, expected in itertools.cycle([("unload", 404), ("load", 200)]):
            done = fetch(self.port, f"/v2/repository/models/spare/{action}", (b"", {}))[0]
            status, body = self.infer("spare", message)
            is_right = status != 200 or _close(np.frombuffer(body[-answer.nbytes :], "f"), answer)
            yield action, (done, status) == (200, expected) and is_right
            time.sleep(1)

    def malformed(self) -> Iterator[tuple[str, bool]]:
        rng, (body, headers) = np.random.default_rng(1), binary(self.lines[0])
        with self.channel() as channel:
            while True:
                for message in (
                    (body[: rng.integers(1, len(body))], headers),
                    (rng.bytes(1000), {"Content-Encoding": "gzip"}),
                    (b'{"inputs":[{"name":' + b"[" * 1000 + b"]" * 1000 + b"}]}", {}),
                    as_json((2**40, 3, 48, 8), "[]"),
                    binary(np.zeros((1, 3, 48), "f")),
                    (body, {f"X-{n}": "a" for n in range(100)} | headers),
                ):
                    with contextlib.suppress(ConnectionError):  # It may hang up on a bad head before the body is sent.
                        yield "malformed", 400 <= self.infer("rec", message)[0] < 500
                code = channel.unary_unary(GRPC_INFER).future(b"\xff" + rng.bytes(999)).code()
                yield "malformed gRPC", code in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND)
                time.sleep(0.2)

    def huge(self) -> Iterator[tuple[str, bool]]:
        """Each must be answered rightly, or refused."""
        count, refusals = 10_000_000, (408, 413, 503, 504)
        ones = np.ones(count, "f")
        bombs = [zipped((b"[" + b"[]," * 22_000_000 + b"[]]", {})), zipped((bytes(2**28), {}))]
        numbers = zipped(as_json((count,), "[" + "1," * (count - 1) + "1]"))
        messages = {b"\x2a\x00" * 30_000_000: grpc.Compression.Gzip, for_grpc("negate", ones): None}
        with self.channel() as channel:
            while True:
                for bomb in bombs:
                    yield "inflating", self.infer("rec", bomb)[0] in refusals
                status, body = self.infer("negate", numbers)
                yield "huge JSON", status in refusals or body.count(b"-1.0") == count
                status, body = self.infer("negate", binary(ones))
                yield "huge binary", status in refusals or body.endswith((-ones).tobytes())
                for message, compression in messages.items():
                    reply = channel.unary_unary(GRPC_INFER).future(message, compression=compression)
                    is_refused = reply.code().name in ("RESOURCE_EXHAUSTED", "UNAVAILABLE", "DEADLINE_EXCEEDED")
                    yield "huge gRPC", is_refused or reply.result().endswith((-ones).tobytes())
                time.sleep(2)

    def slow(self) -> Iterator[tuple[str, bool]]:
        """Says nothing, half a head, or half a body, or does not read. The server must hang up on each."""
        body, headers = binary(np.ones(5_000_000, "f"))
        whole = head_of("negate", headers | {"Content-Length": len(body)}) + body
        openings = [b"", whole[:40], head_of("rec", {"Transfer-Encoding": "chunked"})] * 50
        while True:
            with contextlib.ExitStack() as stack:
                connections = []
                for opening in [*openings, whole[:-1], whole, whole]:
                    connection = socket.create_connection(("127.0.0.1", self.port), 3 * TIMEOUT)
                    connections.append(stack.enter_context(connection))
                    connection.sendall(opening)
                time.sleep(2 * TIMEOUT)
                for connection in connections:
                    yield "slow", _bytes_until_closed(connection) < len(body) // 2


def _close(got: object, answer: np.ndarray) -> bool:
    return np.size(got) == answer.size and np.allclose(got, answer.ravel(), atol=1e-4)


def _bytes_until_closed(connection: socket.socket) -> int:
    size = 0
    with contextlib.suppress(ConnectionError):
        while data := connection.recv(2**20):
            size += len(data)
    return size


def watch(port: int, pid: int, seconds: float) -> list[tuple[float, float, float]]:
    """(time, seconds for a health check, resident MB). In a process of its own, clear of the clients' GIL."""
    samples, start, server = [], time.monotonic(), psutil.Process(pid)
    while (now := time.monotonic()) < start + seconds:
        waited = time.monotonic() - now if fetch(port, "/v2/health/ready")[0] == 200 else np.inf
        samples.append((now - start, waited, server.memory_info().rss / 2**20))
        time.sleep(0.05)
    return samples


@contextlib.contextmanager
def serving(folder: Path, rec: Path) -> Iterator[tuple[psutil.Popen, int, int]]:
    repository, log = folder / "models", folder / "log"
    for name in ("rec", "spare"):
        shutil.copytree(rec, repository / name)
    for name in ("best", "negate"):
        (repository / name).mkdir()
    (repository / "best/handler.py").write_text(HANDLER)
    (repository / "best/settings.toml").write_text('handler = "handler:create"')
    text = '<ir_version: 9, opset_import: ["" : 20]> negate (float[n] x) => (float[n] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(text), repository / "negate/model.onnx")
    options = ["--model-control", "--port", "0", "--timeout", str(TIMEOUT)]
    with log.open("w") as file:
        server = psutil.Popen([sys.executable, "-m", "predictor", "serve", repository, *options], stderr=file)
    try:
        deadline = time.monotonic() + 600
        while '"ready"' not in log.read_text():
            if server.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(log.read_text())
            time.sleep(0.2)
        listening = json.loads(next(line for line in log.read_text().splitlines() if '"listening"' in line))
        yield server, listening["port"], listening["grpc_port"]
    finally:
        server.kill()


def soak(server: psutil.Popen, clients: Clients, seconds: float) -> tuple[np.ndarray, collections.Counter]:
    outcomes: list[tuple[str, bool]] = []
    stop = threading.Event()

    def work(kind: Callable[[], Iterator[tuple[str, bool]]]) -> None:
        try:
            for outcome in itertools.islice(kind(), MOST_REQUESTS):
                outcomes.append(outcome)
                if stop.is_set():
                    return
        except Exception as error:
            outcomes.append((f"{kind.__name__} client ended by {error!r}", False))

    kinds = [clients.good, clients.good, clients.managing, clients.malformed, clients.huge, clients.slow]
    threads = [threading.Thread(target=work, args=(kind,), daemon=True) for kind in kinds]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(watch, (clients.port, server.pid, 0))
        for thread in threads:
            thread.start()
        samples = pool.apply(watch, (clients.port, server.pid, seconds))
    stop.set()
    for thread in threads:
        thread.join()
    return np.array(samples), collections.Counter(outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    seconds, rec = parser.parse_args().seconds, models.folder_of("rec")
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder), rec) as (server, port, grpc_port):
        before = server.memory_info().rss / 2**20
        samples, outcomes = soak(server, Clients(port, grpc_port, rec), seconds)
        time.sleep(5)
        after = server.memory_info().rss / 2**20
        errors = [line for line in Path(folder, "log").read_text().splitlines() if '"level": "error"' in line]
    health, failures = samples[:, 1], {kind: count for (kind, is_right), count in outcomes.items() if not is_right}
    # Huge requests come and go, so growth shows in the floor. The first fifth is for warming up.
    floors = [np.percentile(part, 10) for part in np.array_split(samples[:, 2], 5)]
    rows = [
        ("Right", ", ".join(f"{count} {kind}" for (kind, is_right), count in sorted(outcomes.items()) if is_right)),
        ("Wrong or failed", str(failures or "none")),
        ("Errors in the log", f"{len(errors)} {errors[0][-300:] if errors else ''}"),
        ("Health checks", f"{len(health)}: p99 {np.percentile(health, 99):.3f} s, longest {health.max():.3f} s"),
        ("Memory floor in each fifth", ", ".join(f"{floor:.0f}" for floor in floors) + " MB"),
        ("Memory", f"{before:.0f} MB before, {samples[:, 2].max():.0f} MB at peak, {after:.0f} MB after"),
    ]
    print(reporting.machine())
    print(reporting.markdown([f"{seconds:g} s of mixed requests", "Result"], rows))
    has_grown = floors[-1] > max(floors[1:3]) + GROWTH_MB
    sys.exit(bool(failures or errors or has_grown or health.max() > HEALTH_SECONDS))


if __name__ == "__main__":
    main()
