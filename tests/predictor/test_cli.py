import json

import numpy as np
import onnx
import onnxruntime as ort

from predictor import AnalysisConfig
from predictor.cli.options import config_for
from predictor.settings.plan import Plan
from tests.models import dense_answer, load, onnx_model
from tests.oracle import floats

X = floats(2, 4)


def test_demo(cli):
    found = cli("demo", "--json")
    assert found["conversion"]["verification"]["status"] == "verified"
    assert not found["engines"][0]["difference"]
    assert found["paddle_best"].startswith("Paddle")


def test_check(cli, dense, unconvertible):
    assert "float32[x0.dim0, 4]" in cli("check", dense)
    found = cli("check", unconvertible, "--json", status=1)
    assert (found["converts"], found["blockers"][0]["operator"], len(found["inputs"])) == (False, "pd_op.eigh", 2)
    assert "no model at" in cli("check", "nowhere", "--json", status=2)["error"]


def test_convert_writes_standard_onnx(cli, convnet, tmp_path):
    np.save("image.npy", image := floats(2, 3, 9, 11))
    assert "your samples" in cli("convert", convnet, "-o", "m.onnx", "--samples", "image.npy")
    onnx.checker.check_model("m.onnx", full_check=True)
    assert {node.domain for node in onnx.load("m.onnx").graph.node} == {""}
    (got,) = ort.InferenceSession("m.onnx", providers=["CPUExecutionProvider"]).run(None, {"x0": image})
    np.testing.assert_allclose(got, load(convnet).run([image])[0], atol=1e-5)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["image.npy", "m.onnx"]
    assert cli("check", "m.onnx", "--samples", "image.npy", "--json")["converts"]


def test_convert_loses_nothing(cli, dense, unconvertible, tmp_path):
    (tmp_path / "m.onnx").write_text("earlier")
    assert "eigh" in cli("convert", unconvertible, "-o", "m.onnx", status=1)
    assert (tmp_path / "m.onnx").read_text() == "earlier"
    assert "overwrite" in cli("convert", dense, "-o", dense / "inference.pdiparams", status=2)


def test_run_takes_inputs_as_people_save_them(cli, two_inputs):
    np.save("a.npy", X.astype("float64"))
    np.save("b.npy", np.asfortranarray(X + 1).astype(">f4"))
    np.savez("named.npz", x1=X + 1, x0=X)
    np.savez_compressed("unnamed.npz", X, X + 1)
    for inputs in (["a.npy", "b.npy"], ["x1=b.npy", "a.npy"], ["named.npz"], ["unnamed.npz"]):
        found = cli("run", two_inputs, *inputs, "--json")
        np.testing.assert_allclose(found["outputs"][0]["data"], X * (X + 1), rtol=1e-6)


def test_run_writes_outputs(cli, dense):
    np.save("x.npy", X)
    assert "shape=[2, 300]" in cli("run", dense, "x.npy", "-o", "y.npz")
    np.testing.assert_allclose(np.load("y.npz")["fetch_name_0"], dense_answer(X), atol=1e-5)


