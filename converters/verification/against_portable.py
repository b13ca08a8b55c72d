"""Runs a specialised graph beside the portable graph that it was made from."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir

from converters.converted import ConvertedModel
from converters.graph import graphs, kinds, nodes, onnx_files
from converters.options import ConversionOptions, Feeds
from converters.runtime import tolerance
from converters.runtime.tolerance import Difference
from converters.samples import probes
from converters.samples.inputs import Input, kind_by_name, recorded_probes
from converters.verification.ort_runner import OrtRunner, RunFailed

Arrays = list[np.ndarray]
Edit = Callable[[ir.Graph], None]

_PROBE_SECONDS = 20  # A made-up input can keep a loop from ever ending.
_TRIES_FOR_FINITE = 3
_LOOK_BACK = 8
# Threads, and how far the limits shrink: whole tensors, shares of them, and the bands and rings of large inputs.
_PLANS = ((1, 0), (2, 3), (3, 7), (1, 7))


class PortableCheck:
    """`ours` runs the specialised graph, and `rebuild` specialises an edited one."""

    def __init__(
        self,
        portable: ConvertedModel,
        ours: OrtRunner,
        rebuild: Callable[[Edit], OrtRunner],
        options: ConversionOptions,
    ) -> None:
        self._portable, self._ours, self._rebuild, self._libraries = portable, ours, rebuild, options.ort_libraries
        self._reference = OrtRunner(portable, self._libraries)
        self._seconds = 0 if options.samples else _PROBE_SECONDS
        self._plans: Sequence[tuple[int, int]] = _PLANS
        self._in_int16: Collection[str] = ()
        series = [iter([sample]) for sample in options.samples] or self._probes()
        self._accepted = list(filter(None, map(self._first_accepted, series)))

    def compare(self, explain: bool = True) -> Difference:
        """With no problem, the graphs agree on inputs that could have shown one."""
        if not self._accepted:
            return Difference(1, "no generated input suits the model, so they cannot be checked; give it samples")
        error = 0.0
        for feeds, want in self._accepted:
            try:
                difference = self._difference(feeds, want)
            except RunFailed as failure:
                return Difference(1, f"the specialised graph fails where the portable one does not: {failure}")
            if difference.problem:
                return (explain and self._first_divergence(feeds)) or difference
            error = max(error, difference.error)
        return Difference(error)

    def holds_with(self, in_int16: Collection[str]) -> bool:
        """A quick look at switchable kernels."""
        self._plans, self._in_int16 = _PLANS[:1], in_int16
        return not self.compare(explain=False).problem

    def _probes(self) -> list[Iterator[Feeds]]:
        """First the shapes on which the model agreed with Paddle, if it says."""
        model = onnx_files.editable(self._portable)
        guesses = probes.series(list(map(_described, model.graph.inputs)), least_length=1)
        if not (recorded := recorded_probes(model.metadata_props)):
            return guesses
        known = [probes.with_shapes(recorded.inputs, shapes) for shapes in recorded.shapes]
        return list(map(itertools.chain, known, guesses)) or guesses

    def _first_accepted(self, series: Iterator[Feeds]) -> tuple[Feeds, Arrays] | None:
        """With the portable graph's outputs, which are finite if a few tries can make them so."""
        found = []
        for feeds in series:
            try:
                found.append((feeds, want := self._reference.run(feeds, self._seconds)))
            except RunFailed as failure:
                if failure.is_timeout:
                    break
                continue
            if all(np.isfinite(array).all() for array in want) or len(found) == _TRIES_FOR_FINITE:
                break
        return found[-1] if found else None

    def _difference(self, feeds: Feeds, want: Arrays) -> Difference:
        difference = self._compare(self._ours, self._reference, feeds, {}, want)
        if not difference.problem and not any(map(tolerance.proves_little, want)):
            return difference
        return self._around_losses(feeds) or difference

    def _first_divergence(self, feeds: Feeds) -> Difference | None:
        with contextlib.suppress(RunFailed):
            if (found := self._look_inside(_every_value)(feeds)) and found.problem:
                return found
        return None

    def _compare(self, ours: OrtRunner, reference: OrtRunner, feeds: Feeds, given: Feeds, want: Arrays) -> Difference:
        error = 0.0
        for threads, shrink in self._plans if ours.has_kernels else _PLANS[:1]:
            got = ours.run(feeds | given, self._seconds, threads, shrink, self._in_int16)
            if (difference := self._judge(got, want, len(given), ours, reference, feeds)).problem:
                return difference
            error = max(error, difference.error)
        return Difference(error)

    def _judge(
        self, got: Arrays, want: Arrays, inner_count: int, ours: OrtRunner, reference: OrtRunner, feeds: Feeds
    ) -> Difference:
        def judge(sensitivities: list[float]) -> Difference:
            error, outputs = 0.0, len(want) - inner_count
            for position in (*range(outputs, len(want)), *range(outputs)):  # In the order in which they are computed.
                found = tolerance.compare(
                    got[position], want[position], ours.rounded_by(position), sensitivities[position]
                )
                if found.problem:
                    return replace(found, problem=f"{reference.output_names[position]} is {found.problem}")
                error = max(error, found.error)
            return Difference(error)

        if not (difference := judge([0] * len(want))).problem:
            return difference
        rng = np.random.default_rng(0)
        rounded = {name: tolerance.with_rounding_errors(array, rng) for name, array in feeds.items()}
        try:
            again, moved = (reference.run(inputs, self._seconds) for inputs in (feeds, rounded))
        except RunFailed:
            return difference
        return judge(list(map(tolerance.sensitivity_of, want, again, moved)))

    @functools.cached_property
    def _around_losses(self) -> Callable[[Feeds], Difference | None]:
        return self._look_inside(_values_before_losses)

    def _look_inside(self, choose: Callable[[ir.Graph], list[ir.Value]]) -> Callable[[Feeds], Difference | None]:
        """A comparison that includes the chosen values. It gives None if it would add nothing.

        Ours goes on from the portable graph's values, so that no near-tie can fall one way here and another there.
        """
        model = ir.from_proto(onnx.load_from_string(bytes(self._portable.graph)))
        present = {value.name for node in model.graph for value in node.outputs}
        graph = onnx_files.editable(self._portable).graph
        names = [name for value in choose(graph) if (name := value.name or "") in present]
        if not names and not any(node.op_type in kinds.RANDOM for node in graph.all_nodes()):
            return lambda _: None
        _watch(model.graph, names, replace_them=False)
        reference = OrtRunner(replace(self._portable, graph=ir.to_proto(model).SerializeToString()), self._libraries)
        ours = self._rebuild(functools.partial(_watch, names=names, replace_them=True))

        def compare(feeds: Feeds) -> Difference:
            want = reference.run(feeds, self._seconds)
            given = dict(zip(map(_given_name, names), want[len(want) - len(names) :]))
            return self._compare(ours, reference, feeds, given, want)

        return compare


