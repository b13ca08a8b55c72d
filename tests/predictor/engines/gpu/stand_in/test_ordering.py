"""No run reads what is unfinished, or writes over what is still being read."""

import ctypes
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnxruntime.capi._pybind_state import SessionIOBinding

from predictor import AnalysisConfig, InputError, RunError, RunTimeoutError
from predictor.tensors import dlpack
from tests.models import eventually, load, onnx_model, through_handles
from tests.predictor.engines.gpu.stand_in.machine import (
    DOUBLING,
    ENDLESS,
    Foreign,
    Stream,
    count,
    on_gpu,
    overlapping,
    pretend,
    reset,
    rows,
    wrong_answers,
)


def test_clones_on_two_devices_get_their_own_answers():
    models = [on_gpu(DOUBLING, device=device) for device in (0, 1)]
    reset()
    assert wrong_answers([model.clone() for model in models for _ in range(4)], runs=500) == 0
    assert count("waits for 0") == count("waits for 1") == 0


def through_a_sequence(outputs="", rest=""):
    """Its copy of `x` lies in a buffer that the arena takes for free before the stream has come to it."""
    return onnx_model(f"""(float[N, 2] x) => (float[N, 8] y {outputs})
        <float[2, 8] w = {{{", ".join("1" * 16)}}}, int64 first = {{0}}> {{
        held = SequenceConstruct(x)
        again = SequenceAt(held, first)
        y = MatMul(again, w)
        {rest}
    }}""")


def test_clones_take_turns_where_a_kernel_names_no_stream():
    model = load(through_a_sequence(), ("enable_use_gpu", 100, 0), ("enable_gpu_kernels", False))
    pretend("microseconds in a handle", 500)
    assert wrong_answers([model.clone() for _ in range(4)], runs=100) == 0


def test_a_result_from_the_cpu_lands_in_no_buffer_that_is_in_use():
    model = on_gpu(through_a_sequence(", float[N, 2] z", "z = Hardmax(x)"))
    for value in (3, 4, 5):
        y, z = model.run([rows(value, 512)])
        assert (y == 2 * value).all() and (z == [1, 0]).all()
    assert model.run([Foreign.of(rows(1))])[1].device.kind == "cuda"


def test_an_output_may_be_an_input_or_a_constant():
    model = on_gpu(onnx_model("(float[N, 2] x) => (float[N, 2] x, float[2] c) <float[2] c = {1, 2}> {}"))
    assert [result.sum() for result in model.run([rows(5)])] == [20, 3]


def test_a_binding_is_given_nothing_to_copy(monkeypatch):
    """It would copy on a stream that another run may take."""
    bind, copies = SessionIOBinding.bind_ortvalue_input, []

    def counted(*args):
        before = count("copies")
        bind(*args)
        copies.append(count("copies") - before)

    monkeypatch.setattr(SessionIOBinding, "bind_ortvalue_input", counted)
    for x in (rows(3), Foreign.of(rows(3), 0), Foreign.of(rows(3), 1)):
        assert (on_gpu(DOUBLING, device=1).run([x])[0].copy() == 6).all()
    for n in (np.array(0), Foreign.of(np.array(0))):  # A loop reads its count on the host.
        assert on_gpu(ENDLESS).run([np.full(1, 5, "f"), n])[0].copy() == 5
    assert copies == [0] * 7


@pytest.mark.parametrize("stream", [None, 0, 1, 2])
@pytest.mark.parametrize(("device", "inputs_device"), [(0, 0), (1, 1), (1, 0)])
@pytest.mark.parametrize("has_own_stream", [False, True])
def test_a_run_waits_for_another_librarys_write(stream, device, inputs_device, has_own_stream):
    model = on_gpu(DOUBLING, *[("set_exec_stream", stream)] * (stream is not None), device=device)
    x = Foreign.of(rows(1), inputs_device, Stream(inputs_device) if has_own_stream else None)
    model.get_input_handle("x").share_external_data(x)
    x.write_later(rows(7))
    Stream(1 - inputs_device)  # The thread's current device is now the other one.
    model.run()
    assert (model.get_output_handle("y").copy_to_cpu() == 14).all()
    x.write_later(rows(8))
    assert (model.get_input_handle("x").copy_to_cpu() == 8).all()


def test_on_the_users_stream_only_that_stream_waits():
    stream, x = Stream(), Foreign.of(rows(1), stream=Stream())
    model = on_gpu(DOUBLING, ("set_exec_stream", stream))
    reset()
    x.write_later(rows(7))
    assert (model.run([x])[0].copy() == 14).all()
    assert (count("last stream"), count("waits for 0")) == (stream.address.value, 0)


