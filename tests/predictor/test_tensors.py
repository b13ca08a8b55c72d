import gc

import ml_dtypes
import numpy as np
import paddle
import pytest

from predictor import DataType, InputError, RunError
from tests.models import dense_answer, load, onnx_model, through_handles
from tests.oracle import export, floats

X = floats(2, 4)


def handles(model):
    return model.get_input_handle(model.get_input_names()[0]), model.get_output_handle(model.get_output_names()[0])


def address(array):
    return array.__array_interface__["data"][0]


def test_handles_are_live_from_before_the_first_run(dense):
    model = load(dense)
    x, y = handles(model)
    assert (x.shape(), x.type(), y.shape()) == ([-1, 4], DataType.FLOAT32, [-1, 300])
    for rows in (1, 5):
        x.copy_from_cpu(floats(rows, 4))
        assert model.run() is None
        assert y.shape() == [rows, 300]
        np.testing.assert_allclose(y.copy_to_cpu(), dense_answer(floats(rows, 4)), atol=1e-5)


def test_copies_are_copies(dense):
    model = load(dense)
    x, y = handles(model)
    mine = X.copy()
    x.copy_from_cpu(mine)
    mine[:] = 0
    model.zero_copy_run()
    y.copy_to_cpu()[:] = 0
    np.testing.assert_allclose(y.copy_to_cpu(), dense_answer(X), atol=1e-5)


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDlpack, paddle.utils.dlpack.from_dlpack])
def test_shared_inputs_are_read_in_place(dense, wrap):
    model = load(dense)
    x, y = handles(model)
    mine = X.copy()
    x.share_external_data(wrap(mine))
    assert address(x.numpy()) == address(mine)
    mine *= 2
    model.zero_copy_run()
    np.testing.assert_allclose(y.numpy(), dense_answer(X * 2), atol=1e-5)


def test_outputs_are_onnx_runtimes_own_buffers(dense):
    model = load(dense)
    through_handles(model, X)
    y = handles(model)[1]
    assert not y.numpy().flags.owndata
    assert address(y.numpy()) == address(np.asarray(y)) == address(np.from_dlpack(y)) != address(y.copy_to_cpu())


def test_filling_our_buffer_in_place(dense):
    model = load(dense)
    x, y = handles(model)
    x.reshape((2, 4))
    assert x.shape() == [2, 4]
    with pytest.raises(InputError, match="never"):
        model.run()
    for factor in (1, 3):
        x.numpy()[...] = X * factor
        model.run()
        np.testing.assert_allclose(y.numpy(), dense_answer(X * factor), atol=1e-5)


def test_held_arrays_survive_runs_shrinks_and_close(dense):
    model = load(dense)
    x, y = handles(model)
    held = []
    for factor in range(4):
        through_handles(model, floats(5000, 4) * factor)
        held.append((x.numpy(), y.numpy()))
        model.try_shrink_memory(0)
    model.close()
    del model, x, y
    gc.collect()
    load(dense).run([floats(5000, 4, seed=1)])
    for factor, (given, result) in enumerate(held):
        np.testing.assert_array_equal(given, floats(5000, 4) * factor)
        np.testing.assert_allclose(result, dense_answer(given), atol=1e-4)


def test_an_output_feeds_back_without_a_copy(two_inputs):
    model = load(two_inputs)
    state, total = model.get_input_handle("x0"), model.get_output_handle(model.get_output_names()[1])
    through_handles(model, np.zeros((1, 1), "f"), np.ones((1, 1), "f"))
    for _ in range(3):
        state.share_external_data(total)
        assert address(state.numpy()) == address(total.numpy())
        model.zero_copy_run()
    assert total.numpy() == 4


def test_an_output_that_is_an_input_or_a_weight_is_not_the_same_memory():
    model = load(onnx_model("(float[2] x) => (float[2] x, float[2] w) <float[2] w = {1, 2}> {}"))
    mine = np.ones(2, "f")
    for result in model.run([mine]):
        result[:] = 9
    assert mine.tolist() == [1, 1]
    assert model.run([mine])[1].tolist() == [1, 2]


def test_clone_and_repr(dense):
    model = load(dense)
    x = handles(model)[0]
    assert repr(x) == "Tensor('x0', float32[x0.dim0, 4], no value)"
    x.copy_from_cpu(np.array([[1, 2, 3, np.nan]], "f"))
    twin = x.clone()
    x.numpy()[:] = 0
    assert repr(twin) == "Tensor('x0', shape=[1, 4], dtype=float32, min=1, max=3, mean=2, std=0.8165, not finite=1)"