def _described(value: ir.Value) -> Input:
    assert value.name is not None and value.dtype is not None
    shape = tuple(size if isinstance(size, int) and size >= 0 else None for size in value.shape or ())
    return Input(value.name, value.dtype.numpy(), shape, kind_by_name(value.name))


def _every_value(graph: ir.Graph) -> list[ir.Value]:
    """The floats that depend on the values of an input."""
    varying = dict.fromkeys(graph.inputs)
    for node in graph:
        if node.op_type not in ("Shape", "Size") and any(value in varying for value in graphs.read_by(node)):
            varying |= dict.fromkeys(node.outputs)
    return [
        value
        for value in varying
        if value.type == ir.TensorType(ir.DataType.FLOAT) and value.producer() and value.uses()
    ]


def _values_before_losses(graph: ir.Graph) -> list[ir.Value]:
    """The operands of whatever is discontinuous, and of the last few nodes that lose information."""
    values = _every_value(graph)
    decisive = {value for node in graph if _is_discontinuous(node) for value in graphs.read_by(node)}
    lossy = [value for value in values if any(node.op_type in kinds.SATURATING for node in value.consumers())]
    return [value for value in values if value in decisive or value in lossy[-_LOOK_BACK:]]


def _is_discontinuous(node: ir.Node) -> bool:
    if node.op_type == "Cast":
        return node.outputs[0].dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE)
    return bool(node.domain or graphs.subgraphs(node)) or node.op_type in kinds.DISCONTINUOUS


def _watch(graph: ir.Graph, names: list[str], replace_them: bool) -> None:
    """Makes outputs of the named values, and fixes the seed of random numbers."""
    by_name = {value.name: value for node in graph for value in node.outputs}
    for name in names:
        value = by_name[name]
        if replace_them:
            given = ir.Value(name=_given_name(name), type=value.type, shape=value.shape and value.shape.copy())
            graph.inputs.append(given)
            value.replace_all_uses_with(given)
        graph.append(copy := nodes.identity(value))
        label = (by_name[name].producer() or copy).name or ""
        copy.outputs[0].name = f"the result of {label.partition('/')[0] or 'a node'} ({name})"
        graph.outputs.append(copy.outputs[0])
    for node in graph.all_nodes():
        if node.op_type in kinds.RANDOM and node.op_type != "Dropout":
            node.attributes.add(ir.AttrFloat32("seed", 1))


def _given_name(name: str) -> str:
    return f"the given value {name}"
