import base64
import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.models import dense_answer, eventually, python
from tests.predictor.serving.clients import Client, call

ROW = bytes([255, 216, 0, 7])
SUM = pytest.approx(dense_answer(np.float32(list(ROW))).sum(), rel=1e-4)


def ask(server, value):
    return call(server, "/v2/models/sums/call", value, {"Content-Type": "application/json"})


def as_tensor(text, content_type, **parameters):
    tensor = {"name": "input", "datatype": "BYTES", "shape": [1], "data": [text]}
    return {"inputs": [tensor | {"parameters": {"content_type": content_type}}], "parameters": parameters}


def test_plain_bytes_and_json(server):
    as_curl = {"Content-Type": "application/x-www-form-urlencoded", "Expect": "100-continue"}
    for action in ("infer", "call"):
        assert call(server, f"/v2/models/sums/{action}", ROW, as_curl) == (200, {"sum": SUM})
    assert ask(server, {"row": list(ROW)}) == (200, {"sum": SUM})
    zipped = [
        call(server, "/v2/models/sums/call", gzip.compress(ROW) * n, {"Content-Encoding": "gzip"}) for n in (1, 2)
    ]
    assert (zipped[0], zipped[1][0]) == ((200, {"sum": SUM}), 400)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_bytes_tensors(server, protocol):
    client = Client(server, protocol)
    assert client.ask("get_model_metadata", "sums")["inputs"][0]["datatype"] == "BYTES"
    answers = client.infer("sums", {"input": np.array([ROW, ROW], object)}).as_numpy("output")
    assert list(map(json.loads, answers)) == [{"sum": SUM}] * 2
    value = np.array([json.dumps({"row": list(ROW)})], object)
    result = client.infer("sums", {"input": value}, parameters={"content_type": "application/json"})
    assert json.loads(result.as_numpy("output")[0]) == {"sum": SUM}


def test_base64_in_json(server):
    _, reply = call(server, "/v2/models/sums/infer", as_tensor(base64.b64encode(ROW).decode(), "base64"))
    assert json.loads(reply["outputs"][0]["data"][0]) == {"sum": SUM}


def test_only_an_input_error_is_the_clients_and_no_error_ends_a_worker(server):
    assert call(server, "/v2/models/sums/call", b"12345") == (400, {"error": "Send four bytes."})
    assert ask(server, "{")[0] == ask(server, "[" * 99 + "]" * 99)[0] == 400
    for _ in range(3):
        status, reply = ask(server, {"exit": 1})
        assert (status, "secret" in reply["error"]) == (500, False)
    assert "a secret" in server.wait_for("request failed")["error"]
    assert ask(server, {"row": list(ROW)}) == (200, {"sum": SUM})


def test_workers_share_models_and_stuck_ones_are_not_ready(server, tmp_path):
    waiting = {"until": str(tmp_path / "go")}
    late = as_tensor(json.dumps(waiting), "application/json", timeout=300_000)
    with ThreadPoolExecutor(2) as pool:
        try:
            assert eventually(
                lambda: call(server, "/v2/models/sums/infer", late)[0] and call(server, "/v2/health/ready")[0] == 503
            )
            assert "still busy" in call(server, "/v2/models/sums/ready")[1]["error"]
        finally:
            (tmp_path / "go").touch()
        assert eventually(lambda: call(server, "/v2/health/ready")[0] == 200)
        seen = {}

        def both_have_answered():
            seen.update({reply["handler"]: reply for _, reply in pool.map(ask, [server] * 2, [{"count": 2000}] * 2)})
            return len(seen) == 2

        assert eventually(both_have_answered)
    first, second = seen.values()
    assert (first["session"], first["threads"], first["nan"]) == (second["session"], 1, None)


def test_a_deadline_stops_the_handlers_models(server):
    """Two endless runs would leave no worker for the last request."""
    endless = as_tensor(json.dumps({"count": 2**60}), "application/json", timeout=100_000)
    assert [call(server, "/v2/models/sums/infer", endless)[0] for _ in range(3)] == [504] * 3
    assert ask(server, {"row": list(ROW)}) == (200, {"sum": SUM})


def test_a_wrong_handler_is_named(server, tmp_path):
    (tmp_path / "mine.py").write_text("def make():\n    return 3\n")
    done = python("-m", "predictor", "serve", "m=mine:make", "--port", 0, cwd=tmp_path)
    assert (done.returncode, "must return a callable, not int" in done.stderr) == (2, True)