DTYPES = "bool int8 uint8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"


@pytest.mark.parametrize("dtype", DTYPES.split())
def test_every_dtype(dtype, tmp_path):
    given = (floats(2, 3, low=0, high=9) + (1j if "complex" in dtype else 0)).astype(getattr(ml_dtypes, dtype, dtype))
    model = load(export(tmp_path, paddle.assign, given), "disable_verification")
    (result,) = through_handles(model, given)
    assert result.dtype == model.get_input_types()["x0"] == given.dtype
    np.testing.assert_array_equal(result, given)


@pytest.mark.parametrize("method", ["copy_from_cpu", "share_external_data"])
@pytest.mark.parametrize(
    "given",
    [floats(4, 3).T, floats(6, 8)[::-2, ::2], X.astype(">f4"), np.zeros((0, 4), "f"), np.broadcast_to(X[0], (3, 4))],
)
def test_any_memory_layout(dense, method, given):
    model = load(dense)
    x, y = handles(model)
    getattr(x, method)(given)
    model.run()
    np.testing.assert_allclose(y.numpy(), dense_answer(given), atol=1e-5)


def test_zero_rank(counter):
    for count in (np.array(2), np.int64(2)):
        steps, _ = through_handles(load(counter), X, count)
        assert (steps.shape, steps) == ((), 2)


def test_strings_sequences_and_maps():
    strings = load(onnx_model("(string[n] x) => (string[n] y) { y = StringConcat(x, x) }"))
    for given in (["a", "文"], np.array(["a", "文"])):
        assert through_handles(strings, given)[0].tolist() == ["aa", "文文"]
    sequence = load(onnx_model("(seq(float[2]) x) => (seq(float[2]) y) { y = SequenceErase(x) }"))
    assert np.array(through_handles(sequence, [np.ones(2, "f"), np.zeros(2, "f")])).tolist() == [[[1, 1]]]
    text = """(map(string, float) x) => (seq(map(string, float)) y) {
        v = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(x)
        y = ai.onnx.ml.ZipMap<classlabels_strings = ["c", "d"]>(v) }"""
    assert through_handles(load(onnx_model(text, '"ai.onnx.ml" : 3')), {"b": 2.0}) == [[{"c": 0, "d": 2}]]


def test_an_onnx_input_of_unknown_rank():
    model = load(onnx_model("(float[] x, float s) => (float[] y) { y = Mul(x, s) }"))
    assert model.run([np.ones((1, 2), "f"), np.float32(2)])[0].tolist() == [[2, 2]]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (X.astype("float64"), "expected dtype float32, but got float64"),
        (X[0], r"expected rank 2, but got rank 1 in shape \[4\]"),
        (floats(2, 5), "expected size 4 on axis 1, but got 5"),
    ],
)
def test_a_wrong_input_names_the_expected_and_the_given(dense, given, message):
    model = load(dense)
    x = handles(model)[0]
    x.copy_from_cpu(X)
    for feed in (x.copy_from_cpu, x.share_external_data, lambda array: model.run([array])):
        with pytest.raises(InputError, match=message):
            feed(given)


def test_other_misuse(two_inputs):
    model = load(two_inputs)
    x, y = handles(model)
    with pytest.raises(InputError, match=r"no input 'image'.*\['x0', 'x1'\]"):
        model.get_input_handle("image")
    with pytest.raises(TypeError, match="not list"):
        x.copy_from_cpu([[1.0]])
    with pytest.raises(InputError, match="is an output"):
        y.copy_from_cpu(X)
    with pytest.raises(RunError, match="no value"):
        y.copy_to_cpu()
    x.copy_from_cpu(X)
    with pytest.raises(InputError, match=r"\['x1'\] were never fed"):
        model.run()


def test_a_failed_run_leaves_no_stale_result(two_inputs):
    model = load(two_inputs)
    through_handles(model, X, X)
    with pytest.raises(RunError, match=r"x0 \[2, 4\], x1 \[3, 3\]"):
        through_handles(model, X, floats(3, 3))
    with pytest.raises(RunError, match="no value"):
        handles(model)[1].numpy()
    np.testing.assert_array_equal(through_handles(model, X, X)[1], X + X)
