"""Linear layers: a product with a constant matrix, and perhaps a bias."""

from __future__ import annotations

import numpy as np

from converters.graph.builder import Builder, Var
from converters.graph.matching import Node, is_float32, maker, rule
from converters.rewrites.affine import as_affine


def as_linear(x: Var) -> tuple[Node, np.ndarray, np.ndarray] | None:
    """The product, the weight and the bias of the layer that makes `x`."""
    shift = as_affine(maker(x, "Add", shared=True), -1)
    product = maker(shift.x if shift else x, "MatMul", shared=True)
    if not product or (weight := product.const(1)) is None or weight.ndim != 2 or not is_float32(x):
        return None
    return product, weight, np.broadcast_to(shift.bias if shift else 0, weight.shape[1]).astype(np.float32)


@rule("Add")
def linear_as_gemm(g: Builder, node: Node) -> Var | None:
    """Gemm adds the bias as it goes, but takes only matrices."""
    if node.out.rank < 3 or not (linear := as_linear(node.out)) or not maker(linear[0].out, "MatMul"):
        return None
    product, weight, bias = linear
    x = product[0]
    return g.Gemm(x.reshape(-1, len(weight)), product[1], bias).reshape(x.sizes(0, -1), weight.shape[1])
