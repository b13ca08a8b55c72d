"""Runs a graph for a comparison. Each run is forked, since a probe can crash or hang it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from converters import runtime
from converters.converted import ConvertedModel
from converters.graph import graphs
from converters.graph.packing import unpack
from converters.options import CPU_PRECISIONS, Feeds
from converters.runtime import control, tolerance
from converters.verification.loop_limits import ENDLESS, with_limited_loops
from converters.worker.isolation import isolated

_LARGE_BYTES = 2**27


class RunFailed(Exception):
    """An engine rejected its inputs, or crashed on them."""


class CheckFailed(RunFailed):
    """Our graph refused its inputs on purpose."""


class Endless(CheckFailed):
    """A loop passed its limit of trips."""


class OrtRunner:
    def __init__(
        self, model: ConvertedModel, libraries: Sequence[Path], half: bool = False, limits_loops: bool = False
    ) -> None:
        options = runtime.quiet_options(libraries)
        if len(model.weights) > _LARGE_BYTES:  # Packing would be one more copy, and changes only the speed.
            options.add_session_config_entry("session.disable_prepacking", "1")
        self.has_kernels = model.kernels is not None
        if model.kernels:
            control.register_kernels(options, model.kernels.library)
        graph = with_limited_loops(model.graph) if limits_loops else model.graph
        self._session = runtime.open_session(graph, model.weights, options)
        self.output_names = [output.name for output in self._session.get_outputs()]
        self._labels = [label for label, *_ in model.kernels.layers] if model.kernels else []
        self._cause = tolerance.HALF_PRECISION if half else tolerance.INT16
        has_integers = model.kernels and model.kernels.lowest
        self._rounded = _outputs_after_rounding(model) if half or has_integers else set()

    def rounded_by(self, position: int) -> list[str]:
        """For `tolerance.compare`."""
        return [self._cause] if position in self._rounded else []

    def run(self, feeds: Feeds, threads: int = 1, shrink: int = 0, in_int16: Collection[str] = ()) -> list[np.ndarray]:
        """Complex outputs keep their last axis of 2. Our kernels plan for `threads`, though one does all the work.

        If they are switchable, all but the layers `in_int16` run in float32.
        """
        forms = [CPU_PRECISIONS.index("int16" if label in in_int16 else "fp32") for label in self._labels]
        feeds = feeds | {control.CONTROL_INPUT: control.control_words(threads, shrink, forms=forms)}
        try:
            return isolated(self._run, feeds)
        except Exception as error:
            if runtime.CHECK_MARK + ENDLESS in str(error):
                raise Endless(runtime.summary(error)) from None
            kind = CheckFailed if runtime.CHECK_MARK in str(error) else RunFailed
            raise kind(runtime.summary(error)) from None

    def _run(self, feeds: Feeds) -> list[np.ndarray]:
        real = {name: runtime.as_real(array) if array.dtype.kind == "c" else array for name, array in feeds.items()}
        values = {item.name: runtime.to_ort_value(real[item.name]) for item in self._session.get_inputs()}
        return [runtime.to_array(value) for value in self._session.run_with_ort_values(None, values)]


def _outputs_after_rounding(model: ConvertedModel) -> set[int]:
    """The positions of the outputs that a float16 value or a product of integers leads to, by way of floats."""
    graph = unpack(model.graph, model.weights).graph
    after: set[ir.Value | None] = set()
    for node in graph:
        follows = bool(after.intersection(graphs.read_by(node))) or _has_integers(node, model)
        for value in node.outputs:
            is_exact = value.dtype is not None and not value.dtype.is_floating_point()
            if value.dtype == ir.DataType.FLOAT16 or (follows and not is_exact):
                after.add(value)
    return {position for position, value in enumerate(graph.outputs) if value in after}


def _has_integers(node: ir.Node, model: ConvertedModel) -> bool:
    if model.kernels and node.domain == control.DOMAIN:
        return any(name in CPU_PRECISIONS[1:] for *_, name in model.kernels.regions[node.attributes["index"].as_int()])
    return any(_has_integers(inner, model) for graph in graphs.subgraphs(node) for inner in graph)
