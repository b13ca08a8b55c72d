"""The two sides of a comparison. Each run is forked, since a probe can crash or hang either."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Sequence

import numpy as np

from converters import runtime
from converters.options import Feeds
from converters.paddle_model import native
from converters.paddle_model.opening import PaddleModel
from converters.paddle_model.outputs import lod_outputs
from converters.paddle_model.program import (
    Json,
    Op,
    Program,
    Value,
    fetch_json,
    op_json,
    parse_program,
    top_block,
    with_ops,
)
from converters.paddle_model.weights import write_weights
from converters.runtime.memory_files import memory_files
from converters.verification.inner_values import InnerValues
from converters.verification.long_programs import FRESH_IDS, can_run_in_parts, run_in_parts
from converters.verification.ort_runner import OrtRunner, RunFailed
from converters.verification.unrolling import Unrolled, unroll
from converters.worker.isolation import Child, in_background, isolated

_HUGE_BYTES = 2**30  # Of weights. Each of Paddle's runs holds a copy, so they must not overlap.

Run = Child[list[np.ndarray]]


class Reference:
    """Native Paddle. With `is_edited`, it runs `document` and never the model's own program."""

    def __init__(self, model: PaddleModel, document: Json, is_edited: bool = False) -> None:
        self._model, self.document, self._is_edited = model, document, is_edited
        program = parse_program(document)
        self._is_long = not model.is_legacy and can_run_in_parts(program)
        # Only a PIR program shows inner values, and a translation is no proof of what the original gives.
        self.shows_values_with_outputs = is_edited or not model.is_legacy
        # Paddle drops an input that an edit left unread, and then refuses to be fed it. So these are fetched too.
        self._kept_inputs = [op.results[0] for op in program.inputs if is_edited]

    def load_error(self) -> str:
        try:
            isolated(lambda: bool(native.create_native(self._model.program_path, self._model.params_path)))
        except Exception as error:
            return runtime.summary(error)
        return ""

    def run(self, feeds: Feeds, inner: Sequence[Value] = (), started: Run | None = None) -> list[np.ndarray]:
        """The outputs, then the values of `inner`, which are results of top-level operators."""
        try:
            return started.result() if started else isolated(self._run, feeds, inner)
        except Exception as error:
            raise RunFailed(runtime.summary(error)) from None

    def start(self, feeds: Feeds, inner: Sequence[Value]) -> Run | None:
        """Gives `run` a head start, if there is room."""
        is_huge = self._model.params_path.stat().st_size > _HUGE_BYTES
        return None if is_huge else in_background(self._run, feeds, inner)

    def _run(self, feeds: Feeds, inner: Sequence[Value]) -> list[np.ndarray]:
        if self._is_long:
            with contextlib.suppress(Exception):  # The whole program then gives its own answer, or its own error.
                return isolated(run_in_parts, self.document, self._model.weights, feeds, inner)
        if inner or self._is_edited:
            arrays = self._run_document(feeds, [*inner, *self._kept_inputs])
            return arrays[: len(arrays) - len(self._kept_inputs)]
        outputs = native.run_fresh(self._model.program_path, self._model.params_path, feeds)
        return outputs + lod_outputs(outputs, self.document)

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
        found = unroll(self.paddle.document, op, block, trips, self.values.entering(op))
        return found, self._convert(found.document)
