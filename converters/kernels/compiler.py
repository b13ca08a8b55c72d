"""Replaces what it can of a graph by regions, and compiles their library."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from converters.converted import Kernels
from converters.graph import graphs, nodes
from converters.kernels import library
from converters.kernels.gpu import library as gpu_library
from converters.kernels.regions import Region, find_regions
from converters.options import FLOAT32, Precisions
from converters.runtime.control import CONTROL_INPUT, DOMAIN, OP_TYPE
from converters.runtime.instruction_sets import CUDA_HOST, InstructionSet


def compile_regions(
    graph: ir.Graph, target: InstructionSet, precisions: Precisions = FLOAT32, compiled: dict[str, bytes] | None = None
) -> Kernels | None:
    """None if the graph has nothing for our kernels. Calls that share `compiled` compile no function twice."""
    is_for_gpu = target.name == CUDA_HOST.name
    if not (placed := _placed_regions(graph, is_for_gpu)):
        return None
    from converters.kernels import linking  # Its packages are installed only where we have kernels.

    regions, ptx = list(placed.values()), []
    if is_for_gpu:
        from converters.kernels.gpu.ptx import compiled as as_ptx

        for_gpu = gpu_library.write_library(regions, target.is_emulated)
        module, entry, constants = for_gpu.module, for_gpu.entry, for_gpu.constants
        used = [["fp32"] * len(region.layers) for region in regions]
        ptx = linking.side_by_side(as_ptx, list(for_gpu.kernels))
    else:
        written = library.write_library(regions, target, precisions.forms)
        module, entry = written.module, written.entry
        constants, used = [item.constants for item in written.tables], [item.precisions for item in written.tables]
    for node, array in zip(placed, constants):
        node.replace_input_with(1, nodes.constant(array))
    code = linking.shared_library(module, entry.name, target, {} if compiled is None else compiled)
    layers = [
        [[layer.label, type(layer).__name__, precision] for layer, precision in zip(region.layers, names)]
        for region, names in zip(regions, used)
    ]
    return Kernels(target.name, code, layers, ptx)


def _placed_regions(graph: ir.Graph, is_for_gpu: bool) -> dict[ir.Node, Region]:
    """Their nodes still lack their constants."""
    control = nodes.placeholder(np.int64, [None], CONTROL_INPUT)
    placed: dict[ir.Node, Region] = {}
    pending = [graph]
    while pending:
        inner = pending.pop()
        for region in find_regions(inner, gpu_library.LAYERS if is_for_gpu else ()):
            inputs, attrs = [control, None, *region.inputs], {"index": len(placed)}
            scratch = [nodes.placeholder(np.float32, [None])] if is_for_gpu else []
            node = ir.node(OP_TYPE, inputs, attrs, domain=DOMAIN, outputs=[*region.outputs, *scratch])
            node.name = f"{region.layers[0].label}/{OP_TYPE}.{len(placed)}"
            inner.append(node)
            placed[node] = region
        inner.sort()
        pending += [nested for raw in inner for nested in graphs.subgraphs(raw)]
    if placed:
        graph.inputs.append(control)
    return placed
