import asyncio
import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from predictor import (
    AnalysisConfig,
    Cancellation,
    InputError,
    PredictorPool,
    RunCancelledError,
    RunError,
    RunTimeoutError,
    create_predictor,
)
from tests.models import dense_answer, eventually, load, onnx_model, through_handles, trained
from tests.oracle import assert_same, floats, paddle_outputs

X, FOREVER = floats(2, 4), np.array(2**60)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [("det", [(1, 3, 96, 160)]), ("rec", [(3, 3, 48, 320), (1, 3, 48, 75)]), ("cls", [(6, 3, 48, 192)])],
)
def test_trained_ocr_models_give_paddles_answer(name, shapes):
    model = load(trained(name))
    assert model.report.verification.status == "verified"
    for shape in shapes:
        strokes = np.where(floats(*shape[:2], shape[2] // 4, shape[3]).repeat(4, axis=2) > 1, -1, 1).astype("f")
        strokes[:, :, :12] = strokes[:, :, 40:] = 1
        assert_same(through_handles(model, strokes), paddle_outputs(trained(name), {"x": strokes}))


def test_the_signature(two_inputs):
    model = load(two_inputs)
    assert (model.get_input_count(), model.get_output_count()) == (2, 2)
    assert model.get_output_names() == ["fetch_name_0", "fetch_name_1"]
    assert model.inputs[1].shape == ("x1.dim0", "x1.dim1")
    assert model.get_input_tensor_shape() == {"x0": [-1, -1], "x1": [-1, -1]}


def test_metadata_of_an_onnx_model():
    proto = onnx.load_from_string(onnx_model("(float[batch] x) => (float[batch] y) { y = Neg(x) }"))
    proto.producer_name, proto.model_version = "me", 7
    proto.metadata_props.add(key="character", value="甲\n乙")
    model = load(proto.SerializeToString())
    metadata = model.get_model_metadata()
    assert (metadata.producer_name, metadata.version, metadata.custom_metadata_map) == (
        "me",
        7,
        {"character": "甲\n乙"},
    )
    assert model.outputs[0].shape == ("batch",)


def test_one_call_runs(two_inputs):
    model = load(two_inputs)
    product, total = model.get_output_names()
    assert_same(model.run([X, X + 1]), [X * (X + 1), X + (X + 1)])
    assert_same(model.run({"x1": X, "x0": X}, outputs=[total, product, total]), [X + X, X * X, X + X])
    for inputs, outputs, message in [
        ([X], None, "Expected 2 inputs"),
        ({"x0": X}, None, r"\['x1'\] are missing"),
        ({"x0": X, "x1": X, "y": X}, None, "no input 'y'"),
        ([X, X], ["z"], "no output 'z'"),
        ([X, X], total, "must be a list"),
    ]:
        with pytest.raises(InputError, match=message):
            model.run(inputs, outputs)


def test_a_time_limit(counter):
    model = load(counter)
    with pytest.raises(RunTimeoutError, match=r"0\.1 s"):
        model.run([X, FOREVER], timeout=0.1)
    assert model.run([X, np.array(3)], timeout=60)[0] == 3


def test_cancelling_stops_only_the_runs_in_progress(counter):
    model = load(counter)
    twin, token = model.clone(), Cancellation()
    with ThreadPoolExecutor() as pool:
        mine, theirs = pool.submit(model.run, [X, FOREVER]), pool.submit(twin.run, [X, FOREVER], cancellation=token)
        assert eventually(lambda: model.cancel() or mine.done())
        assert not theirs.done()
        token.cancel()
        assert isinstance(mine.exception(), RunCancelledError)
        assert isinstance(theirs.exception(), RunCancelledError)
        assert all(pool.map(lambda _: model.run([X, np.array(3)])[0] == 3, range(8)))


def test_awaiting_and_cancelling_a_task(counter):
    model = load(counter)

    async def main():
        results = await asyncio.gather(*(model.run_async([X, np.array(n)]) for n in range(5)))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(model.run_async([X, FOREVER]), 0.1)
        model.get_input_handle("x0").copy_from_cpu(X)
        model.get_input_handle("x1").copy_from_cpu(np.array(7))
        await model.run_async()
        return [result[0] for result in results]

    assert asyncio.run(main()) == list(range(5))  # Returning at all shows that the endless run stopped.
    assert model.get_output_handle(model.get_output_names()[0]).numpy() == 7


def test_clones_share_the_session_and_outlive_their_parent(dense):
    with load(dense) as model:
        twin = model.clone()
        session = weakref.ref(model.engine.session)
        assert twin.engine.session is session()
        through_handles(model, X)
        with pytest.raises(InputError, match="never fed"):
            twin.run()
    for call in (model.run, model.clone, model.get_input_handle("x0").numpy, lambda: model.run([X])):
        with pytest.raises(RunError, match="closed"):
            call()
    np.testing.assert_allclose(through_handles(twin, X)[0], dense_answer(X), atol=1e-5)
    twin.close()
    assert session() is None


def test_eight_threads_with_mixed_shapes_get_their_own_answers(convnet):
    model = load(convnet)
    images = [floats(1 + n % 3, 3, 8 + n, 30 - n) for n in range(8)]
    expected = [paddle_outputs(convnet, {"x0": image}) for image in images]
    barrier = threading.Barrier(8)

    def work(index):
        barrier.wait()
        for turn in range(40):
            twin = model.clone()
            assert_same(through_handles(twin, images[(index + turn) % 8]), expected[(index + turn) % 8])
            twin.try_shrink_memory(0 if turn % 8 == index else None)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_a_pool(dense):
    pool = PredictorPool(AnalysisConfig(dense), 3)
    assert len({id(model) for model in pool}) == 3
    assert pool.retrieve(0).engine is pool.retrieve(2).engine
    for index in (-1, 3):
        with pytest.raises(IndexError):
            pool.retrieve(index)
    with pytest.raises(ValueError, match="at least 1"):
        PredictorPool(AnalysisConfig(dense), 0)


def test_session_options_reach_onnx_runtime(convnet):
    calls = [("set_graph_optimization_level", "basic"), ("set_execution_mode", ort.ExecutionMode.ORT_PARALLEL)]
    calls += [("set_intra_op_num_threads", 1), ("set_inter_op_num_threads", 2), ("set_log_level", "error")]
    options = load(convnet, *calls).engine.session.get_session_options()
    assert options.graph_optimization_level == ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    assert options.execution_mode == ort.ExecutionMode.ORT_PARALLEL
    assert (options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level) == (1, 2, 3)
    with pytest.raises(ValueError, match=r"one of \['disable'"):
        AnalysisConfig().set_graph_optimization_level("max")


def test_profiles_speak_of_paddles_operators(convnet, tmp_path):
    model = load(convnet, ("enable_profile", tmp_path / "trace"))
    model.run([floats(1, 3, 8, 8)])
    assert any("conv2d" in event["name"] for event in json.loads(Path(model.end_profiling()).read_text()))


def test_a_config_is_reusable_and_does_not_change_its_predictors(dense, two_inputs):
    config = AnalysisConfig(dense)
    first, copy = create_predictor(config), AnalysisConfig(config)
    config.set_model(two_inputs)
    assert [model.get_input_count() for model in (first, create_predictor(copy), create_predictor(config))] == [1, 1, 2]


def test_buffers_with_sizes_as_paddle_takes_them(legacy_dense):
    program, params = ((legacy_dense / f"inference.{end}").read_bytes() for end in ("pdmodel", "pdiparams"))
    config = AnalysisConfig()
    config.set_model_buffer(program + b"padding", len(program), bytearray(params), len(params))
    assert config.model_from_memory()
    np.testing.assert_allclose(create_predictor(config).run([X])[0], dense_answer(X), atol=1e-5)
