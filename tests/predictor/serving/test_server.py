"""A real server process, through tritonclient and by hand."""

import gzip
import http.client
import importlib
import json
import re
import shutil
import signal
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import psutil
import pytest

from tests.models import B, W, dense_answer, eventually, onnx_model, python
from tests.oracle import export, floats, weight

X, FOREVER = floats(2, 4), np.array(2**60)


@pytest.fixture(scope="module")
def server(start_server, dense, legacy_dense, counter, two_inputs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    (folder / "echo.onnx").write_bytes(onnx_model("(string[n] x) => (string[n] y) { y = StringConcat(x, x) }"))
    models = [f"dense={dense}", f"dense:2={legacy_dense}", f"counter={counter}", f"pair={two_inputs}"]
    with start_server(*models, f"echo={folder}", "--max-body-mb", 1, "--max-tensor-mb", 0.5, "--workers", 2) as running:
        yield running


def call(server, path, body=None, headers=None, connection=None):
    connection = connection or http.client.HTTPConnection(server.http, timeout=60)
    data = json.dumps(body) if isinstance(body, dict | list) else body
    connection.request("GET" if body is None else "POST", path, data, headers or {})
    response = connection.getresponse()
    text = response.read()
    connection.close()
    return response.status, json.loads(text) if text[:1] == b"{" else text.decode()


def request(**inputs):
    names = {"float32": "FP32", "int64": "INT64"}
    return {
        "inputs": [
            {"name": k, "datatype": names[x.dtype.name], "shape": x.shape, "data": x.ravel().tolist()}
            for k, x in inputs.items()
        ]
    }


def infer(server, model, **inputs):
    status, reply = call(server, f"/v2/models/{model}/infer", request(**inputs))
    return np.reshape(reply["outputs"][0]["data"], reply["outputs"][0]["shape"]) if status == 200 else status


class Client:
    def __init__(self, server, protocol, **options):
        self.api = importlib.import_module(f"tritonclient.{protocol}")
        self.raw = self.api.InferenceServerClient(getattr(server, protocol), **options)

    def infer(self, model, inputs, **options):
        from tritonclient.utils import np_to_triton_dtype

        tensors = [
            self.api.InferInput(k, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
            for k, x in inputs.items()
        ]
        return self.raw.infer(model, tensors, **options)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_tritonclient(server, protocol):
    client = Client(server, protocol)
    as_json = {"as_json": True} if protocol == "grpc" else {}
    assert client.raw.is_server_live() and client.raw.is_server_ready() and client.raw.is_model_ready("dense", "2")
    assert not client.raw.is_model_ready("dense", "3")
    assert client.raw.get_server_metadata(**as_json)["name"] == "paddle-ort"
    metadata = client.raw.get_model_metadata("dense", "1", **as_json)
    assert (metadata["versions"], list(map(int, metadata["inputs"][0]["shape"]))) == (["1", "2"], [-1, 4])
    result = client.infer("dense", {"x0": X}, model_version="1", request_id="r\n1")
    np.testing.assert_allclose(result.as_numpy("fetch_name_0"), dense_answer(X), atol=1e-5)
    assert result.get_response(**as_json)["id"] == "r\n1"
    assert client.infer("dense", {"x0": X[:0]}).get_response(**as_json)["model_version"] == "2"
    result = client.infer("pair", {"x0": X, "x1": X}, outputs=[client.api.InferRequestedOutput("fetch_name_1")])
    assert (result.as_numpy("fetch_name_0"), result.as_numpy("fetch_name_1").tolist()) == (None, (X + X).tolist())
    assert client.infer("echo", {"x": np.array(["文".encode(), b""], object)}).as_numpy("y").tolist() == [
        "文文".encode(),
        b"",
    ]
    with pytest.raises(client.api.InferenceServerException, match="datatype FP32, but the request gives 'FP64'"):
        client.infer("dense", {"x0": X.astype("float64")})


def test_grpc_typed_contents(server):
    import grpc
    from tritonclient.grpc import service_pb2, service_pb2_grpc

    tensor = {"name": "x0", "datatype": "FP32", "shape": X.shape, "contents": {"fp32_contents": X.ravel()}}
    with grpc.insecure_channel(server.grpc) as channel:
        reply = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(
            service_pb2.ModelInferRequest(model_name="dense", inputs=[tensor])
        )
        np.testing.assert_allclose(np.frombuffer(reply.raw_output_contents[0], "f"), dense_answer(X).ravel(), atol=1e-5)
        with pytest.raises(grpc.RpcError, match="not a valid ModelInferRequest"):
            channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff\xff")


def test_json_nested_compressed_and_not_finite(server):
    body = request(x0=X)
    body["inputs"][0]["data"] = X.tolist()
    _, reply = call(
        server, "/v2/models/dense/infer", gzip.compress(json.dumps(body).encode()), {"Content-Encoding": "gzip"}
    )
    np.testing.assert_allclose(reply["outputs"][0]["data"], dense_answer(X).ravel(), atol=1e-5)
    assert infer(server, "pair", x0=np.float32([[3e38]]), x1=np.float32([[-9]])) == -np.inf


def changed(**fields):
    return {"inputs": [request(x0=X)["inputs"][0] | fields]}


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ("{", 400, "not valid JSON"),
        ("[" * 100_000, 400, "not valid JSON"),
        ([], 400, "must be a JSON object"),
        ({}, 400, '"inputs" must be a JSON array'),
        ({"inputs": []}, 400, "each of the inputs"),
        (changed(name="y"), 400, "no input 'y'"),
        (changed(shape=[2, 5]), 400, "size 4 on axis 1"),
        (changed(shape=[-2, 4]), 400, "none negative"),
        (changed(shape=[2**40, 4]), 413, "past the limit"),
        (changed(data=[1, 2]), 400, "needs 8 values"),
        (changed(data=["1"] * 8), 400, "holds a str"),
        (changed(data=[1e39] * 8), 400, "out of range"),
        (changed(data=[[1] * 3, [1] * 5]), 400, "nested"),
        (changed(parameters={"binary_data_size": 32}), 400, "0 bytes that are left"),
        (changed(parameters={"shared_memory_region": "/etc/passwd"}), 400, "extension"),
        (changed() | {"outputs": [{"name": "z"}]}, 400, "no output 'z'"),
        (changed() | {"parameters": {"timeout": "soon"}}, 400, "microseconds"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_malformed_requests(server, body, status, cause):
    found, reply = call(server, "/v2/models/dense/infer", body)
    assert found == status
    assert cause in reply["error"]


def test_refusals_come_before_the_body_and_name_no_path(server):
    assert call(server, "/v2/models/dense/infer", b"", {"Content-Length": str(2**40)})[0] == 413
    assert call(server, "/v2/models/dense/infer", gzip.compress(bytes(2**24)), {"Content-Encoding": "gzip"})[0] == 413
    assert [call(server, path)[0] for path in ("/v2/models/..%2F..", "/v2/models/nope", "/v2/models/dense/infer")] == [
        404,
        404,
        405,
    ]
    status, reply = call(server, "/v2/models/pair/infer", request(x0=X, x1=floats(3, 3)))
    assert status == 400
    assert not re.search(r"/\w+/\w+|Traceback", reply["error"])


def test_openapi_and_metrics(server):
    assert "post" in call(server, "/openapi.json")[1]["paths"]["/v2/models/{name}/versions/{version}/infer"]
    infer(server, "dense", x0=X)
    metrics = call(server, "/metrics")[1]
    for name in (
        'requests_total{model="dense",status="200"}',
        "queue_seconds",
        "batch_size",
        "request_seconds",
        "resident_memory",
    ):
        assert name in metrics


def test_deadlines_and_hang_ups_cancel_their_runs(server):
    """Two endless runs would leave no worker for the last request."""
    endless = request(x0=X, x1=FOREVER)
    for _ in range(2):
        assert call(server, "/v2/models/counter/infer", endless | {"parameters": {"timeout": 50_000}})[0] == 504
        with pytest.raises(TimeoutError):
            call(
                server,
                "/v2/models/counter/infer",
                endless,
                connection=(c := http.client.HTTPConnection(server.http, timeout=0.2)),
            )
        c.close()
        with pytest.raises(Exception, match="Deadline"):
            Client(server, "grpc").infer("counter", {"x0": X, "x1": FOREVER}, client_timeout=0.2)
    assert infer(server, "counter", x0=X, x1=np.array(3)) == 3


def test_a_full_queue_refuses_at_once_and_recovers(start_server, counter):
    slow = request(x0=X, x1=FOREVER) | {"parameters": {"timeout": 1_500_000}}
    with start_server(f"m={counter}", "--workers", 1, "--max-queue", 2) as server, ThreadPoolExecutor(10) as pool:
        statuses = sorted(pool.map(lambda _: call(server, "/v2/models/m/infer", slow)[0], range(10)))
        assert statuses in ([503] * 7 + [504] * 3, [503] * 8 + [504] * 2)
        assert infer(server, "m", x0=X, x1=np.array(3)) == 3


def test_reload_drops_no_request_and_a_bad_model_changes_nothing(start_server, dense, tmp_path):
    folder = shutil.copytree(dense, tmp_path / "model")
    stop, answers = threading.Event(), []
    with start_server(f"m={folder}") as server, ThreadPoolExecutor(2) as pool:
        clients = [
            pool.submit(lambda: [answers.append(infer(server, "m", x0=X)) for _ in iter(stop.is_set, True)])
            for _ in range(2)
        ]
        try:
            (folder / "inference.pdiparams").write_bytes(b"")
            server.process.send_signal(signal.SIGHUP)
            assert "is empty" in server.wait_for("reload failed")["error"]
            export(folder, lambda x: -paddle.nn.functional.linear(x, weight(W), weight(B)), X)
            server.process.send_signal(signal.SIGHUP)
            server.wait_for("model loaded")
            answers.append(infer(server, "m", x0=X))
        finally:
            stop.set()
        for client in clients:
            client.result()
    signs = {round(float(np.sum(answer * dense_answer(X)) / np.sum(dense_answer(X) ** 2)), 3) for answer in answers}
    assert signs == {1, -1}


def test_sigterm_drains(start_server, counter):
    with start_server(f"m={counter}") as server, ThreadPoolExecutor(1) as pool:
        answer = pool.submit(infer, server, "m", x0=X, x1=np.array(400_000))
        assert eventually(lambda: 'batch_size_count{model="m"} 1' in call(server, "/metrics")[1])
        server.process.terminate()
        assert (answer.result(), server.process.wait(30)) == (400_000, 0)


def test_memory_shrinks_when_idle(start_server, hungry):
    with start_server(f"m={hungry}") as server:
        Client(server, "grpc").infer("m", {"x0": floats(1, 3, 800, 800)})
        process = psutil.Process(server.process.pid)
        peak = process.memory_info().rss
        assert eventually(lambda: process.memory_info().rss < peak - 200e6)


def test_it_is_private_by_default(server, dense):
    listeners = [c.laddr.ip for c in psutil.Process(server.process.pid).net_connections() if c.status == "LISTEN"]
    assert {address.removeprefix("::ffff:") for address in listeners} == {"127.0.0.1"}
    refused = python("-m", "predictor", "serve", f"m={dense}", "--host", "0.0.0.0")
    assert (refused.returncode, "PADDLE_ORT_TOKEN" in refused.stderr) == (2, True)


def test_a_token_and_tls(start_server, dense, tmp_path):
    certificate, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    with start_server(
        f"m={dense}", "--tls-cert", certificate, "--tls-key", key, env={"PADDLE_ORT_TOKEN": "s3cret"}
    ) as server:

        def status(path, token):
            connection = http.client.HTTPSConnection(
                server.http, context=ssl.create_default_context(cafile=certificate)
            )
            return call(server, path, None, {"Authorization": f"Bearer {token}"}, connection)[0]

        assert [status("/v2/models/m", "s3cret"), status("/metrics", "wrong"), status("/v2/health/ready", "")] == [
            200,
            401,
            200,
        ]
        client = Client(server, "grpc", ssl=True, root_certificates=str(certificate))
        assert client.infer("m", {"x0": X}, headers={"authorization": "Bearer s3cret"}).as_numpy(
            "fetch_name_0"
        ).shape == (2, 300)
        with pytest.raises(Exception, match="Bearer TOKEN"):
            client.infer("m", {"x0": X})


def test_an_unverified_model_needs_samples(start_server, tmp_path):
    picky = export(tmp_path / "picky", lambda x: paddle.sin(x).reshape([0, 7, 11]), floats(2, 77), dynamic="all")
    refused = python("-m", "predictor", "serve", f"m={picky}", "--port", 0)
    assert (refused.returncode, "--samples" in refused.stderr) == (1, True)
    np.save(tmp_path / "sample.npy", floats(1, 77))
    with start_server(f"m={picky}", "--samples", f"m={tmp_path / 'sample.npy'}") as server:
        assert infer(server, "m", x0=floats(3, 77)).shape == (3, 7, 11)
