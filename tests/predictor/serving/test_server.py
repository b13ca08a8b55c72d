"""A real server process, through tritonclient and by hand."""

import gzip
import http.client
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

from converters.sources.finding import find_model
from predictor.tensors.recordings import start_recording
from tests.models import B, W, dense_answer, eventually, python
from tests.oracle import export, floats, weight
from tests.predictor.serving.clients import Client, call, infer, request

X, FOREVER = floats(2, 4), np.array(2**60)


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
    body = request(x0=np.float32([[3e38, 0, 0, 2]]), x1=np.float32([[-9, 0, 1, 2]]))
    body["inputs"][0]["data"][1:3] = ["NaN", "Infinity"]
    assert call(server, "/v2/models/pair/infer", body)[1]["outputs"][0]["data"] == ["-Infinity", "NaN", "Infinity", 4]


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
        ('{"inputs":[{"name":' + "[" * 1000 + "]" * 1000 + "}]}", 400, "64 levels"),
        (b"\xff\xd8\xff", 415, "takes only tensors"),
        ("", 400, "no body"),
        ("[" + "[]," * 200_000 + "[]]", 413, "opening brackets"),
        ({"inputs": [{}] * 2000}, 413, "1024 inputs"),
        (changed(name=["x0"]), 400, '"name" must be a JSON string'),
        (changed(parameters={"lod": "[[0, 3]]"}), 400, "must end at 2"),
        (changed(parameters={"lod": [0, 2]}), 400, "lod parameter"),
        (changed() | {"parameters": {"sequence_id": 7}}, 400, "extension"),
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


def test_harmless_parameters_and_a_byte_order_mark_are_no_error(server):
    body = request(x0=X) | {"parameters": {"sequence_id": 0, "sequence_start": False, "priority": 1, "mine": "x"}}
    _, reply = call(server, "/v2/models/dense/infer", json.dumps(body).encode("utf-8-sig"))
    np.testing.assert_allclose(reply["outputs"][0]["data"], dense_answer(X).ravel(), atol=1e-5)


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "cause"),
    [
        ("/v1/models/dense:predict", "{}", {}, 404, "no path '/v1/models/dense:predict'"),
        ("/v2/health/alive", None, {}, 404, "no path"),
        ("/metrics", "{}", {}, 405, "takes GET, not POST"),
        ("/v2/repository/index", None, {}, 405, "takes POST, not GET"),
        ("/v2/models/dense/versions/9", None, {}, 404, "versions ['1', '2']"),
        ("/v2/models/dense/infer", "--x", {"Content-Type": "multipart/form-data; boundary=x"}, 415, "--data-binary"),
        ("/v2/models/dense/infer", "{}", {"Content-Encoding": "br"}, 415, "gzip or deflate"),
        ("/v2/repository/models/dense/unload", "", {}, 403, "--model-control"),
    ],
)
def test_a_wrong_path_method_or_type_gets_its_true_cause(server, path, body, headers, status, cause):
    found, reply = call(server, path, body, headers)
    assert found == status
    assert cause in reply["error"]


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_configuration_statistics_and_classification(server, protocol):
    client = Client(server, protocol)
    assert client.ask("get_model_metadata", "dense")["platform"] == "onnx_onnxv1"
    config = client.ask("get_model_config", "dense")
    config = config.get("config", config)
    (described,) = config["input"]
    assert (config["max_batch_size"], described["data_type"], list(map(int, described["dims"]))) == (
        8,
        "TYPE_FP32",
        [4],
    )

    def statistics():
        (found,) = client.ask("get_inference_statistics", "dense", "1")["model_stats"]
        stages = ("success", "compute_input", "compute_infer", "compute_output")
        counts = [found["inference_stats"][stage].get("count", 0) for stage in stages]
        return np.int64([found.get("inference_count", 0), *counts])

    before = statistics()
    best = client.api.InferRequestedOutput("fetch_name_0", class_count=3)
    classes = client.infer("dense", {"x0": X}, model_version="1", outputs=[best]).as_numpy("fetch_name_0")
    scores, indices = np.float64([[text.split(b":") for text in row] for row in classes]).transpose(2, 0, 1)
    np.testing.assert_array_equal(indices, np.argsort(-dense_answer(X))[:, :3])
    np.testing.assert_allclose(scores, -np.sort(-dense_answer(X))[:, :3], atol=1e-5)
    assert eventually(lambda: (statistics() - before).tolist() == [2, 1, 1, 1, 1])


def test_grpc_health(server):
    import grpc

    with grpc.insecure_channel(server.grpc) as channel:
        check, serving = channel.unary_unary("/grpc.health.v1.Health/Check"), b"\x08\x01"
        assert check(b"") == next(channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")) == serving
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            check(b"\x0a\x01x")


def test_lod_goes_in_and_comes_out(server):
    import grpc
    from tritonclient.grpc import service_pb2, service_pb2_grpc

    _, reply = call(server, "/v2/models/dense/infer", changed(parameters={"lod": [[0, 1, 2]]}))
    assert reply["outputs"][0]["parameters"] == {"lod": "[[0,1,2]]"}
    tensor = {"name": "x0", "datatype": "FP32", "shape": X.shape, "parameters": {"lod": {"string_param": "[[0, 2]]"}}}
    message = service_pb2.ModelInferRequest(model_name="dense", inputs=[tensor], raw_input_contents=[X.tobytes()])
    with grpc.insecure_channel(server.grpc) as channel:
        reply = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(message)
    assert reply.outputs[0].parameters["lod"].string_param == "[[0,2]]"
    np.testing.assert_allclose(np.frombuffer(reply.raw_output_contents[0], "f"), dense_answer(X).ravel(), atol=1e-5)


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
        'queue_depth{model="dense",version="2"} 0',
        'model_info{backend="onnxruntime",model="dense",version="2"} 1',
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


def test_an_unverified_model_needs_samples(start_server, dense, tmp_path):
    picky = export(tmp_path / "picky", lambda x: paddle.sin(x).reshape([0, 7, 311]), floats(2, 2177), dynamic="all")
    refused = python("-m", "predictor", "serve", f"m={picky}", "--port", 0)
    assert (refused.returncode, "--samples" in refused.stderr) == (1, True)
    np.savez(start_recording(recorded := tmp_path / "recorded", find_model(picky)) / "0.npz", x0=floats(1, 2177))
    with start_server(picky, f"m={picky}", dense, "--samples", recorded, "--samples", f"m={recorded}") as server:
        assert [infer(server, name, x0=floats(3, 2177)).shape for name in ("m", "picky")] == [(3, 7, 311)] * 2
