"""Exact rewrites for speed. Each matches a pattern, never a model, and changes results only by rounding."""

from __future__ import annotations

import collections

import onnx_ir as ir

from converters.graph import graphs
from converters.graph.matching import Pass, Rule, apply_rules
from converters.options import Device
from converters.rewrites import (
    activations,
    affine,
    attention,
    branches,
    cuda,
    host_checks,
    one_dimensional,
    selection,
    shapes,
    upsampling,
)
from converters.rewrites.denormals import zero_denormal_weights

Stage = list[Rule] | Pass


def stages(device: Device | None, has_gpu_kernels: bool = False) -> list[Stage]:
    """With no device, those that suit every runtime. A list of rules runs until none of them applies."""
    on_cpu, on_cuda_libraries = device == "cpu", device == "gpu" and not has_gpu_kernels
    on_ours = on_cpu or has_gpu_kernels
    return [
        activations.RULES,  # First: folding would take their constants apart.
        one_dimensional.RULES,
        # A scale between two convolutions is free in the first, and not always in the second.
        [*affine.RULES, branches.merge_parallel_convs],
        [affine.fold_into_next_conv, *([*upsampling.RULES, affine.fold_into_previous_conv] if on_ours else [])],
        [cuda.pointwise_conv_as_matmul] if on_cuda_libraries else [],
        shapes.RULES,
        [selection.pick_token_early],
        [attention.fuse_attention, shapes.merge_transposes] if on_cuda_libraries else [],
        [activations.labels_through_floats] if on_cpu else [],
        [activations.softmax_over_planes, shapes.widen_scalar] if on_cpu else [],  # For what our kernels leave.
        Pass("share_sizes", shapes.share_sizes),
        [host_checks.check_ids_on_the_host] if device == "gpu" else [],
        [zero_denormal_weights],  # After everything that multiplies weights, which makes new ones.
    ]


def rewrite(graph: ir.Graph, device: Device | None = None, has_gpu_kernels: bool = False) -> dict[str, int]:
    """Returns how often each rewrite applied."""
    counts: collections.Counter[str] = collections.Counter()
    graphs.prune(graph)
    for stage in stages(device, has_gpu_kernels):
        if isinstance(stage, Pass):
            counts[stage.name] += stage.run(graph)
        else:
            apply_rules(graph, stage, counts)
    return dict(+counts)
