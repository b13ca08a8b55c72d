"""Lets an int8 classifier hand its close calls to the float32 one.

Rounding changes the best class only where the second is close behind, and that shows in the int8 result itself.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from converters.converted import is_marked_rows_apart
from converters.graph import graphs
from converters.graph.builder import Builder, Var


def safe_lead(exact: Sequence[np.ndarray], rough: Sequence[np.ndarray], allowed: float) -> tuple[float, float]:
    """The lead from which at most the `allowed` share of results should be wrong, and the share that is below it.

    Each sample's scores have the classes last. Few results do differ, so this weighs every lead against every error.
    """
    found = [_leads(*pair) for pair in zip(exact, rough) if _has_leads(*pair)]
    if not found:
        return 0.0, 0.0
    true_leads, leads = np.concatenate(found, axis=1)
    errors, leads = np.sort(np.abs(leads - true_leads)), np.sort(leads)
    risks = (1 - np.searchsorted(errors, leads) / len(errors)) / 2  # Half of the errors only shorten a lead.
    doubtful = int(np.sum(np.cumsum(risks[::-1]) > allowed * len(leads)))
    return float(np.append(leads, 2 * leads[-1])[doubtful]), doubtful / len(leads)


def with_recheck(rough: ir.Model, exact: ir.Model, lead: float) -> ir.Model:
    """`rough`, but `exact` answers where the first output's best class leads by less. Both are used up."""
    g, graph = Builder(), rough.graph
    by_rows = is_marked_rows_apart(rough.metadata_props)
    first = [Var(g, value) for value in graph.outputs]
    best, _ = g.TopK(first[0], g.Min(first[0].sizes(-1), 2), outputs=2)
    is_doubtful = (~(best[..., 0] - best[..., -1] >= lead)).astype(np.int32)

    def again() -> list[Var]:
        inputs = [Var(g, value) for value in graph.inputs]
        if not by_rows:
            return _inlined(g, exact.graph, inputs)
        rows = g.NonZero(g.ReduceMax(g.Flatten(is_doubtful), [1], keepdims=0))[0]
        results = _inlined(g, exact.graph, [g.Gather(x, rows) for x in inputs])
        return [g.ScatterND(old, rows.unsqueeze(1), new) for old, new in zip(first, results)]

    results = g.cond(g.ReduceSum(is_doubtful, keepdims=0) > 0, again, lambda: first)
    graph.extend(g.nodes)
    for index, (old, new) in enumerate(zip(first, results)):
        graph.outputs[index] = new.value
        new.value.name, new.value.shape = old.value.name, old.value.shape
    model = graphs.as_model(graph)
    model.metadata_props.update(rough.metadata_props)
    _move_weights_into(graphs.subgraphs(g.nodes[-1])[0], graph)
    return model


def _inlined(g: Builder, graph: ir.Graph, inputs: list[Var]) -> list[Var]:
    results, body = list(graph.outputs), list(graph)
    graph.outputs.clear()
    graph.initializers.clear()
    graph.remove(body)
    for old, new in zip(graph.inputs, inputs):
        old.replace_all_uses_with(new.value)
    g.nodes += body
    return [Var(g, value) for value in results]


def _move_weights_into(branch: ir.Graph, graph: ir.Graph) -> None:
    """ONNX Runtime rearranges a convolution's weights only if they belong to its own graph."""
    for name, value in list(graph.initializers.items()):
        if all(reader.graph is branch for reader in value.consumers()):
            branch.register_initializer(graph.initializers.pop(name))


def _has_leads(exact: np.ndarray, rough: np.ndarray) -> bool:
    is_scores = rough.dtype == np.float32 and rough.ndim > 1 and rough.size > 0 and rough.shape[-1] > 1
    return is_scores and rough.shape == exact.shape


def _leads(exact: np.ndarray, rough: np.ndarray) -> list[np.ndarray]:
    """Of the best class in `rough` over its second, by each model."""
    pair = np.argsort(rough)[..., -2:]
    return [np.diff(np.take_along_axis(scores, pair, axis=-1)).ravel() for scores in (exact, rough)]
