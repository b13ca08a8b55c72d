"""No client, and no passing fault, may stop the server or make it hold memory without bound."""

import asyncio
import contextlib
import errno
import functools
import gzip
import json
import socket
import tracemalloc

import numpy as np
import psutil
import pytest

pytest.importorskip("prometheus_client")
from predictor import AnalysisConfig
from predictor.engines.onnx_runtime import OrtEngine
from predictor.serving import budget, http_codec, rpc_codec, scheduler, served
from predictor.serving.budget import Budget, Hold
from predictor.serving.calls import Call
from predictor.serving.protocol import Limits, RequestError
from predictor.serving.repository import ModelEntry
from predictor.serving.telemetry import Metrics, ModelMetrics
from tests.models import dense_answer, eventually, onnx_model
from tests.oracle import floats
from tests.predictor.serving.clients import Client, call, infer, metric, request

X = floats(2, 4)
POST = b"POST /v2/models/dense/infer HTTP/1.1\r\nHost: x\r\n"


@pytest.fixture(scope="module")
def strict(start_server, dense):
    """Has 64 connections, and little patience."""
    with start_server(f"dense={dense}", "--timeout", 2, files=128) as server:
        yield server


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:

        def connect(server, data=b""):
            host, port = server.http.split(":")
            (connection := stack.enter_context(socket.create_connection((host, int(port)), 30))).sendall(data)
            return connection

        yield connect


def answers(server):
    return np.allclose(infer(server, "dense", x0=X), dense_answer(X), atol=1e-5)


held = functools.partial(metric, name="paddle_ort_held_bytes")


@pytest.mark.parametrize("headers", [b"X: " + b"a" * 9000 + b"\r\n", b"X: a\r\n" * 100], ids=["long", "many"])
def test_headers_are_limited(server, connect, headers):
    assert b" 431 " in connect(server, POST + headers).recv(100)


@pytest.mark.parametrize("data", [b"", POST, POST + b"Transfer-Encoding: chunked\r\n\r\n"], ids=["", "head", "body"])
def test_silent_connections_give_way(strict, connect, data):
    first, *_ = [connect(strict, data) for _ in range(150)]
    assert answers(strict)
    with contextlib.suppress(ConnectionError):
        assert first.recv(12) in (b"", b"HTTP/1.1 408")


def test_a_body_is_counted_as_it_arrives_and_has_a_deadline(server, strict, connect):
    slow = POST + b"Content-Length: 1000000\r\n\r\n" + bytes(1000)
    connection = connect(server, slow)
    assert eventually(lambda: held(server) == 1000)
    connection.close()
    assert eventually(lambda: held(server) == 0)
    assert connect(strict, slow).recv(12) == b"HTTP/1.1 408"


def test_an_unread_response_is_counted_and_dropped(strict, connect):
    x = np.zeros((30_000, 4), "f")
    tensor = {"name": "x0", "datatype": "FP32", "shape": x.shape, "parameters": {"binary_data_size": x.nbytes}}
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    sizes = b"Content-Length: %d\r\nInference-Header-Content-Length: %d\r\n\r\n" % (len(head) + x.nbytes, len(head))
    connection = connect(strict, POST + sizes + head + x.tobytes())
    assert eventually(lambda: held(strict) > 36e6)
    assert eventually(lambda: held(strict) == 0)
    with contextlib.suppress(ConnectionError):
        assert sum(map(len, iter(lambda: connection.recv(2**20), b""))) < 36e6


def test_responses_are_limited(server):
    with pytest.raises(Exception, match="response would be past the limit"):
        Client(server, "grpc").infer("dense", {"x0": np.zeros((30_000, 4), "f")})
    status, reply = call(server, "/v2/models/dense/infer", request(x0=np.ones((20_000, 4), "f")))  # Only as text.
    assert (status, "response would be past the limit" in reply["error"]) == (413, True)


def test_silent_grpc_calls_shut_out_nobody_and_end(strict):
    import queue

    import grpc

    nothing = queue.SimpleQueue()
    with grpc.insecure_channel(strict.grpc) as channel:
        method = channel.stream_unary("/inference.GRPCInferenceService/ModelInfer")
        silent = [method.future(iter(nothing.get, None)) for _ in range(300)]
        assert Client(strict, "grpc").infer("dense", {"x0": X}).as_numpy("fetch_name_0").shape == (2, 300)
        assert {future.exception(30).code() for future in silent} == {grpc.StatusCode.CANCELLED}
    for _ in silent:
        nothing.put(None)


