"""Builds small Paddle models and compares their conversion with native Paddle."""

import contextlib
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import paddle
import pytest

from converters import runtime
from converters.assembly.assembler import Assembler, Blocked
from converters.errors import ChildDiedError
from converters.graph import graphs
from converters.graph.checks import settle_checks
from converters.lowerings.releases import paddle_before
from converters.paddle_model.native import run_fresh
from converters.paddle_model.opening import open_model
from converters.paddle_model.program import parse_program
from converters.repairs import repair
from converters.sources.finding import find_model
from converters.worker.isolation import isolated


def floats(*shape, low=-2.0, high=2.0, dtype="float32", seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).uniform(low, high, shape)).astype(dtype)


def ints(*shape, low=0, high=5, dtype="int64", seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).integers(low, high, shape)).astype(dtype)


def bools(*shape, seed=0):
    return np.asarray(floats(*shape, seed=seed) > 0)


def weight(array):
    """A parameter of the model being built."""
    initializer = paddle.nn.initializer.Assign(array)
    return paddle.create_parameter(array.shape, array.dtype.name, default_initializer=initializer)


def legacy_op(kind, inputs, outputs=("Out",), dtypes=("float32",), **attrs):
    """Appends an operator to a legacy program. Most of today's Python API can build only PIR."""
    helper = paddle.base.layer_helper.LayerHelper(kind)
    results = [helper.create_variable_for_type_inference(dtype) for dtype in dtypes]
    helper.append_op(type=kind, inputs=inputs, outputs=dict(zip(outputs, results, strict=True)), attrs=attrs)
    return results if len(results) > 1 else results[0]


@dataclass
class Case:
    name: str
    function: object
    inputs: tuple
    dynamic: object
    more: tuple
    legacy: bool
    traced: bool
    declines: str


def since(major, minor, reason="it lacks the operator or argument"):
    """A mark that skips a test on an older Paddle."""
    return pytest.mark.skipif(paddle_before(major, minor), reason=f"Paddle before {major}.{minor}: {reason}")


def case(name, function, *inputs, dynamic=(0,), more=(), legacy=False, traced=False, declines="", marks=()):
    """One row of a differential table: `function` maps Paddle tensors like `inputs` to one or more outputs.

    dynamic: the axes exported as unknown: a tuple for every input, a list with a tuple for each input, or "all".
    more: further tuples of inputs, run through the same conversion.
    legacy: export a .pdmodel rather than PIR.
    traced: export with paddle.jit.save, for a Layer factory or a `def` with Python control flow.
    declines: a pattern that the refusal must match, for a use that has no conversion.
    marks: pytest's, such as `since(3, 3)`.
    """
    row = Case(name, function, inputs, dynamic, tuple(more), legacy, traced, declines)
    return pytest.param(row, id=name, marks=marks)


def export(folder, function, *inputs, dynamic=(0,), legacy=False, traced=False):
    """Saves `function` as folder/inference.*, with inputs x0, x1, ...; returns the folder."""
    specs = []
    for index, array in enumerate(inputs):
        axes = range(array.ndim) if dynamic == "all" else dynamic[index] if isinstance(dynamic, list) else dynamic
        shape = [-1 if axis in axes else size for axis, size in enumerate(array.shape)]
        specs.append(paddle.static.InputSpec(shape, array.dtype.name, f"x{index}"))
    prefix = str(Path(folder) / "inference")
    # Forked, because building a program changes Paddle's global state and a bad one can abort.
    if not traced:
        isolated(_save_static, prefix, function, specs, legacy)
        return Path(folder)
    # Paddle's tracing of loops fails or crashes in a few layouts of the heap, so each attempt has another.
    for attempt in range(3):
        with contextlib.suppress(Exception):  # The error's type varies.
            isolated(_save_traced, prefix, function, specs, attempt)
            return Path(folder)
    isolated(_save_traced, prefix, function, specs, 3)
    return Path(folder)


def _save_traced(prefix, function, specs, attempt):
    _ballast = [np.empty(size % 1000, "u1") for size in range(attempt * 5000)]
    paddle.seed(0)
    if isinstance(function, type) or not function.__code__.co_argcount:
        function = function()
        function.eval()
    paddle.jit.save(paddle.jit.to_static(function, input_spec=specs, full_graph=True), prefix)


