"""Replaces what it can of a graph by regions, and compiles their library."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from converters.converted import Kernels
from converters.graph import graphs, nodes
from converters.kernels import library
from converters.kernels.regions import Region, find_regions
from converters.options import FLOAT32, Precisions
from converters.runtime.control import CONTROL_INPUT, DOMAIN, OP_TYPE
from converters.runtime.instruction_sets import InstructionSet


def compile_regions(
    graph: ir.Graph, target: InstructionSet, precisions: Precisions = FLOAT32, compiled: dict[str, bytes] | None = None
) -> Kernels | None:
    """None if the graph has nothing for our kernels. Calls that share `compiled` compile no function twice."""
    control = nodes.placeholder(np.int64, [None], CONTROL_INPUT)
    placed: dict[ir.Node, Region] = {}
    pending = [graph]
    while pending:
        inner = pending.pop()
        for region in find_regions(inner):
            inputs, attrs = [control, None, *region.inputs], {"index": len(placed)}
            node = ir.node(OP_TYPE, inputs, attrs, domain=DOMAIN, outputs=list(region.outputs))
            node.name = f"{region.layers[0].label}/{OP_TYPE}.{len(placed)}"
            inner.append(node)
            placed[node] = region
        inner.sort()
        pending += [nested for raw in inner for nested in graphs.subgraphs(raw)]
    if not placed:
        return None
    graph.inputs.append(control)
    written = library.write_library(list(placed.values()), target, precisions.forms)
    for node, tables in zip(placed, written.tables):
        node.replace_input_with(1, nodes.constant(tables.constants))
    from converters.kernels import linking  # Its packages are installed only where we have kernels.

    code = linking.shared_library(written.module, written.entry.name, target, {} if compiled is None else compiled)
    layers = [
        [[layer.label, type(layer).__name__, precision] for layer, precision in zip(region.layers, tables.precisions)]
        for region, tables in zip(placed.values(), written.tables)
    ]
    return Kernels(target.name, code, layers)
