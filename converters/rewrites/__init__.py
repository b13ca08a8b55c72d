"""Exact rewrites for speed. Each matches a pattern, never a model, and changes results only by rounding."""

from __future__ import annotations

import collections
from collections.abc import Collection

import onnx_ir as ir

from converters import graphs
from converters.options import Target
from converters.rewrites import activations, affine, attention, cuda, shapes, upsampling
from converters.rewrites.blocked.layout import keep_blocked
from converters.rewrites.denormals import zero_denormal_weights
from converters.rewrites.engine import Rule, apply_rules


def stages(target: Target) -> list[list[Rule]]:
    """Each stage runs until none of its rules applies."""
    return [
        activations.RULES,  # First: folding would take their constants apart.
        affine.RULES,  # A scale between two convolutions is free in the first, and not always in the second.
        [affine.fold_into_next_conv, *(upsampling.RULES if target != "gpu" else [])],
        [zero_denormal_weights],  # After folding, which makes new ones.
        [cuda.pointwise_conv_as_matmul] if target == "gpu" else [],
        shapes.RULES,
        # These use ONNX Runtime's own operators, or hide a pattern that other runtimes look for.
        [attention.fuse_attention, shapes.merge_transposes] if target != "portable" else [],
        [attention.linear_as_gemm, activations.softmax_over_planes] if target == "cpu" else [],
    ]


def rewrite(graph: ir.Graph, target: Target, skip: Collection[str] = ()) -> dict[str, int]:
    """Returns how often each rewrite applied."""
    counts: collections.Counter[str] = collections.Counter()
    graphs.prune(graph)
    for stage in stages(target):
        apply_rules(graph, [rule for rule in stage if rule.name not in skip], counts)
    if target == "cpu" and "keep_blocked" not in skip:
        keep_blocked(graph, counts)
    return dict(counts)
