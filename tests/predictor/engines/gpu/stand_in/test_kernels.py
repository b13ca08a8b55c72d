"""Our own kernels are loaded, launched and unloaded. The stand-in refuses a launch on another device's memory."""

import paddle
import pytest

from converters.runtime.instruction_sets import CUDA_HOST
from predictor import RewriteWarning, RunError
from tests.models import load
from tests.oracle import export, floats, weight
from tests.predictor.engines.gpu.stand_in.machine import Stream, count, pretend

pytestmark = pytest.mark.skipif(not CUDA_HOST.runs_here, reason="needs our kernels")
IMAGE = floats(2, 3, 9, 11)


def on_device(convnet, *calls):
    return load(convnet, ("enable_use_gpu", 100, 1), *calls)


def test_they_stay_on_their_device_until_the_predictor_closes(convnet):
    model = on_device(convnet)
    assert model.run([IMAGE])[0].shape == (2, 4)
    assert count("launches") == len(model.engine._kernels.layers)
    assert count("modules on 1") == len(model.engine._kernels.ptx) > 0 == count("calls on 0")
    model.close()
    assert count("modules on 1") == 0


def test_they_run_on_the_users_stream(convnet):
    on_device(convnet, ("set_exec_stream", stream := Stream(1))).run([IMAGE])
    assert count("launches") and count("last stream") == stream.address.value


def test_a_graph_captures_them(tmp_path):
    export(tmp_path, lambda x: paddle.nn.functional.conv2d(x, weight(floats(8, 3, 3, 3))), IMAGE)
    model = on_device(tmp_path, "enable_cuda_graphs")
    for _ in range(6):
        model.run([IMAGE])
    launches = count("launches")
    model.run([IMAGE])
    assert count("graph launches") and count("launches") == launches, model.engine._replayer.failure


def test_a_launch_that_fails_is_an_error(convnet):
    pretend("launch status", 701)
    with pytest.raises(RunError, match="could not launch"):
        on_device(convnet).run([IMAGE])


def test_cudnn_takes_over_where_the_driver_has_no_compiler(convnet):
    pretend("compiler status", 221)
    with pytest.warns(RewriteWarning, match="does not compile them .CUDA error 221"):
        assert on_device(convnet).engine._kernels is None


@pytest.mark.parametrize("call", ["enable_tf32", ("enable_gpu_kernels", False)])
def test_settings_that_leave_them_out(convnet, call):
    on_device(convnet, call)
    assert count("modules on 1") == 0
