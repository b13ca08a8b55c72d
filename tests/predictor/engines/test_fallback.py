import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import psutil
import pytest

from predictor import AnalysisConfig, ConversionError, FallbackWarning, InputError, RunError, RunTimeoutError
from predictor import create_predictor as create
from tests.models import eventually, load, through_handles
from tests.oracle import assert_same, export, floats, paddle_outputs


def feeds(seed):
    return {"x0": floats(3, 3, seed=seed), "x1": np.array([seed % 3])}


def on_paddle(config):
    with pytest.warns(FallbackWarning):
        return create(config)


def refuse(*_):
    raise ValueError("not today")


@pytest.fixture(scope="module")
def native(unconvertible):
    with on_paddle(AnalysisConfig(unconvertible)) as model:
        yield model


def test_the_report_names_the_operator_and_its_place(unconvertible):
    report = AnalysisConfig(unconvertible).check_convert_to_onnx()
    assert not report
    assert [(blocker.operator, blocker.location) for blocker in report.blockers] == [("pd_op.eigh", "operator #4")]
    with pytest.raises(ConversionError, match=r"pd_op\.eigh \(operator #4\)") as raised:
        load(unconvertible)
    assert raised.value.report == pickle.loads(pickle.dumps(raised.value)).report == report


def test_one_warning_says_why_and_bytes_work(unconvertible):
    config = AnalysisConfig((unconvertible / "inference.json").read_bytes())
    expected = paddle_outputs(unconvertible, feeds(0))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = create(config)
        assert_same(model.clone().run(feeds(0)), expected)
    assert [("eigh" in str(item.message), item.filename) for item in caught] == [(True, __file__)]
    assert model.backend == "paddle"
    child = psutil.Process(model.engine._pid)
    model.close()
    assert eventually(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


def test_threads_and_later_runs_get_their_own_answers(native, unconvertible):
    """Paddle itself mixes up threads, and its index_put repeats the first run's values."""
    expected = [paddle_outputs(unconvertible, feeds(seed)) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: through_handles(native, *feeds(n % 4).values()), range(16)))
    for index, result in enumerate(results):
        assert_same(result, expected[index % 4])


def test_errors_leave_it_usable(native, unconvertible):
    with pytest.raises(InputError, match="expected dtype"):
        native.run([floats(3, 3, dtype="float64"), np.array([0])])
    killed = native.engine._pid
    psutil.Process(killed).kill()
    assert eventually(lambda: not native.engine._worker.alive)
    assert_same(native.run(feeds(1)), paddle_outputs(unconvertible, feeds(1)))
    assert native.engine._pid != killed
    with pytest.raises(RunError, match="needs ONNX Runtime"):
        native.end_profiling()


def test_the_child_gives_memory_back_only_above_the_budget(tmp_path):
    config = AnalysisConfig(export(tmp_path, lambda x: paddle.sin(x * x.T), floats(2, 1)))
    config.register_lowering("sin", refuse)
    model, x = on_paddle(config), floats(4096, 1)  # The child keeps the result, of 64 MB.
    model.run([x])
    assert model.try_shrink_memory(1000) == 0
    assert model.try_shrink_memory(16) > 60 * 2**20
    assert_same(model.run([x[:3]]), [np.sin(x[:3] * x[:3].T)])


def test_a_time_limit(counter):
    config = AnalysisConfig(counter)
    config.register_lowering("sin", refuse)
    model = on_paddle(config)
    with pytest.raises(RunTimeoutError):
        model.run([floats(2, 4), np.array(2**60)], timeout=0.3)
    assert model.run([floats(2, 4), np.array(3)])[0] == 3