def test_a_stream_lives_as_long_as_its_predictor_and_stays_in_its_process():
    stream = Stream()
    model, alive = on_gpu(DOUBLING, ("set_exec_stream", stream)), weakref.ref(stream)
    del stream
    reset()
    assert alive()
    assert pickle.loads(pickle.dumps(model)).settings.gpu.stream == 0
    with pytest.raises(TypeError, match="takes a CUDA stream or its address"):
        AnalysisConfig().set_exec_stream("main")


@pytest.mark.parametrize(
    "graph",
    [
        "(float[1, 1, 4, 4] x) => (float[1, 1, 3, 3] y) { y = AveragePool <kernel_shape = [2, 2]> (x) }",
        "(float[1, 1, 4, 4] x) => (float[1, 1, 4, 1] y) <float[4, 1] w = {1, 2, 3, 4}> { y = MatMul(x, w) }",
    ],
    ids=["cuDNN", "cuBLAS"],
)
def test_clones_on_the_users_stream_never_use_a_handle_at_once(graph):
    model = on_gpu(overlapping(graph), ("set_exec_stream", Stream()))
    pretend("microseconds in a handle", 2000)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: model.clone().run([np.ones((1, 1, 4, 4), "f")]), range(40)))
    assert (count("handle uses"), count("shared handle uses")) == (40, 0)


def test_a_result_is_not_reused_while_its_consumer_has_reads_queued():
    model, stream = on_gpu(DOUBLING), Stream()
    kept = Foreign.of(rows(0), stream=stream)
    through_handles(model, rows(1))
    kept.write_later(Foreign.from_dlpack(model.get_output_handle("y"), stream))
    for _ in range(4):
        through_handles(model, rows(5))
    assert (kept.numpy() == 2).all()


def test_a_result_that_its_consumer_changes_is_waited_for():
    model = on_gpu(DOUBLING)
    (result,) = model.run([Foreign.of(rows(1))])
    view = Foreign.from_dlpack(result, Stream())
    assert view.value.data_ptr() == result.value.data_ptr()
    view.write_later(rows(5))
    assert (model.run([result])[0].copy() == 10).all()


def test_one_predictors_output_feeds_another_where_it_lies():
    first, second = on_gpu(DOUBLING), on_gpu(DOUBLING)
    through_handles(first, rows(1))
    result = first.get_output_handle("y")
    reset()
    second.get_input_handle("x").share_external_data(result)
    second.run()
    assert count("copies") == count("waits for 0") == 0
    assert (second.get_output_handle("y").copy_to_cpu() == 4).all()
    assert repr(result).startswith("Tensor('y', on cuda, shape=[2, 2]")
    with pytest.raises(RunError, match="predictor is on the CPU"):
        load(DOUBLING, "disable_rewrites").run([result])


def test_a_time_limit_stops_a_loop_and_a_run_that_waits_for_its_turn():
    model, x = on_gpu(ENDLESS, ("set_exec_stream", Stream())), np.ones(1, "f")
    with pytest.raises(RunTimeoutError):
        model.run([x, np.array(2**60)], timeout=0.05)
    busy = model.clone()
    with ThreadPoolExecutor(1) as pool:
        reset()
        pool.submit(busy.run, [x, np.array(2**60)])
        try:
            assert eventually(lambda: count("copies"))
            with pytest.raises(RunTimeoutError):
                model.run([x, np.array(1)], timeout=0.05)
        finally:
            busy.cancel()


def test_a_strided_tensor_is_a_clear_error():
    class Transposed(Foreign):
        def __dlpack__(self, stream=None):
            capsule = rows(1).T.__dlpack__()
            ctypes.c_int.from_address(dlpack._address(capsule, b"dltensor") + 8).value = 2  # On CUDA.
            return capsule

    with pytest.raises(InputError, match=r"must be contiguous.*Use \.contiguous\(\)"):
        on_gpu(DOUBLING).run([Transposed.of(rows(1))])


@pytest.mark.parametrize(
    ("kind", "x"),
    [
        ("float", np.zeros(0, "f")),
        ("float", np.arange(8, dtype="f")[::2]),
        ("bool", np.array([True, False])),
        ("bfloat16", np.array([1.5, 3], ml_dtypes.bfloat16)),
        ("string", np.array(["a", "b"], object)),
    ],
)
def test_every_kind_of_input_arrives(kind, x):
    model = on_gpu(onnx_model(f"({kind}[N] x) => ({kind}[1, N] y) <int64[1] a = {{0}}> {{ y = Unsqueeze(x, a) }}"))
    np.testing.assert_array_equal(model.run([x])[0], x[None], strict=True)


def test_an_input_with_a_default_arrives():
    graph = onnx.load_from_string(DOUBLING)
    graph.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [2, 2]))
    model = on_gpu(graph.SerializeToString())
    assert (model.run({"x": rows(1)})[0] == 2).all()
    reset()
    assert (model.run({"x": rows(1), "w": rows(3)})[0] == 6).all()
    assert count("waits for 0") == 1
