"""Runs a graph for a comparison. Each run is forked, since a probe can crash or hang it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from converters import runtime
from converters.converted import ConvertedModel
from converters.graph import graphs
from converters.graph.packing import unpack
from converters.options import Feeds
from converters.runtime import control
from converters.worker.isolation import isolated

_LARGE_BYTES = 2**27


class RunFailed(Exception):
    """An engine rejected its inputs, crashed on them or did not finish."""

    @property
    def is_timeout(self) -> bool:
        return "SIGALRM" in str(self)


class CheckFailed(RunFailed):
    """Our graph refused its inputs on purpose."""


class OrtRunner:
    def __init__(self, model: ConvertedModel, libraries: Sequence[Path], half: bool = False) -> None:
        options = runtime.quiet_options(libraries)
        if len(model.weights) > _LARGE_BYTES:  # Packing would be one more copy, and changes only the speed.
            options.add_session_config_entry("session.disable_prepacking", "1")
        self.has_kernels = model.kernels is not None
        if model.kernels:
            control.register_kernels(options, model.kernels.library)
        self._session = runtime.open_session(model.graph, model.weights, options)
        self.output_names = [output.name for output in self._session.get_outputs()]
        self.half_precision_outputs = _outputs_after_float16(model) if half else set()

    def run(self, feeds: Feeds, seconds: int, threads: int = 1, shrink: int = 0) -> list[np.ndarray]:
        """Complex outputs keep their last axis of 2. Our kernels plan for `threads`, though one does all the work."""
        feeds = feeds | {control.CONTROL_INPUT: control.control_words(threads, shrink)}
        try:
            return isolated(self._run, feeds, seconds=seconds)
        except Exception as error:
            kind = CheckFailed if runtime.CHECK_MARK in str(error) else RunFailed
            raise kind(runtime.summary(error)) from None

    def _run(self, feeds: Feeds) -> list[np.ndarray]:
        real = {name: runtime.as_real(array) if array.dtype.kind == "c" else array for name, array in feeds.items()}
        values = {item.name: runtime.to_ort_value(real[item.name]) for item in self._session.get_inputs()}
        return [runtime.to_array(value) for value in self._session.run_with_ort_values(None, values)]


def _outputs_after_float16(model: ConvertedModel) -> set[int]:
    """The positions of the outputs that a float16 value leads to, by way of floats."""
    graph = unpack(model.graph, model.weights).graph
    after: set[ir.Value | None] = set()
    for node in graph:
        follows = bool(after.intersection(graphs.read_by(node)))
        for value in node.outputs:
            is_exact = value.dtype is not None and not value.dtype.is_floating_point()
            if value.dtype == ir.DataType.FLOAT16 or (follows and not is_exact):
                after.add(value)
    return {position for position, value in enumerate(graph.outputs) if value in after}
