"""The two sides of a comparison. Each run is forked, since a probe can crash or hang either."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from converters import native, runtime
from converters.converted import ConvertedModel
from converters.isolation import isolated, memory_files
from converters.loading import PaddleModel
from converters.options import Feeds
from converters.program import Json, Value, fetch_json, op_json, parse_program, top_block, with_ops
from converters.verification.stretches import FRESH_IDS, can_run_in_stretches, run_in_stretches
from converters.weights import write_weights

_LARGE_BYTES = 2**27


class RunFailed(Exception):
    """An engine rejected its inputs, crashed on them or did not finish."""


class OrtRunner:
    def __init__(self, model: ConvertedModel, libraries: Sequence[Path]) -> None:
        options = runtime.quiet_options(libraries)
        if len(model.weights) > _LARGE_BYTES:  # Packing would be one more copy, and changes only the speed.
            options.add_session_config_entry("session.disable_prepacking", "1")
        self._session = runtime.open_session(model.graph, model.weights, options)

    def run(self, feeds: Feeds, seconds: int) -> list[np.ndarray]:
        """Complex outputs keep their last axis of 2."""
        try:
            return isolated(self._run, feeds, seconds=seconds)
        except Exception as error:
            raise RunFailed(runtime.summary(error)) from None

    def _run(self, feeds: Feeds) -> list[np.ndarray]:
        real = {name: runtime.as_real(array) if array.dtype.kind == "c" else array for name, array in feeds.items()}
        values = {item.name: runtime.to_ort_value(real[item.name]) for item in self._session.get_inputs()}
        return [runtime.to_array(value) for value in self._session.run_with_ort_values(None, values)]


class Reference:
    """Native Paddle."""

    def __init__(self, model: PaddleModel, document: Json) -> None:
        self._model, self._document = model, document
        self._is_long = not model.is_legacy and can_run_in_stretches(parse_program(document))

    def load_error(self) -> str:
        try:
            isolated(lambda: bool(native.create_native(self._model.program_path, self._model.params_path)))
        except Exception as error:
            return runtime.summary(error)
        return ""

    def run(self, feeds: Feeds, seconds: int, taps: Sequence[Value] = ()) -> list[np.ndarray]:
        """The outputs, then the values of `taps`, which are results of top-level operators."""
        if self._is_long:
            with contextlib.suppress(Exception):  # The whole program then gives its own answer, or its own error.
                return isolated(run_in_stretches, self._document, self._model.weights, feeds, taps, seconds=seconds)
        try:
            if taps:
                return isolated(self._run_tapped, feeds, taps, seconds=seconds)
            return isolated(native.run_fresh, self._model.program_path, self._model.params_path, feeds, seconds=seconds)
        except Exception as error:
            raise RunFailed(runtime.summary(error)) from None

    def _run_tapped(self, feeds: Feeds, taps: Sequence[Value]) -> list[np.ndarray]:
        block = top_block(self._document)
        outputs = sum(op["#"] == "1.fetch" for op in block["ops"])
        copies = {value.id: (FRESH_IDS + 2 * index, value.type) for index, value in enumerate(taps)}
        ops = []
        for op in block["ops"]:
            ops.append(op)
            tapped = [result["%"] for result in op["O"] if result["%"] in copies] if op["#"] != "p" else []
            # Copied at once, since a later operator may overwrite the value.
            ops += [op_json("1.assign", [number], [copies[number]], {}) for number in tapped]
        # Paddle sees a fetch only if its column is above all earlier ones.
        for column, (copy, kind) in enumerate(copies.values(), outputs):
            ops.append(fetch_json(copy, copy + 1, kind, f"tap.{column}", column))
        with memory_files({"tapped.json": json.dumps(with_ops(self._document, ops)).encode(), "params": b""}) as folder:
            params = self._model.params_path
            if self._model.is_legacy:  # The translation drops parameters that no operator reads.
                params = folder / "params"
                names = [op["A"][3] for op in ops if op["#"] == "p"]
                write_weights(params, {name: self._model.weights[name] for name in names})
            return native.run_fresh(folder / "tapped.json", params, feeds)
