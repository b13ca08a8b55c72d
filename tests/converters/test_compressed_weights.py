"""Half-precision and weight-only models, and programs that share a weights file."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from converters.errors import ModelError
from converters.paddle_model.legacy.translation import pb
from converters.paddle_model.opening import open_model
from converters.paddle_model.weights import write_weights
from converters.sources.files import PaddleSource
from converters.sources.finding import find_model
from converters.worker.isolation import isolated
from tests.models import load
from tests.oracle import assert_same, export, floats, legacy_op, weight

X, FILTER, MATRIX = floats(2, 3, 4, 4), floats(4, 3, 4, 4), floats(4, 5)


def answer(x, kernel, matrix):
    return np.einsum("nchw,ochw->no", x, kernel, dtype=np.float32) @ matrix.astype(np.float32)


def verified(folder):
    model = load(folder)
    assert (model.backend, model.report.verification.status) == ("onnxruntime", "verified")
    return model


def half_model(folder, edge, legacy):
    """Paddle's CPU build refuses to write float16 into PIR, so there float64 stands in until the files are saved."""
    half = "float16" if legacy else "float64"
    edge = half if edge == "float16" else edge

    def network(x):
        hidden = F.conv2d(x.astype(half), weight(FILTER.astype(half))).flatten(1)
        return (hidden @ weight(MATRIX.astype(half))).astype(edge)

    export(folder, network, X.astype(edge), legacy=legacy)
    if not legacy:
        with open_model(find_model(folder)) as model:
            weights = {name: array.astype("float16") for name, array in model.weights.items()}
        write_weights(folder / "inference.pdiparams", weights)
        program = folder / "inference.json"
        program.write_text(program.read_text().replace("0.t_f64", "0.t_f16").replace("float64", "float16"))
    return folder


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("edge", ["float16", "float32"])
def test_float16_runs_in_float32_and_keeps_its_signature(tmp_path, legacy, edge):
    x = X.astype(edge)
    want = answer(x, FILTER.astype("float16"), MATRIX.astype("float16")).astype(edge)
    assert_same(verified(half_model(tmp_path, edge, legacy)).run([x]), [want])


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    def network(x):
        return legacy_op("mul", {"X": F.conv2d(x, weight(FILTER)), "Y": weight(MATRIX)})

    with open_model(find_model(export(tmp_path_factory.mktemp("plain"), network, X, legacy=True))) as model:
        return model.saved.SerializeToString(), {name: array.copy() for name, array in model.weights.items()}


def quantised(plain, folder, dtype, by_channel, scales_saved=slice(None)):
    """Writes the model as Paddle's WeightQuantization does. Returns the float weights that it then stands for."""
    description, stored, meant = pb.ProgramDesc.FromString(plain[0]), {}, []
    for op in (op for op in description.blocks[0].ops if op.type in ("conv2d", "mul")):
        (name,) = (name for slot in op.inputs for name in slot.arguments if name in plain[1])
        others = None if not by_channel else (1, 2, 3) if op.type == "conv2d" else 0
        scale = np.abs(plain[1][name]).max(axis=others, keepdims=True) / np.iinfo(dtype).max
        stored[name] = np.round(plain[1][name] / scale).astype(dtype)
        meant.append(stored[name] * scale)
        if scales_saved:
            op.attrs.add(name=f"{name}_quant_scale", type=pb.FLOATS, floats=scale.ravel()[scales_saved])
    (folder / "model.pdmodel").write_bytes(description.SerializeToString())
    write_weights(folder / "model.pdiparams", stored)
    return meant


@pytest.mark.parametrize(("dtype", "by_channel"), [("int8", True), ("int8", False), ("int16", True)])
def test_integer_weights_are_scaled(plain, tmp_path, dtype, by_channel):
    meant = quantised(plain, tmp_path, dtype, by_channel)
    assert_same(verified(tmp_path).run([X]), [answer(X, *meant)])


@pytest.mark.parametrize(("scales", "reason"), [(None, "no scale for it"), (slice(2), "2 scales for it")])
def test_integer_weights_need_their_scales(plain, tmp_path, scales, reason):
    quantised(plain, tmp_path, "int8", True, scales)
    with pytest.raises(ModelError, match=reason):
        load(tmp_path, "disable_verification")


def test_integer_weights_are_left_to_a_later_dequantisation(tmp_path):
    levels = np.round(MATRIX * 60)

    def network(x):
        inputs = {"X": legacy_op("mul", {"X": x, "Y": weight(levels)}), "Scale": paddle.full([1], 2.0)}
        return legacy_op("fake_dequantize_max_abs", inputs, max_range=120.0)

    write_weights(export(tmp_path, network, X[0, 0], legacy=True) / "inference.pdiparams", {"w": levels.astype("int8")})
    assert_same(verified(tmp_path).run([X[0, 0]]), [X[0, 0] @ levels / 60])


def test_float16_weights_beside_a_float32_program(plain, tmp_path):
    (tmp_path / "model.pdmodel").write_bytes(plain[0])
    write_weights(tmp_path / "model.pdiparams", {name: array.astype("float16") for name, array in plain[1].items()})
    assert_same(verified(tmp_path).run([X]), [answer(X, FILTER.astype("float16"), MATRIX.astype("float16"))])


def _save_methods(prefix):
    class Net(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.second, self.first, self.unused = (weight(array) for array in (2 * MATRIX, MATRIX, floats(3)))

        def forward(self, x):
            return x @ self.first

        def other(self, x):
            return x @ self.second

    net, spec = Net(), [paddle.static.InputSpec([None, 4], "float32", "x")]
    for name in ("forward", "other"):
        setattr(net, name, paddle.jit.to_static(getattr(net, name), input_spec=spec, full_graph=True))
    paddle.jit.save(net, prefix, combine_params=True)


def test_programs_share_a_weights_file(tmp_path):
    isolated(_save_methods, str(tmp_path / "model"))

    def weights_of(program):
        with open_model(PaddleSource(tmp_path / program, tmp_path / "model.pdiparams")) as model:
            return [array.copy() for array in model.weights.values()]

    assert_same(verified(tmp_path / "model.json").run([X[0, 0]]), [X[0, 0] @ MATRIX])
    assert_same(weights_of("model.other.json"), [2 * MATRIX])
    (tmp_path / "model.other.json").unlink()
    with pytest.raises(ModelError, match="combine_params"):
        weights_of("model.json")
