"""Finds the layers in a graph, and groups them into regions that ONNX Runtime can run as single nodes."""

from __future__ import annotations

import collections
import contextlib
import functools
import graphlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from converters.errors import Decline
from converters.graph import formulas, graphs, nodes
from converters.graph.builder import Builder, Var
from converters.graph.formulas import Size, Symbol
from converters.graph.size_rules import NotKnown, Operation
from converters.graph.sizes import checked_by
from converters.kernels.fusing import fuse
from converters.kernels.layers.dense import Dense
from converters.kernels.layers.layer import MAX_WEIGHT_BYTES, Check, Layer, Tensor
from converters.kernels.layers.pixels import Arrange, Transpose
from converters.kernels.layers.winograd import Winograd
from converters.kernels.ordering import ordered
from converters.kernels.planning import MAX_TENSORS
from converters.kernels.readers import READERS
from converters.kernels.views import Network

Shapes = dict[ir.Value, tuple[Any, ...]]
Step = Layer | ir.Node


@dataclass
class Region:
    layers: list[Layer]
    tensors: list[Tensor]  # Those that come in, then each layer's.
    inputs: Shapes  # Those that are needed only for their sizes have None for each.
    outputs: Shapes
    unknowns: dict[Symbol, tuple[ir.Value, int]]
    batch: Size
    checks: list[Check]


def find_regions(graph: ir.Graph, gpu_layers: Collection[type[Layer]] = ()) -> list[Region]:
    """Their outputs take the place of the values that they stand for, and have no node yet."""
    network = Network(gpu_layers)
    for raw in list(graph):
        _read(network, raw)
    demand = _Demand(network, graph)
    layers = [layer for layer in network.layers if layer in demand.layers]
    for layer in reversed(layers):  # A copy that was made for one reader may serve an earlier one too.
        for source in filter(None, (read.tensor.layer for read in layer.reads)):
            source.position = min(source.position, layer.position)
    layers = ordered(fuse(sorted(layers, key=lambda layer: layer.position)))
    for old, new in demand.exports.items():
        old.replace_all_uses_with(new)
    for tensor in (read.tensor for layer in layers for read in layer.reads if read.tensor.value in demand.exports):
        tensor.value = demand.exports[tensor.value]  # type: ignore[index]
    graphs.prune(graph, keeping=[value for layer in layers for value in _values_read(layer)])
    groups = _grouped(layers)
    owners = {layer: index for index, group in enumerate(groups) for layer in group}
    for layer in layers:
        for tensor in (read.tensor for read in layer.reads if read.tensor.value is None):
            if tensor.layer is not None and owners[tensor.layer] != owners[layer]:
                tensor.value = _new_value(network, (*tensor.sizes, tensor.channels))
    return [_region(network, group) for group in groups]


def _read(network: Network, raw: ir.Node) -> None:
    node = Operation(network.analysis, raw)
    network.label = (raw.name or "").rpartition("/")[0] or raw.name or raw.op_type
    network.position += 1
    for reader in READERS.get(node.op_type, ()):
        with contextlib.suppress(Decline, NotKnown, IndexError):
            found = reader(network, node)
            views = found if isinstance(found, list) else [found]
            # A size that only running the node would tell cannot be known before the region starts.
            if not any(value in raw.outputs for view in views for value, _ in _unknowns(view.shape).values()):
                network.views.update(zip(raw.outputs, views))
                network.origins.update(dict.fromkeys(raw.outputs, (network.position, network.label)))
                return


def _unknowns(sizes: Iterable[Size]) -> dict[Symbol, tuple[ir.Value, int]]:
    """Each is the size of some value's axis."""
    return {symbol: symbol.name for size in sizes for symbol in _needed_unknowns(size)}  # type: ignore[misc]


@functools.lru_cache(4096)
def _needed_unknowns(size: Size) -> tuple[Symbol, ...]:
    return tuple(formulas.needed_unknowns(size))


def _sizes_used(layer: Layer) -> list[Size]:
    sizes = [size for tensor in (layer.output, *(read.tensor for read in layer.reads)) for size in tensor.sizes]
    return sizes + [size for check in layer.checks() for size in (check.size, check.other)] + layer.stated_sizes


