import signal

import numpy as np
import pytest

pytest.importorskip("prometheus_client")
from predictor import ModelError
from predictor.serving.repository import ModelEntry, Repository
from tests.models import onnx_model
from tests.predictor.serving.clients import Client, call, infer, metric

X = np.float32([[1, 3, 2]])


def put(folder, factor):
    """A model that multiplies."""
    folder.mkdir(parents=True, exist_ok=True)
    graph = f"(float[n, 3] x) => (float[n, 3] y) {{ c = Constant<value_float = {factor}.0>() y = Mul(x, c) }}"
    (folder / "model.onnx").write_bytes(onnx_model(graph))


def factor(server, model):
    answer = infer(server, model, x=X)
    return answer if isinstance(answer, int) else answer[0, 0]


def put_handler(folder, word):
    folder.mkdir(exist_ok=True)
    (folder / "wording.py").write_text(f"WORD = {word!r}")
    (folder / "handler.py").write_text("import wording\ndef make():\n    return lambda request: [wording.WORD]\n")
    (folder / "settings.toml").write_text('handler = "handler:make"')


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "repository"
    for name, number in {"plain": 2, "versioned/1": 3, "versioned/10": 4, "../outside": 9}.items():
        put(folder / name, number)
    put_handler(folder / "hello", "hello")
    put_handler(folder / "bye", "bye")
    (folder / "plain/labels.txt").write_text("ant\r\nbee\r\ncat\r\n", "utf-8-sig")
    (folder / "plain/settings.toml").write_text("workers = 3\r\nmax_batch = 5\r\n", "utf-8-sig")
    for name in ("broken", ".git"):
        (folder / name).mkdir()
    return folder


@pytest.fixture(scope="module")
def managed(start_server, folder):
    with start_server(folder, "--model-control") as server:
        yield server


def test_every_model_is_served_with_its_settings(managed):
    assert [factor(managed, name) for name in ("plain", "versioned", "versioned/versions/1")] == [2, 4, 3]
    assert [call(managed, f"/v2/models/{name}/call", b"x")[1] for name in ("hello", "bye")] == [["hello"], ["bye"]]
    config = call(managed, "/v2/models/plain/config")[1]
    assert (config["instance_group"][0]["count"], config["max_batch_size"]) == (3, 5)
    client = Client(managed, "http")
    best = client.infer("plain", {"x": X}, outputs=[client.api.InferRequestedOutput("y", class_count=2)])
    assert best.as_numpy("y").tolist() == [[b"6.0:1:bee", b"4.0:2:cat"]]


def test_a_broken_model_stops_no_other_and_says_why(managed, folder):
    index = {row["name"]: row for row in call(managed, "/v2/repository/index", "")[1]}
    assert (index["broken"]["state"], ".git" in index) == ("UNAVAILABLE", False)
    assert "no inference model in broken" in index["broken"]["reason"]
    assert "broken" not in [row["name"] for row in call(managed, "/v2/repository/index", {"ready": True})[1]]
    assert (call(managed, "/v2/health/ready")[0], factor(managed, "broken")) == (200, 503)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_load_and_unload(managed, folder, protocol):
    client = Client(managed, protocol)

    def state():
        index = client.ask("get_model_repository_index")
        return next(
            row["state"] for row in (index["models"] if protocol == "grpc" else index) if row["name"] == protocol
        )

    put(folder / protocol, 5)
    assert (state(), factor(managed, protocol)) == ("UNAVAILABLE", 404)
    client.raw.load_model(protocol)
    assert (state(), factor(managed, protocol)) == ("READY", 5)
    client.raw.unload_model(protocol)
    assert (state(), client.raw.is_model_ready(protocol), client.raw.is_server_ready()) == ("UNAVAILABLE", False, True)
    with pytest.raises(client.api.InferenceServerException, match="cannot bring"):
        client.raw.load_model("plain", config="{}")
    with pytest.raises(client.api.InferenceServerException, match="no inference model"):
        client.raw.load_model("broken")


def test_only_a_folder_inside_the_repository_loads(managed, folder):
    client = Client(managed, "grpc")
    (folder / "link").symlink_to(folder.parent / "outside")
    for name in ("../outside", str(folder.parent / "outside"), "..", ".", "", "versioned/1", ".git", "link"):
        with pytest.raises(client.api.InferenceServerException, match="no folder|out of the repository"):
            client.raw.load_model(name)
    (folder / "link").unlink()
    assert call(managed, "/v2/repository/models/plain/unload", "", {"Origin": "null"})[0] == 403


def test_a_reload_touches_only_what_changed(start_server, tmp_path):
    for name, number in {"same": 2, "edited": 2, "damaged": 2, "next/1": 2, "gone": 2}.items():
        put(tmp_path / name, number)
    put_handler(tmp_path / "words", "old")
    with start_server(tmp_path) as server:
        assert factor(server, "same") == 2
        put(tmp_path / "edited", 3)
        (tmp_path / "next/1").rename(tmp_path / "next/2")
        (tmp_path / "gone").rename(tmp_path / "new")
        (tmp_path / "damaged/model.onnx").write_bytes(b"")
        put_handler(tmp_path / "words", "newer")
        server.process.send_signal(signal.SIGHUP)
        server.wait_for("reloaded")
        assert call(server, "/v2/models/same/stats")[1]["model_stats"][0]["inference_count"] == 1
        names = ["edited", "damaged", "next/versions/2", "next/versions/1", "new", "gone"]
        assert [factor(server, name) for name in names] == [3, 2, 2, 404, 2, 404]
        assert call(server, "/v2/models/words/call", b"x")[1] == ["newer"]
        assert metric(server, 'paddle_ort_failed_reloads_total{model="damaged"}') == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [("worker = 2", "no setting 'worker'"), ("workers = true", "whole number"), ("workers: 2", "not TOML")],
)
def test_a_wrong_setting_is_named(tmp_path, text, cause):
    (tmp_path / "m").mkdir()
    (tmp_path / "m/settings.toml").write_text(text)
    with pytest.raises(ModelError, match=cause):
        Repository([], tmp_path).entry("m", "1")


def test_a_versions_settings_override_the_models_and_those_the_servers(tmp_path):
    (tmp_path / "m/2").mkdir(parents=True)
    (tmp_path / "m/settings.toml").write_text('workers = 2\ntimeout = 5\nplan = "plan.json"')
    (tmp_path / "m/2/settings.toml").write_text("workers = 3")
    entry = Repository([], tmp_path, ModelEntry(workers=1, threads=7)).entry("m", "2")
    assert (entry.workers, entry.threads, entry.limits.seconds, entry.plan) == (3, 7, 5, str(tmp_path / "m/plan.json"))
