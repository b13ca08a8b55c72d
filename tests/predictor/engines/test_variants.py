"""Inputs that a converted graph was not made for: other sizes than the declared ones, LoD, and narrower ids."""

import pickle
import shutil

import numpy as np
import paddle
import pytest

from converters.paddle_model import native
from predictor import AnalysisConfig, FallbackWarning, InputError, LoDArray, ModelError, RunError, create_predictor
from tests.models import load, through_handles
from tests.oracle import export, floats, weight

F = paddle.nn.functional


def on_paddle(folder, *arrays):
    program = next(path for path in folder.iterdir() if path.suffix in (".json", ".pdmodel"))
    (params := folder / "inference.pdiparams").touch()
    return native.run_fresh(program, params, {f"x{index}": array for index, array in enumerate(arrays)})


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    """Like a text recogniser that declares one line of 8x20."""

    def network(x):
        x = F.max_pool2d(F.relu(F.conv2d(x, weight(floats(16, 3, 3, 3) / 4), padding=1)), 2)
        steps = x.mean(axis=2).transpose([0, 2, 1])
        return F.softmax(steps @ weight(floats(16, 5))), x + F.interpolate(F.max_pool2d(x, 2), scale_factor=2)

    return export(tmp_path_factory.mktemp("reader"), network, floats(1, 3, 8, 20), dynamic=())


def test_other_sizes_than_the_declared_ones(reader):
    model = load(reader)
    for shape in [(1, 3, 8, 20), (3, 3, 13, 21), (2, 3, 4, 4), (1, 3, 8, 20)]:
        x = floats(*shape)
        for got in (model.run([x]), through_handles(model.clone(), x)):
            for ours, theirs in zip(got, on_paddle(reader, x), strict=True):
                np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)
    assert model.get_input_tensor_shape() == {"x0": [1, 3, 8, 20]}
    with pytest.raises(InputError, match="expected size 3 on axis 1"):
        model.run([floats(1, 4, 8, 20)])


@pytest.mark.parametrize("kernels", ["", "none"])
def test_an_error_names_the_operator_its_layer_and_the_sizes(reader, kernels):
    model = load(reader, *[("set_cpu_kernels", kernels)] * bool(kernels))
    expected = r"in add #\d+.*follows layer \S+, and was given \[2, 16, 4, 15\] and \[2, 16, 4, 14\]"
    with pytest.raises(InputError, match=rf"is float32\[1, 3, 8, 20\], and does not work at the size.*{expected}"):
        model.run([floats(2, 3, 8, 30)])


def test_an_error_shows_sizes_that_depend_on_data(tmp_path):
    model = load(export(tmp_path, lambda x, y: x[x > 0] + y, np.ones(3, np.float32), floats(3)))
    with pytest.raises(RunError, match=r"in add #\d+.* was given \[\?\] and \[4\]"):
        model.run([np.ones(3, np.float32), floats(4)])


def test_samples_of_other_sizes_are_verified(reader):
    model = load(reader, ("set_verification_samples", [{"x0": floats(2, 3, 12, 21)}]))
    assert model.report.verification.status == "verified"
    assert model.get_input_tensor_shape() == {"x0": [-1, 3, -1, -1]}


def test_other_sizes_never_run_another_model(reader, tmp_path):
    model = load(folder := shutil.copytree(reader, tmp_path / "copy"))
    (folder / "inference.pdiparams").write_bytes((reader / "inference.pdiparams").read_bytes()[:-1] + b"\1")
    with pytest.raises(ModelError, match="changed or gone"):
        model.run([floats(2, 3, 8, 20)])
    assert model.run([floats(1, 3, 8, 20)])[0].shape == (1, 10, 5)


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    def network(words, extra):
        vectors = F.embedding(words, weight(floats(9, 4)))
        return paddle.tanh(vectors), extra * 2, vectors.sum(axis=0), words

    return export(tmp_path_factory.mktemp("tagger"), network, np.array([1, 5, 8]), floats(3, 2))


