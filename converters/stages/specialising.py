"""The second stage: turns a portable graph into the one for a target, and checks it. It needs no Paddle."""

from __future__ import annotations

import collections
import copy
import gc
import traceback
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from converters import runtime
from converters.converted import ConvertedModel
from converters.graph import graphs, onnx_files
from converters.graph.builder import Builder
from converters.graph.nodes import placeholder
from converters.graph.packing import pack
from converters.kernels.compiler import compile_regions
from converters.options import ConversionOptions, Target
from converters.precision import half
from converters.rewrites import rewrite
from converters.runtime.instruction_sets import INSTRUCTION_SETS
from converters.sources.files import OnnxSource
from converters.verification.against_portable import Edit, compare_with_portable
from converters.verification.ort_runner import OrtRunner
from converters.worker.channel import Channel


def warm_up() -> None:
    Builder().Abs(placeholder(np.int64, [1]))


def specialise_job(
    channel: Channel, portable: ConvertedModel | OnnxSource, options: ConversionOptions, target: Target
) -> ConvertedModel | str:
    return specialise(portable, options, target, channel.report_progress)


def specialise(
    portable: ConvertedModel | OnnxSource,
    options: ConversionOptions,
    target: Target,
    progress: Callable[[str], None] = lambda _: None,
) -> ConvertedModel | str:
    """The specialised model, or why there is none."""
    progress(f"specialising for {target}")
    try:
        if isinstance(portable, OnnxSource):
            portable = onnx_files.read(portable, options.ort_libraries)
        return _Specialisation(portable, options, target).run(progress)
    except Exception as error:  # A fault of ours must not keep the portable graph from running.
        traceback.print_exc()
        return runtime.summary(error) or type(error).__name__


class _Specialisation:
    def __init__(self, portable: ConvertedModel, options: ConversionOptions, target: Target) -> None:
        self._portable, self._options, self._target = portable, options, target

    def run(self, progress: Callable[[str], None]) -> ConvertedModel | str:
        specialised = self._build()
        gc.collect()  # The graph holds a copy of the rearranged weights.
        runner = OrtRunner(specialised, self._options.ort_libraries)
        if not self._options.verify:
            return specialised
        if self._target.half:  # A CPU would run float16 nodes in float32, and see none of their rounding.
            runner = self._runner()
        progress("comparing with the portable graph")
        difference = compare_with_portable(self._portable, runner, self._runner, self._options)
        verification = specialised.report.verification
        verification.max_error = max(verification.max_error, difference.error)
        return difference.problem or specialised

    def _runner(self, edit: Edit | None = None) -> OrtRunner:
        return OrtRunner(self._build(edit, emulate=True), self._options.ort_libraries, self._target.half)

    def _build(self, edit: Edit | None = None, emulate: bool = False) -> ConvertedModel:
        target, report = self._target, copy.deepcopy(self._portable.report)
        model = onnx_files.editable(self._portable)
        graph = model.graph
        if edit:
            edit(graph)
        if self._options.rewrite and not report.rewrite_failure:
            counts = collections.Counter(report.rewrites) + collections.Counter(rewrite(graph, target.device))
            report.rewrites = dict(counts)
        if target.half:
            half.to_half(graph, target.float32_ops, emulate)
        if target.half_io and not emulate:
            half.with_half_edges(graph)
        kernels = (
            compile_regions(graph, INSTRUCTION_SETS[target.instruction_set], [target.precisions])
            if target.instruction_set
            else None
        )
        graphs.finish(graph)
        return replace(pack(model, report), kernels=kernels)