def _save_static(prefix, function, specs, legacy):
    paddle.enable_static()
    paddle.seed(0)
    with paddle.pir_utils.OldIrGuard() if legacy else contextlib.nullcontext():
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, startup):
            feeds = [paddle.static.data(spec.name, spec.shape, spec.dtype) for spec in specs]
            fetches = paddle.utils.flatten(function(*feeds))
            executor = paddle.static.Executor(paddle.CPUPlace())
            executor.run(startup)
            paddle.static.save_inference_model(prefix, feeds, fetches, executor, program=main)


def paddle_outputs(folder, feeds):
    with open_model(find_model(folder)) as model:
        with contextlib.suppress(ChildDiedError):  # Paddle's executor now and then crashes in nested loops.
            return isolated(run_fresh, model.program_path, model.params_path, feeds, seconds=60)
        return isolated(run_fresh, model.program_path, model.params_path, feeds, seconds=60)


def plain_graph(folder, overrides=None):
    """The conversion before any rewrite."""
    with open_model(find_model(folder)) as model:
        program = parse_program(model.document(), model.is_legacy)
        repair(program)
        graph = Assembler(program, model.weights, overrides or {}).build()
    graphs.prune(graph)
    settle_checks(graph)
    return graph


def session_for(graph):
    proto = ir.to_proto(graphs.as_model(graph))
    onnx.checker.check_model(proto)
    return runtime.open_session(proto.SerializeToString(), b"", runtime.quiet_options())


# Written out here, so that loosening the product's tolerance cannot loosen the tests'.
# For each dtype: a share of the value itself, and a share of the largest value in its tensor.
BOUNDS = {
    "float16": (1e-2, 1e-3), "bfloat16": (5e-2, 5e-3),
    "float32": (1e-3, 1e-4), "complex64": (1e-3, 1e-4),
    "float64": (1e-6, 1e-7), "complex128": (1e-6, 1e-7),
}  # fmt: skip


def difference(got, want):
    """How `got` is another answer than `want`, or nothing."""
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{got.dtype}{list(got.shape)} for {want.dtype}{list(want.shape)}"
    if want.dtype.name in BOUNDS:
        relative, of_largest = BOUNDS[want.dtype.name]
        got, want = (x.astype(np.complex128 if want.dtype.kind == "c" else np.float64) for x in (got, want))
        sizes = np.where(np.isfinite(want), np.abs(want), 0)
        largest = sizes.max(initial=0)
        if (
            want.ndim == 2 and want.shape[0] > 1 and want.shape[1] <= 12
        ):  # A table, whose columns have their own scales.
            largest = np.maximum(sizes.max(axis=0), largest / 100)
        with np.errstate(all="ignore"):
            wrong = ~np.isclose(got, want, rtol=relative, atol=of_largest * largest, equal_nan=True)
    else:
        wrong = got != want
    return f"{wrong.sum()} of {wrong.size} differ: {got[wrong][:3]} for {want[wrong][:3]}" if wrong.any() else ""


def assert_same(got, want):
    assert len(got) == len(want)
    for index, (ours, theirs) in enumerate(zip(got, want)):
        problem = difference(ours, theirs)
        assert not problem, f"output {index}: {problem}\nours:\n{ours}\nPaddle's:\n{theirs}"


def check(row):
    """Exports a table row, converts it, and runs it beside Paddle."""
    with tempfile.TemporaryDirectory() as folder:
        export(folder, row.function, *row.inputs, dynamic=row.dynamic, legacy=row.legacy, traced=row.traced)
        if row.declines:
            with pytest.raises(Blocked, match=row.declines):
                plain_graph(folder)
            return
        session = session_for(plain_graph(folder))
        names = [item.name for item in session.get_inputs()]
        for inputs in (row.inputs, *row.more):
            feeds = {name: inputs[int(name[1:])] for name in names}
            assert_same(results := session.run(None, feeds), paddle_outputs(folder, feeds))
            for declared, result in zip(session.get_outputs(), results):  # Later operators rely on these sizes.
                sizes = zip(declared.shape, np.shape(result))
                assert all(size == real for size, real in sizes if isinstance(size, int)), declared.shape