WORDS = np.array([1, 5, 8, 0, 2])


def test_int32_ids_and_an_input_as_an_output(tagger):
    model = load(tagger)
    assert model.report.verification.status == "verified"
    got = through_handles(model, WORDS.astype(np.int32), floats(5, 2))
    np.testing.assert_allclose(got[0], np.tanh(floats(9, 4)[WORDS]), atol=1e-6)
    np.testing.assert_array_equal(got[3], WORDS, strict=True)


@pytest.mark.parametrize("backend", ["onnxruntime", "paddle"])
def test_outputs_inherit_the_lod_that_they_do_in_paddle(tagger, backend):
    config = AnalysisConfig(tagger)
    if backend == "paddle":
        config.settings.needs_paddle = ["a test"]
        with pytest.warns(FallbackWarning):
            model = create_predictor(config)
    else:
        model = create_predictor(config)
    lod, other = [[0, 2, 5]], [[0, 1, 2], [0, 4, 5]]
    words, extra = map(model.get_input_handle, model.get_input_names())
    words.set_lod(lod)  # As in Paddle, it outlasts the feeding.
    extra.copy_from_cpu(LoDArray(floats(5, 2), other))
    words.copy_from_cpu(WORDS)
    model.run()
    handles = list(map(model.get_output_handle, model.get_output_names()))
    assert [handle.lod() for handle in (words, extra, *handles)] == [lod, other, lod, other, [], lod]
    assert type(handles[0].copy_to_cpu()) is type(handles[0].numpy()) is np.ndarray
    assert model.backend == backend

    (doubled,) = model.run([LoDArray(WORDS, lod), LoDArray(floats(5, 2), lod)], model.get_output_names()[1:2])
    assert doubled.lod == pickle.loads(pickle.dumps(doubled)).lod == lod
    assert type(doubled[:2]) is type(doubled + 1) is np.ndarray
    assert {type(result) for result in model.run([WORDS, floats(5, 2)])} == {np.ndarray}
    words.set_lod([])
    model.run()
    assert handles[0].lod() == []


@pytest.mark.parametrize(
    ("lod", "cause"),
    [
        ([[1, 5]], "start at 0"),
        ([[]], "start at 0"),
        ([[0, 4, 2, 5]], "never decrease"),
        ([[0, 2, 9]], "end at 5, the number of rows"),
        ([[0, 3], [0, 2, 5]], "end at 2, the number of sequences"),
    ],
)
def test_lod_that_does_not_fit(tagger, lod, cause):
    with pytest.raises(InputError, match=cause):
        load(tagger).run([LoDArray(WORDS, lod), floats(5, 2)])


def test_the_lod_of_a_detector_converts(tmp_path):
    def network(boxes, counts):
        return paddle.vision.ops.distribute_fpn_proposals(boxes, 2, 3, 2, 16, rois_num=counts)[0]

    boxes = np.array([[0, 0, side, side] for side in (10, 40, 12, 14, 50)], np.float32)
    counts = np.array([2, 3], np.int32)
    model = load(export(tmp_path, network, boxes, counts), ("set_verification_samples", [{"x0": boxes, "x1": counts}]))
    assert model.report.verification.status == "verified"
    assert len(model.get_output_names()) == 2
    assert [level.lod for level in model.run([boxes, counts])] == [[[0, 1, 3]], [[0, 1, 2]]]
    assert model.run([boxes, counts], model.get_output_names()[1:])[0].lod == [[0, 1, 2]]


def test_a_dense_tensor_is_shared_with_its_lod(tagger):
    dense = paddle.base.core.DenseTensor()
    dense.set(floats(5, 2), paddle.CPUPlace())
    dense.set_lod([[0, 1, 5]])
    handle = load(tagger).get_input_handle("x1")
    handle.share_external_data(dense)
    assert handle.lod() == [[0, 1, 5]]
    assert handle.numpy().ctypes.data == dense._ptr()