def test_run_refuses_bad_inputs(cli, dense, tmp_path):
    np.save("pickled.npy", np.array([{}]))
    np.save("pixels.npy", X.astype("uint8"))
    np.savez("other.npz", image=X)
    (tmp_path / "text.npy").write_text("1,2,3,4")
    with (tmp_path / "huge.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (2**40, 4)})
    for name in ("pickled.npy", "text.npy", "huge.npy"):
        assert f"{name} is not a whole" in cli("run", dense, name, status=2)
    assert "but got uint8" in cli("run", dense, "pixels.npy", status=2)
    assert "no input 'image'" in cli("run", dense, "other.npz", status=2)
    assert "hold 0 arrays" in cli("run", dense, status=2)


def test_bench(cli, convnet):
    found = cli("bench", convnet, "--shape", "x0=1x3x16x24", "--seconds", 0.05, "--workers", 2, "--json")
    ours, paddle = found["engines"][:2]
    assert found["inputs"] == {"x0": [1, 3, 16, 24]}
    assert (ours["imports_paddle"], paddle["imports_paddle"], ours["difference"]) == (False, True, "")
    assert (list(ours["latency_ms"]), list(ours["throughput"])) == (["p50", "p90", "p99"], ["2"])
    assert "Cannot read the shape" in cli("bench", convnet, "--shape", "big", status=2)


def test_run_carries_lod(cli, two_inputs):
    np.savez("in.npz", x0=X, x1=X, **{"x0.lod0": [0, 2], "x0.lod1": [0, 1, 2]})
    assert cli("run", two_inputs, "in.npz", "--json")["outputs"][0]["lod"] == [[0, 2], [0, 1, 2]]
    assert "lod=[[0, 2], [0, 1, 2]]" in cli("run", two_inputs, "in.npz", "-o", "out.npz")
    with np.load("out.npz") as saved:
        assert [saved[f"fetch_name_0.lod{level}"].tolist() for level in range(2)] == [[0, 2], [0, 1, 2]]
    np.savez("long.npz", x0=X, x1=X, **{"x0.lod0": [0, 3]})
    assert "must end at 2" in cli("run", two_inputs, "long.npz", status=2)


def test_run_takes_strings(cli, dense, tmp_path):
    graph = "(string[n] a, float[2, 4] x, string[m] b) => (string[k] y) { y = Concat<axis = 0>(a, b) }"
    (tmp_path / "m.onnx").write_bytes(onnx_model(graph))
    np.save("x.npy", X)
    np.save("b.npy", ["from a file"])
    typed = ["--text", "1+1=2", "--text", "a=你好"]
    for given, last in ((["--text", "b=b=c"], "b=c"), (["b.npy"], "from a file")):
        (found,) = cli("run", "m.onnx", "x.npy", *typed, *given, "--json")["outputs"]
        assert found["data"] == ["1+1=2", "你好", last]
    assert "for string inputs" in cli("run", dense, "--text", "hello", status=2)


def test_a_recording_gives_each_model_its_own_samples(cli, dense, convnet, tmp_path):
    for name, model, shape in (("a", dense, (3, 4)), ("b", convnet, (1, 3, 9, 11)), ("changed", dense, (1, 4))):
        (folder := tmp_path / "recorded" / name).mkdir(parents=True)
        digest = "0" if name == "changed" else AnalysisConfig(model).settings.source.digest()
        (folder / "recording.json").write_text(json.dumps({"digest": digest, "paths": [str(model)]}))
        for seed in range(2):
            np.savez(folder / f"{seed}.npz", x0=floats(*shape, seed=seed))
    assert "your samples" in cli("check", dense, "--samples", "recorded")
    found = cli("bench", convnet, "--samples", "recorded", "--no-paddle", "--seconds", 0.01, "--workers", 1, "--json")
    assert (found["samples"], found["inputs"]) == (2, {"x0": [1, 3, 9, 11]})

    a, b, changed = cli("tune", "recorded", "--seconds", 0.01, "--json", status=1)["plans"]
    assert (a["file"], b["file"]) == ("plans/a.json", "plans/b.json")
    assert "no longer the model" in changed["error"]
    assert "shape=[3, 300]" in cli("run", dense, "recorded/a/0.npz", "--plan", a["file"])
    chosen = [config_for(str(model), plan=tmp_path / "plans").settings.plan for model in (dense, convnet)]
    assert chosen == [Plan.load(a["file"]), Plan.load(b["file"])]


def test_cache(cli, dense, cache_folder):
    load(dense)
    assert [entry["status"] for entry in cli("cache", "--json")["entries"]] == ["verified"] * 2  # One for each stage.
    assert "Freed" in cli("cache", "clear")
    assert cli("cache", "list", "--json")["entries"] == []
