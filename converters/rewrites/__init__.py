"""Exact rewrites for speed. Each matches a pattern, never a model, and changes results only by rounding."""

from __future__ import annotations

import collections
from collections.abc import Collection

import onnx_ir as ir

from converters import graphs
from converters.options import Target
from converters.rewrites import (
    activations,
    affine,
    attention,
    branches,
    cuda,
    linear,
    one_dimensional,
    selection,
    shapes,
    upsampling,
)
from converters.rewrites.denormals import zero_denormal_weights
from converters.rewrites.engine import Pass, Rule, apply_rules
from converters.rewrites.sharing import share_equal_weights

Stage = list[Rule] | Pass


def stages(target: Target) -> list[Stage]:
    """A list of rules runs until none of them applies."""
    return [
        activations.RULES,  # First: folding would take their constants apart.
        one_dimensional.RULES,
        # A scale between two convolutions is free in the first, and not always in the second.
        [*affine.RULES, branches.merge_parallel_convs],
        [affine.fold_into_next_conv, *(upsampling.RULES if target != "gpu" else [])],
        [cuda.pointwise_conv_as_matmul] if target == "gpu" else [],
        shapes.RULES,
        [selection.pick_token_early, *([upsampling.resize_classes_last] if target == "cpu" else [])],
        # These use ONNX Runtime's own operators, or hide a pattern that other runtimes look for.
        [attention.fuse_attention, shapes.merge_transposes] if target != "portable" else [],
        [linear.linear_as_gemm, activations.softmax_over_planes] if target == "cpu" else [],
        [shapes.widen_scalar] if target == "cpu" else [],
        Pass("share_sizes", shapes.share_sizes),
        [zero_denormal_weights],  # After everything that multiplies weights, which makes new ones.
        Pass("share_equal_weights", share_equal_weights),
    ]


def rewrite(graph: ir.Graph, target: Target, skip: Collection[str] = ()) -> dict[str, int]:
    """Returns how often each rewrite applied."""
    counts: collections.Counter[str] = collections.Counter()
    graphs.prune(graph)
    for stage in stages(target):
        if not isinstance(stage, Pass):
            apply_rules(graph, [rule for rule in stage if rule.name not in skip], counts)
        elif stage.name not in skip:
            counts[stage.name] += stage.run(graph)
    return dict(+counts)
