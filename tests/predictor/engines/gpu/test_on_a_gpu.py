import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest

from predictor import OutOfMemoryError, PrecisionType, RunError
from predictor.engines.gpu import driver
from predictor.engines.gpu.tensorrt import TF32_VARIABLE
from tests.converters.rewrites.cuda_traps import TRAPS
from tests.models import dense_answer, load, through_handles, trained
from tests.oracle import assert_same, export, floats, paddle_outputs, weight

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not driver.usable_devices(), reason="needs an NVIDIA GPU")]
GPU = ("enable_use_gpu", 100, 0)


def tensorrt():
    if not any(driver.tensorrt_version()) or os.environ.get(TF32_VARIABLE) != "0":
        pytest.skip(f"needs TensorRT, and {TF32_VARIABLE}=0")
    return ["enable_tensorrt_engine"]


@pytest.mark.parametrize("kernels", [False, True])
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("name", ["det", "rec"])
def test_changing_and_repeating_shapes_give_paddles_answer(name, graphs, kernels):
    model = load(trained(name), GPU, ("enable_cuda_graphs", graphs), ("enable_gpu_kernels", kernels))
    assert bool(model.engine._kernels) == kernels
    for seed, width in enumerate((96, 320, 160, 224, *[128, 96] * 6)):
        image = floats(1, 3, 48 if name == "rec" else 64, width, seed=seed)
        np.testing.assert_allclose(model.run([image])[0], paddle_outputs(trained(name), {"x": image})[0], atol=1e-4)
    assert not graphs or model.engine._replayer._graphs, model.engine._replayer.failure


@pytest.mark.parametrize("provider", ["cuda", "tensorrt"])
@pytest.mark.parametrize("bad", [-1, 5])
def test_an_id_outside_the_table_is_refused(tmp_path, provider, bad):
    table = floats(5, 200)
    export(tmp_path, lambda ids: paddle.nn.functional.embedding(ids, weight(table)), np.array([[1, 2]]))
    model = load(tmp_path, GPU, *(tensorrt() if provider == "tensorrt" else ()))
    with pytest.raises(RunError, match="in embedding"):
        model.run([np.array([[1, bad]])])
    np.testing.assert_array_equal(model.run([np.array([[1, 4]])])[0][0], table[[1, 4]])


@pytest.mark.parametrize("name", TRAPS)
def test_what_cudas_own_kernels_get_wrong(tmp_path, name):
    _, function, *inputs = TRAPS[name]
    export(tmp_path, function, *inputs, dynamic="all")
    assert_same(load(tmp_path, GPU).run(inputs), paddle_outputs(tmp_path, {f"x{k}": x for k, x in enumerate(inputs)}))


def careless(folder):
    """Its kernels name no stream for their temporaries."""
    softmax = paddle.nn.functional.softmax
    export(folder, lambda x: softmax(paddle.einsum("ab,cb,cd->ad", x, x, x) / 100, axis=0), floats(300, 200))
    return folder, (300, 200)


@pytest.mark.parametrize("kernels", [False, True])
@pytest.mark.parametrize("is_careless", [False, True])
def test_clones_get_their_own_answers(tmp_path, kernels, is_careless):
    folder, shape = careless(tmp_path) if is_careless else (trained("rec"), (1, 3, 48, 160))
    model = load(folder, GPU, ("enable_gpu_kernels", kernels))
    inputs = [floats(*shape, seed=seed) for seed in range(4)]
    wanted = [paddle_outputs(folder, {model.get_input_names()[0]: x})[0] for x in inputs]

    def is_always_right(clone, x, want):
        return all(np.allclose(clone.run([x])[0], want, atol=1e-4) for _ in range(200))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_always_right, [model.clone() for _ in inputs], inputs, wanted))


@pytest.mark.parametrize("own_stream", [False, True])
def test_torch_tensors_stay_on_the_device(dense, own_stream):
    torch = pytest.importorskip("torch")
    model = load(dense, GPU, *[("set_exec_stream", stream := torch.cuda.Stream())] * own_stream)
    with torch.cuda.stream(stream):
        x = torch.ones(2**20, 4, device="cuda").cumprod(1) * 2
        result = torch.from_dlpack(model.run([x])[0])
    assert result.is_cuda
    np.testing.assert_allclose(result[-1].cpu(), dense_answer(np.full(4, 2)), atol=1e-4)


def test_memory(convnet):
    model = load(convnet, GPU, ("set_gpu_memory_limit", 1024))
    with pytest.raises(OutOfMemoryError):
        model.run([floats(1, 3, 4000, 4000)])
    model.run([floats(1, 3, 800, 800)])
    assert model.try_shrink_memory(0) > 200e6


def test_half(convnet):
    image = floats(2, 3, 32, 32)
    (result,) = through_handles(load(convnet, (*GPU, PrecisionType.Half)), image)
    np.testing.assert_allclose(result, paddle_outputs(convnet, {"x0": image})[0], rtol=0.02, atol=1e-3)


def test_tensorrt(convnet):
    image = floats(2, 3, 32, 32)
    assert_same(load(convnet, GPU, *tensorrt()).run([image]), paddle_outputs(convnet, {"x0": image}))
