"""Which device is opened, and what is allocated there."""

import ctypes

import numpy as np
import pytest

from predictor import OutOfMemoryError
from predictor.engines.gpu import cuda as engine
from tests.models import through_handles
from tests.predictor.engines.gpu.stand_in.machine import DOUBLING, count, cuda, in_a_new_thread, on_gpu, rows

MB = 2**20
LARGE = 2**19  # Rows in 4 MB.


def test_a_predictor_on_the_second_gpu_never_opens_the_first():
    models = [in_a_new_thread(lambda: on_gpu(DOUBLING, device=1))]
    for size in (1, 2, 3, 4, 5, *[LARGE // 8] * 6):
        in_a_new_thread(lambda size=size: models[0].get_input_handle("x").copy_from_cpu(rows(1, size)))
        in_a_new_thread(lambda: models[0].run())
        assert (in_a_new_thread(lambda: models[0].get_output_handle("y").copy_to_cpu()) == 2).all()
    in_a_new_thread(lambda: models[0].try_shrink_memory(0))
    in_a_new_thread(lambda: models.pop().close())
    assert count("calls on 1") > 0
    assert count("calls on 0") == 0


def test_the_threads_current_device_is_left_as_it_was():
    cuda.cudaSetDevice(0)
    with on_gpu(DOUBLING, device=1) as model:
        model.run([rows(1)])
        model.try_shrink_memory(0)
    cuda.cudaGetDevice(ctypes.byref(current := ctypes.c_int()))
    assert current.value == 0


def test_the_limit_holds_for_everything_and_a_run_past_it_is_a_clear_error():
    before = count("bytes on 0")
    model = on_gpu(DOUBLING, ("set_gpu_memory_limit", 11))
    for size in (2 * LARGE, 4 * LARGE):  # No room for the result, and none for the input.
        with pytest.raises(OutOfMemoryError, match="CUDA ran out of memory"):
            model.run([rows(1, size)])
        assert count("bytes on 0") - before < 2 * MB
    for size in (1, 2, 3, 4, 5, *[LARGE] * 6):
        assert (model.run([rows(1, size)])[0] == 2).all()
    assert count("most bytes on 0") - before <= 11 * MB


def test_shrinking_and_closing_free_the_device():
    before, model = count("bytes on 0"), on_gpu(DOUBLING)
    model.run([rows(1, LARGE)])
    assert model.try_shrink_memory(100) == 0
    assert model.try_shrink_memory(1) >= 8 * MB
    assert count("bytes on 0") - before < 2 * MB
    through_handles(model, rows(1, LARGE))
    model.close()
    assert count("bytes on 0") == before


def test_a_result_outlives_its_predictor():
    before, model = count("bytes on 0"), on_gpu(DOUBLING)
    through_handles(model, rows(1))
    (result,) = model.run([model.get_output_handle("y")])
    model.close()
    np.testing.assert_array_equal(result.copy(), rows(4))
    del result
    assert count("bytes on 0") == before


def test_changing_shapes_lead_to_one_measurement(monkeypatch):
    costs, measure = iter([1.0, 2.0]), engine.expected_seconds
    monkeypatch.setattr(engine, "expected_seconds", lambda *args: measure(*args) and next(costs))
    model, searches = on_gpu(DOUBLING), []
    for size in range(1, 12):
        np.testing.assert_array_equal(model.run([rows(size, size)])[0], rows(2 * size, size))
        searches.append(model.engine.session.get_provider_options()["CUDAExecutionProvider"]["cudnn_conv_algo_search"])
    assert searches == ["HEURISTIC"] * 4 + ["DEFAULT"] * 7


def test_large_inputs_take_turns_in_pinned_memory_and_none_is_written_over():
    model = on_gpu(DOUBLING)
    x, y, addresses = model.get_input_handle("x"), model.get_output_handle("y"), set()
    for value in range(6):
        x.copy_from_cpu(rows(value, LARGE - value))
        addresses.add(x.numpy().ctypes.data)
        model.run()
        assert (y.copy_to_cpu() == 2 * value).all()
    assert len(addresses) == 2 and not x.numpy().flags.owndata
    held = []
    for value in range(4):
        x.copy_from_cpu(rows(value, LARGE * (1 + value % 2)))
        held.append(x.numpy()[1:])
        model.run()
    assert x.numpy().flags.owndata
    model.close()
    assert [np.unique(view).tolist() for view in held] == [[0], [1], [2], [3]]
