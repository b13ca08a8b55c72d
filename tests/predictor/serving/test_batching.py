import asyncio
import functools
import threading

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("prometheus_client")
import orjson

from predictor import AnalysisConfig
from predictor.batching import is_proved, probes_agree
from predictor.serving import http_codec, served
from predictor.serving.calls import Call, Request, Signature
from predictor.serving.protocol import Limits, RequestError
from predictor.serving.repository import ModelEntry
from predictor.serving.runner import Runner
from predictor.serving.scheduler import Scheduler
from predictor.serving.telemetry import Metrics, ModelMetrics
from predictor.serving.tensors import WireTensor
from predictor.sharing import SharedEngines
from predictor.tensors.specs import TensorSpec
from tests.models import load, onnx_model
from tests.oracle import export, floats, ints, weight

TABLE = floats(5, 3)


def outcomes_of_a_burst(model, requests):
    """Holds the one worker until all are queued. Returns each outcome, and the rows of each run."""
    released, runs = threading.Event(), []
    model.engine.after_run.append(lambda feeds: (released.wait(), runs.append(len(feeds["x0"]))))

    async def main():
        runner = functools.partial(Runner, model, None, None, SharedEngines(model.settings, print), Limits())
        scheduler = Scheduler(runner, 1, True, Limits(), ModelMetrics(Metrics(), "m"))
        names, tasks = tuple(model.get_output_names()), []
        for x in requests:
            tasks.append(asyncio.create_task(scheduler.infer(Call({"x0": x}, names, 30, may_share_a_run=True))))
            await asyncio.sleep(0.05 if len(tasks) == 1 else 0)
        released.set()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
        scheduler.retire()
        return outcomes

    return asyncio.run(main()), runs


@pytest.fixture
def lookup(tmp_path):
    return load(
        export(tmp_path, lambda ids: paddle.nn.functional.embedding(ids, weight(TABLE)), ints(2, 2), dynamic="all")
    )


def test_waiting_requests_of_one_shape_share_a_run(lookup):
    requests = [ints(*shape, seed=n) for n, shape in enumerate([(1, 2), (1, 2), (1, 7), (3, 2), (4, 2), (1, 2)])]
    outcomes, runs = outcomes_of_a_burst(lookup, requests)
    assert runs == [1, 8, 1, 1]
    for (result,), ids in zip(outcomes, requests):
        np.testing.assert_array_equal(result, TABLE[ids])


def test_one_bad_request_fails_alone(lookup):
    outcomes, _ = outcomes_of_a_burst(lookup, [np.array([[n]]) for n in (0, 1, 99, 2)])
    assert [isinstance(outcome, RequestError) for outcome in outcomes] == [False, False, True, False]
    np.testing.assert_array_equal(outcomes[3][0], TABLE[[[2]]])


def test_rows_that_do_not_line_up_go_to_no_other_caller(tmp_path):
    """Even if batching had been allowed by mistake."""
    detector = load(export(tmp_path, lambda x: x[x > 0], floats(2, 3)))
    requests = [floats(1, 3, seed=seed) for seed in range(4)]
    for (found,), x in zip(outcomes_of_a_burst(detector, requests)[0], requests):
        np.testing.assert_array_equal(found, x[x > 0])


def test_lod_and_undeclared_sizes_never_share_a_run():
    specs = [TensorSpec("x", np.dtype("f"), (None, 2), loose_axes=(1,))]

    def may_share(shape, **parameters):
        tensor = WireTensor("x", "FP32", shape, parameters, np.zeros(shape, "f").tobytes())
        return Signature(specs, specs, Limits()).call_for(Request("", {}, [tensor], {})).may_share_a_run

    assert [may_share([3, 2]), may_share([3, 2], lod="[[0, 1, 3]]"), may_share([3, 5])] == [True, False, False]


def batches(graph):
    model = served.load(ModelEntry(model="m", workers=1), lambda _: AnalysisConfig(graph), ModelMetrics(Metrics(), "m"))
    model.scheduler.retire()
    return model.scheduler.batching


def rowwise(body):
    return onnx_model(f"(float[n, 4] x) => (float[n, 4] y) {{ {body} }}")


def test_batching_needs_the_proof():
    """No probe is large enough to show that this graph mixes rows."""
    graph = rowwise("top = ReduceMax(x) c = Constant<value_float = 1e6>() d = Sub(top, c) r = Relu(d) y = Add(x, r)")
    assert probes_agree(load(graph), {"x": floats(1, 4)})
    assert not batches(graph)
    assert batches(rowwise("y = Softmax(x)"))


@pytest.mark.parametrize(
    "body", ["y = Softmax<axis = 0>(x)", "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)"]
)
def test_batching_needs_the_probes(body, monkeypatch):
    """Even if the proof were wrong."""
    assert not is_proved(load(rowwise(body)))
    monkeypatch.setattr(served, "is_proved", lambda model: True)
    assert not batches(rowwise(body))


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=6,
)
PARAMETERS = JSON | st.dictionaries(
    st.sampled_from(["binary_data_size", "binary_data", "timeout", "lod", "classification"]), JSON | st.integers(0, 9)
)
TENSOR = st.fixed_dictionaries(
    {"name": st.just("x") | JSON, "shape": st.lists(st.integers(0, 2), max_size=2) | JSON},
    optional={"data": JSON, "parameters": PARAMETERS},
)


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(
    st.sampled_from([("FP32", "f"), ("INT8", "b"), ("BYTES", "O")]),
    TENSOR,
    PARAMETERS,
    JSON | st.lists(TENSOR, max_size=1),
    st.binary(max_size=8),
)
def test_any_request_is_read_or_refused_with_a_cause(kind, tensor, parameters, outputs, tail):
    specs = [TensorSpec("x", np.dtype(kind[1]), None)]
    for extra in ({}, {"parameters": parameters}, {"outputs": outputs}, {"id": outputs}):
        text = orjson.dumps({"inputs": [tensor | {"datatype": kind[0]}]} | extra)
        try:
            parsed = Signature(specs, specs, Limits()).call_for(http_codec.parse(text + tail, len(text)))
            assert (list(parsed.feeds["x"].shape), parsed.feeds["x"].dtype) == (tensor["shape"], specs[0].dtype)
        except RequestError as error:
            assert error.status in (400, 413)
