"""The two sides of a comparison. Each run is forked, since a probe can crash or hang either."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from converters import graphs, native, runtime
from converters.converted import ConvertedModel
from converters.isolation import isolated, memory_files
from converters.loading import PaddleModel
from converters.options import Feeds
from converters.packing import unpack
from converters.program import Json, Op, Program, Value, fetch_json, op_json, parse_program, top_block, with_ops
from converters.verification.inner_values import InnerValues
from converters.verification.long_programs import FRESH_IDS, can_run_in_parts, run_in_parts
from converters.verification.unrolling import Unrolled, unroll
from converters.weights import write_weights

_LARGE_BYTES = 2**27


class RunFailed(Exception):
    """An engine rejected its inputs, crashed on them or did not finish."""


class CheckFailed(RunFailed):
    """Our graph refused its inputs on purpose."""


class OrtRunner:
    def __init__(self, model: ConvertedModel, libraries: Sequence[Path], half: bool = False) -> None:
        options = runtime.quiet_options(libraries)
        if len(model.weights) > _LARGE_BYTES:  # Packing would be one more copy, and changes only the speed.
            options.add_session_config_entry("session.disable_prepacking", "1")
        self._session = runtime.open_session(model.graph, model.weights, options)
        self.half_precision_outputs = _outputs_after_float16(model) if half else set()

    def run(self, feeds: Feeds, seconds: int) -> list[np.ndarray]:
        """Complex outputs keep their last axis of 2."""
        try:
            return isolated(self._run, feeds, seconds=seconds)
        except Exception as error:
            kind = CheckFailed if runtime.CHECK_MARK in str(error) else RunFailed
            raise kind(runtime.summary(error)) from None

    def _run(self, feeds: Feeds) -> list[np.ndarray]:
        real = {name: runtime.as_real(array) if array.dtype.kind == "c" else array for name, array in feeds.items()}
        values = {item.name: runtime.to_ort_value(real[item.name]) for item in self._session.get_inputs()}
        return [runtime.to_array(value) for value in self._session.run_with_ort_values(None, values)]


class Reference:
    """Native Paddle. With `is_edited`, it runs `document` and never the model's own program."""

    def __init__(self, model: PaddleModel, document: Json, is_edited: bool = False) -> None:
        self._model, self.document, self._is_edited = model, document, is_edited
        program = parse_program(document)
        self._is_long = not model.is_legacy and can_run_in_parts(program)
        # Paddle drops an input that an edit left unread, and then refuses to be fed it. So these are fetched too.
        self._kept_inputs = [op.results[0] for op in program.inputs if is_edited]

    def load_error(self) -> str:
        try:
            isolated(lambda: bool(native.create_native(self._model.program_path, self._model.params_path)))
        except Exception as error:
            return runtime.summary(error)
        return ""

    def run(self, feeds: Feeds, seconds: int, inner: Sequence[Value] = ()) -> list[np.ndarray]:
        """The outputs, then the values of `inner`, which are results of top-level operators."""
        if self._is_long:
            with contextlib.suppress(Exception):  # The whole program then gives its own answer, or its own error.
                return isolated(run_in_parts, self.document, self._model.weights, feeds, inner, seconds=seconds)
        try:
            if inner or self._is_edited:
                arrays = isolated(self._run_document, feeds, [*inner, *self._kept_inputs], seconds=seconds)
                return arrays[: len(arrays) - len(self._kept_inputs)]
            return isolated(native.run_fresh, self._model.program_path, self._model.params_path, feeds, seconds=seconds)
        except Exception as error:
            raise RunFailed(runtime.summary(error)) from None

    def _run_document(self, feeds: Feeds, inner: Sequence[Value]) -> list[np.ndarray]:
        block = top_block(self.document)
        outputs = sum(op["#"] == "1.fetch" for op in block["ops"])
        copies = {value.id: (FRESH_IDS + 2 * index, value.type) for index, value in enumerate(inner)}
        ops = []
        # A translation writes quantisation scales back to their parameters, which Paddle's predictor cannot load.
        for op in (op for op in block["ops"] if op["#"] != "0.set_parameter"):
            ops.append(op)
            wanted = [result["%"] for result in op["O"] if result["%"] in copies] if op["#"] != "p" else []
            # Copied at once, since a later operator may overwrite the value.
            ops += [op_json("1.assign", [number], [copies[number]], {}) for number in wanted]
        # Paddle sees a fetch only if its column is above all earlier ones.
        for column, (copy, kind) in enumerate(copies.values(), outputs):
            ops.append(fetch_json(copy, copy + 1, kind, f"inner.{column}", column))
        with memory_files({"edited.json": json.dumps(with_ops(self.document, ops)).encode(), "params": b""}) as folder:
            params = self._model.params_path
            if self._model.is_legacy:  # The translation drops parameters that no operator reads.
                params = folder / "params"
                names = [op["A"][3] for op in ops if op["#"] == "p"]
                write_weights(params, {name: self._model.weights[name] for name in names})
            return native.run_fresh(folder / "edited.json", params, feeds)


class Engines:
    """One program on both sides.

    `build(inner, replaced, plain)` makes another graph: with the values `inner` as further outputs, with the users of
    `replaced` reading further inputs, and if `plain` without rewrites. `convert` serves an edited program.
    """

    def __init__(
        self,
        program: Program,
        paddle: Reference,
        ours: OrtRunner,
        build: Callable[[tuple[Value, ...], tuple[Value, ...], bool], OrtRunner],
        convert: Callable[[Json], Engines],
    ) -> None:
        self.program, self.paddle, self.ours = program, paddle, ours
        self.values = InnerValues(program)
        self.build = functools.cache(build)
        self._convert = convert
        self.unrolled = functools.cache(self._unrolled)

    def _unrolled(self, op: Op, block: int, trips: int) -> tuple[Unrolled, Engines]:
        found = unroll(self.paddle.document, op, block, trips)
        return found, self._convert(found.document)


def _outputs_after_float16(model: ConvertedModel) -> set[int]:
    """The positions of the outputs that a float16 value leads to, by way of floats."""
    graph = unpack(model.graph, model.weights).graph
    after: set[ir.Value | None] = set()
    for node in graph:
        nested = [inner for subgraph in graphs.subgraphs(node) for inner in subgraph.all_nodes()]
        follows = any(after.intersection(reader.inputs) for reader in (node, *nested))
        for value in node.outputs:
            is_exact = value.dtype is not None and not value.dtype.is_floating_point()
            if value.dtype == ir.DataType.FLOAT16 or (follows and not is_exact):
                after.add(value)
    return {position for position, value in enumerate(graph.outputs) if value in after}