def test_an_unread_grpc_response_is_counted_and_dropped(strict):
    import grpc
    from tritonclient.grpc import service_pb2

    x = np.zeros((30_000, 4), "f")
    tensor = {"name": "x0", "datatype": "FP32", "shape": x.shape}
    message = service_pb2.ModelInferRequest(model_name="dense", inputs=[tensor], raw_input_contents=[x.tobytes()])
    with grpc.insecure_channel(strict.grpc, [("grpc.max_receive_message_length", -1)]) as channel:
        unread = channel.unary_stream("/inference.GRPCInferenceService/ModelInfer")(message.SerializeToString())
        assert eventually(lambda: held(strict) > 36e6)
        assert eventually(lambda: held(strict) == 0)
        with pytest.raises(grpc.RpcError, match="CANCELLED"):
            next(unread)


def test_a_small_body_that_inflates_takes_little_memory(strict):
    process = psutil.Process(strict.process.pid)
    before = process.memory_info().rss
    bomb = gzip.compress(b"[" + b"[]," * 10_000_000 + b"[]]", 1)
    assert call(strict, "/v2/models/dense/infer", bomb, {"Content-Encoding": "gzip"})[0] in (408, 413, 504)
    assert process.memory_info().rss < before + 150e6


@pytest.mark.parametrize("data", [b"\x2a\x00" * 200_000, b"\x2a\x84\x80\x20\x1a\x80\x80\x20" + bytes(2**19)])
def test_a_grpc_message_that_would_swell_is_not_parsed(data):
    """Many empty inputs, and one long shape."""
    with pytest.raises(RequestError, match="too many"):
        rpc_codec.parse("ModelInferRequest", data, Limits(body_bytes=2**20))


def parsed(data, shape):
    body = b'{"inputs": [{"data" :\n%s, "name": "x", "datatype": "FP32", "shape": %a}]}' % (data.encode(), shape)
    return http_codec.parse(body, len(body)).inputs[0].array()


def test_long_json_arrays_are_read_in_pieces():
    x = floats(50, 40, 30)
    for text in (json.dumps(x.ravel().tolist()), json.dumps(x.tolist(), indent=1)):
        np.testing.assert_array_equal(parsed(text, [50, 40, 30]), x)
    for wrong, cause in {
        json.dumps(x.reshape(40, 50, 30).tolist()): "nor nested",
        json.dumps(x.ravel().tolist()[1:]): "60000 values",
        json.dumps([*x.ravel().tolist()[1:], True]): "holds a bool",
    }.items():
        with pytest.raises(RequestError, match=cause):
            parsed(wrong, [50, 40, 30])
    text = "[" + "0.5," * 1_499_999 + "0.5]"
    tracemalloc.start()
    parsed(text, [1_500_000])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * len(text)


def test_when_room_is_short_a_slow_client_gives_way_and_small_requests_pass(monkeypatch):
    shared = Budget(Limits(held_bytes=80 * 2**20))

    async def hold(megabytes, seconds=0):
        with Hold(shared) as own:
            try:
                own.resize(megabytes * 2**20)
                async with own.transfer():
                    await asyncio.sleep(seconds)
            except RequestError as error:
                return error.status

    async def main():
        monkeypatch.setattr(budget, "_SLOW_SECONDS", 100)
        slow = asyncio.create_task(hold(70, 50))
        await asyncio.sleep(0)
        assert [await hold(5), await hold(4)] == [503, None]
        monkeypatch.setattr(budget, "_SLOW_SECONDS", -1)
        assert [await hold(5), await slow, shared.held] == [None, 408, 0]

    asyncio.run(main())


def test_workers_outlive_any_fault_which_is_a_5xx_and_shows_in_readiness(monkeypatch):
    monkeypatch.setattr(scheduler, "IDLE_SECONDS", 0.01)
    config = AnalysisConfig(onnx_model("(float[n, 4] x) => (float[n, 4] y) { y = Neg(x) }"))
    workers = served.load(ModelEntry(model="m", workers=1), lambda _: config, ModelMetrics(Metrics(), "m")).scheduler
    faults, shrinks, compute = [], [], OrtEngine._compute

    def failing(*args):
        if faults:
            raise faults.pop()
        return compute(*args)

    def no_files(*_):
        shrinks.append(1)
        raise OSError(errno.EMFILE, "Too many open files")

    def status(*errors):
        faults[:] = errors
        try:
            return int(np.array_equal(asyncio.run(workers.infer(Call({"x": X}, ("y",), 30)))[0], -X)) * 200
        except RequestError as error:
            return error.status

    monkeypatch.setattr(OrtEngine, "_compute", failing)
    monkeypatch.setattr(OrtEngine, "shrink", no_files)
    errors = [RuntimeError("index out of range"), OSError(), MemoryError(), RuntimeError("CUDA failure 700")]
    assert ([*map(status, errors), status()], workers.problem) == ([400, 500, 503, 500, 200], "")
    assert eventually(lambda: shrinks)
    assert status(*[RuntimeError("index out of range")] * 100_000) == 500  # The warm-up's input fails too.
    assert workers.problem
    faults.clear()
    assert eventually(lambda: not workers.problem)
    assert status() == 200
    workers.retire()