def _values_read(layer: Layer) -> list[ir.Value]:
    """Those that ONNX Runtime must have made before it runs."""
    given = [read.tensor.value for read in layer.reads if read.tensor.layer is None and read.tensor.value]
    return given + [value for value, _ in _unknowns(_sizes_used(layer)).values()]


class _Demand:
    """Goes back from the graph's outputs, to find the layers that are needed and the values that they must give out."""

    def __init__(self, network: Network, graph: ir.Graph) -> None:
        self._network = network
        self.layers: set[Layer] = set()
        self.exports: dict[ir.Value, ir.Value] = {}
        seen: set[ir.Value] = set()
        pending: list[ir.Value | Layer] = [*graph.outputs]
        while pending:
            item = pending.pop()
            if isinstance(item, Layer) and item not in self.layers:
                self.layers.add(item)
                pending += [*_values_read(item), *(read.tensor.layer for read in item.reads if read.tensor.layer)]
            elif isinstance(item, ir.Value) and item not in seen:
                seen.add(item)
                pending += self._makers(item, graph)

    def _makers(self, value: ir.Value, graph: ir.Graph) -> Sequence[ir.Value | Layer]:
        network, raw = self._network, value.producer()
        if raw is None or raw.graph is not graph:
            return []
        if value in network.views:
            network.position, network.label = network.origins[value]
            if (tensor := network.exported(network.views[value])) is not None and tensor.layer is not None:
                tensor.value = self.exports[value] = _new_value(network, network.shape(value))
                tensor.layer.stated_sizes = list(network.shape(value))
                return [tensor.layer]
        if raw.op_type not in ("Shape", "Size") or not self._is_passed_over(raw.inputs[0]):
            return graphs.read_by(raw)
        items = network.analysis.items(value)
        if items is None or any(source is raw.inputs[0] for source, _ in _unknowns(items).values()):
            return graphs.read_by(raw)
        return [_from_formulas(raw, items)]

    def _is_passed_over(self, value: ir.Value | None) -> bool:
        """Whether layers may make it needless, as they do the scores of attention."""
        if value is None or (raw := value.producer()) is None:
            return False
        if checked_by(raw) is not None:  # It must run before whatever the sizes are for.
            return False
        return value in self._network.views or raw.op_type in ("MatMul", "Add", "Reshape")


def _from_formulas(raw: ir.Node, items: list[Size]) -> ir.Value:
    """A tensor need not leave its region only to be measured."""
    g = Builder()

    def floor(size: Var, divisor: Var) -> Var:
        return (size - size % divisor) / divisor

    functions: dict[str, Any] = {
        "floor": floor, "maximum": g.Max, "minimum": g.Min, "sum": g.Identity,
        "broadcast": lambda *sizes: functools.reduce(lambda one, other: g.Where(g.Equal(one, 1), other, one), sizes),
        "is_negative": lambda size: (size < 0).astype(np.int64),
        "is_zero": lambda size: g.Equal(size, 0).astype(np.int64),
    }  # fmt: skip
    unknowns = _unknowns(items)
    size_of = formulas.evaluator(lambda symbol: Var(g, unknowns[symbol][0]).size(unknowns[symbol][1]), functions)
    found = [size_of(size) for size in items]
    result = (g.ints(found) if raw.op_type == "Shape" else g.const(0) + found[0]).value
    assert raw.graph is not None
    raw.graph.insert_before(raw, g.nodes)
    raw.outputs[0].replace_all_uses_with(result)
    return result


def _new_value(network: Network, shape: Sequence[Size]) -> ir.Value:
    value = nodes.placeholder(np.float32, [size if isinstance(size, int) else None for size in shape])
    network.analysis.assume(value, shape)
    return value


