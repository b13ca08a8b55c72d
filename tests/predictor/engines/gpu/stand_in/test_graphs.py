from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import onnx
import pytest

from converters.converted import ROWS_KEY
from predictor import Cancellation, RunCancelledError
from predictor.tensors import cuda_calls
from tests.predictor.engines.gpu.stand_in.machine import (
    DOUBLING,
    ENDLESS,
    Foreign,
    Stream,
    count,
    in_a_new_thread,
    on_gpu,
    pretend,
    reset,
    rows,
    wrong_answers,
)

GRAPHS = "enable_cuda_graphs"


def with_rows_apart(model):
    model = onnx.load_from_string(model)
    onnx.helper.set_model_props(model, {ROWS_KEY: "true"})
    return model.SerializeToString()


ROWS = with_rows_apart(DOUBLING)


def repeat(model, *feeds):
    """Whether the last of some equal runs was a replay."""
    for _ in range(5):
        before = count("graph launches")
        model.run(feeds)
    return count("graph launches") > before


def test_graphs_are_off_unless_asked_for():
    assert not repeat(on_gpu(ROWS), rows(1))


def test_replays_read_their_inputs_and_their_results_last():
    model, x = on_gpu(ROWS, GRAPHS), Foreign.of(rows(0), stream=Stream())
    assert repeat(model, rows(1))
    reset()
    held = []
    for value in range(3):
        x.write_later(rows(value))
        held += model.run([x])
    assert [result.copy()[0, 0] for result in held] == [0, 2, 4]
    assert count("graph launches") == 3
    assert (on_gpu(DOUBLING).run(held[-1:])[0].copy() == 8).all()


def test_the_first_four_shapes_each_keep_their_graph():
    model, sizes = on_gpu(ROWS, GRAPHS), (1, 300, 2, 40, 5)
    assert [repeat(model, rows(1, size)) for size in sizes] == [True] * 4 + [False]
    reset()
    for size in sizes:
        np.testing.assert_array_equal(model.run([rows(size, size)])[0], rows(2 * size, size))
    assert count("graph launches") == 4


def test_a_cancelled_run_is_not_replayed():
    model, cancellation = on_gpu(ROWS, GRAPHS), Cancellation()
    assert repeat(model, rows(1))
    reset()
    cancellation.cancel()
    with pytest.raises(RunCancelledError):
        model.run([rows(1)], cancellation=cancellation)
    assert count("graph launches") == 0


def test_shrinking_and_closing_free_the_graphs_and_only_their_device_is_opened():
    before, large = count("bytes on 1"), rows(1, 2**19)
    models = [in_a_new_thread(lambda: on_gpu(ROWS, GRAPHS, device=1))]
    assert in_a_new_thread(lambda: repeat(models[0], large))
    in_a_new_thread(lambda: models[0].try_shrink_memory(0))
    assert count("bytes on 1") - before < large.nbytes
    assert in_a_new_thread(lambda: repeat(models[0], large))
    in_a_new_thread(lambda: models.pop().close())
    assert (count("bytes on 1"), count("calls on 0")) == (before, 0)


def test_other_predictors_keep_out_of_a_capture():
    model, other = on_gpu(ROWS, GRAPHS), on_gpu(DOUBLING)
    (result,) = other.run([Foreign.of(rows(1))])
    pretend("microseconds in a handle", 5000)
    with ThreadPoolExecutor(1) as pool:
        capturing = pool.submit(lambda: any(repeat(model, rows(1)) for _ in range(200)))
        while not wait([capturing], timeout=0.001).done:
            assert (result.copy() == 2).all()
    assert capturing.result()
    assert count("calls during a capture") == 0


def test_a_capture_is_put_off_while_another_thread_uses_cuda():
    model = on_gpu(ROWS, GRAPHS)
    with cuda_calls.using(1):
        assert not in_a_new_thread(repeat, model, rows(1))
    assert repeat(model, rows(1))


def test_clones_share_the_graphs():
    model = on_gpu(ROWS, GRAPHS)
    assert repeat(model, rows(1, 512))
    assert wrong_answers([model.clone() for _ in range(4)], runs=200) == 0


def test_what_is_never_replayed():
    assert not repeat(on_gpu(ROWS, GRAPHS, ("set_gpu_memory_limit", 100)), rows(1))
    assert not repeat(on_gpu(ROWS, GRAPHS, ("set_exec_stream", Stream())), rows(1))
    assert not repeat(on_gpu(DOUBLING, GRAPHS), rows(1))  # Nothing says that its input's shape decides the others.
    assert not repeat(on_gpu(with_rows_apart(ENDLESS), GRAPHS), np.ones(1, "f"), np.array(1))