def _grouped(layers: list[Layer]) -> list[list[Layer]]:
    """Connected layers share a region, unless ONNX Runtime has work to do between them."""
    stages, leaders = _stages(layers), {layer: layer for layer in layers}

    def leader(layer: Layer) -> Layer:
        while leaders[layer] is not layer:
            leaders[layer] = leaders[leaders[layer]]
            layer = leaders[layer]
        return layer

    first_users: dict[tuple[Tensor, int], Layer] = {}
    for layer in layers:
        for tensor in (
            layer.output,
            *(read.tensor for read in layer.reads if read.tensor.batch == layer.output.batch or read.tensor.layer),
        ):
            leaders[leader(layer)] = leader(first_users.setdefault((tensor, stages[layer]), layer))
    groups = collections.defaultdict(list)
    for layer in layers:
        groups[leader(layer)].append(layer)
    return [piece for group in groups.values() for piece in _in_pieces(group)]


def _in_pieces(layers: list[Layer]) -> Iterator[list[Layer]]:
    tensors: set[Tensor] = set()
    start = weight_bytes = 0
    for index, layer in enumerate(layers):
        own = {layer.output, *(read.tensor for read in layer.reads)}
        own_bytes = layer.kernel.nbytes if isinstance(layer, Dense | Winograd) else 0
        if len(tensors) + len(own) > MAX_TENSORS or (weight_bytes and weight_bytes + own_bytes > MAX_WEIGHT_BYTES):
            yield layers[start:index]
            start, weight_bytes, tensors = index, 0, set()
        tensors |= own
        weight_bytes += own_bytes
    yield layers[start:]


def _stages(layers: list[Layer]) -> dict[Step, int]:
    """How many times the work must pass from ONNX Runtime to a region before each layer can run."""
    makers: dict[ir.Value, Step] = {layer.output.value: layer for layer in layers if layer.output.value is not None}
    needs: dict[Step, list[tuple[Step, int]]] = {}
    pending: list[Step] = [*layers]
    while pending:
        if (step := pending.pop()) in needs:
            continue
        values = _values_read(step) if isinstance(step, Layer) else graphs.read_by(step)
        earlier = [maker for value in values if (maker := makers.get(value) or value.producer()) is not None]
        needs[step] = [(maker, int(isinstance(step, Layer))) for maker in earlier]
        needs[step] += (
            [(read.tensor.layer, 0) for read in step.reads if read.tensor.layer] if isinstance(step, Layer) else []
        )
        pending += earlier
    stages: dict[Step, int] = {}
    for step in graphlib.TopologicalSorter(
        {step: [other for other, _ in found] for step, found in needs.items()}
    ).static_order():
        stages[step] = max((stages[other] + wait for other, wait in needs[step]), default=-1)
        stages[step] = max(stages[step], 0) if isinstance(step, Layer) else stages[step]
    readers: dict[Tensor, list[int]] = collections.defaultdict(list)
    for layer in reversed(layers):  # What only brings a tensor in waits until that is needed.
        if isinstance(layer, Arrange | Transpose) and layer.output.value is None:
            stages[layer] = min(readers[layer.output])
        for read in layer.reads:
            readers[read.tensor].append(stages[layer])
    return stages


def _region(network: Network, layers: list[Layer]) -> Region:
    made = dict.fromkeys(layer.output for layer in layers)
    given = list(dict.fromkeys(read.tensor for layer in layers for read in layer.reads if read.tensor not in made))
    batches = {
        tensor.batch: layer.label
        for layer in layers
        for tensor in (layer.output, *(read.tensor for read in layer.reads))
        if not tensor.repeats
    }
    batch = formulas.broadcast(*batches)
    checks = [check for layer in layers for check in layer.checks()]
    checks += [Check(size, batch, True, label, "the batches differ") for size, label in batches.items()]
    inputs: Shapes = {tensor.value: network.shape(tensor.value) for tensor in given if tensor.value is not None}
    outputs: Shapes = {tensor.value: network.shape(tensor.value) for tensor in made if tensor.value is not None}
    sizes = [size for shapes in (inputs, outputs) for shape in shapes.values() for size in shape]
    unknowns = _unknowns([*sizes, *(size for layer in layers for size in _sizes_used(layer))])
    for value, _ in unknowns.values():
        inputs.setdefault(value, (None,) * len(network.shape(value)))
    distinct = {
        (check.size, check.other, check.may_be_one): check for check in reversed(checks) if check.size != check.other
    }
    return Region(layers, [*given, *made], inputs, outputs, unknowns, batch, list(distinct.values())[::-1])
