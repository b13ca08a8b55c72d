"""What ONNX Runtime's blocked kernels can do on this processor, found by trying them."""

from __future__ import annotations

import functools

import numpy as np
import onnx

from converters import runtime
from converters.nodes import IR_VERSION, NCHWC, OPSET


@functools.cache
def block_size() -> int:
    """Channels in a block: 16 with AVX-512, 8 with AVX2, and 0 where there are no such kernels."""
    result = _run(onnx.helper.make_node("ReorderInput", ["x"], ["y"], domain=NCHWC), x=np.zeros((1, 4, 1, 1), "f"))
    return 0 if result is None else result.shape[1]


@functools.cache
def fuses(activation: str, parameters: int) -> bool:
    size = block_size()
    node = onnx.helper.make_node(
        "Conv", ["x", "w"], ["y"], domain=NCHWC, activation=activation, activation_params=[0.5] * parameters or None
    )
    return _run(node, x=np.zeros((1, size, 1, 1), "f"), w=np.zeros((size, size, 1, 1), "f")) is not None


def _run(node: onnx.NodeProto, **feeds: np.ndarray) -> np.ndarray | None:
    inputs = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x.shape) for name, x in feeds.items()]
    graph = onnx.helper.make_graph([node], "probe", inputs, [onnx.ValueInfoProto(name="y")])
    opsets = [onnx.helper.make_opsetid("", OPSET), onnx.helper.make_opsetid(NCHWC, 1)]
    model = onnx.helper.make_model(graph, ir_version=IR_VERSION, opset_imports=opsets)
    try:
        return runtime.open_session(model.SerializeToString(), b"", runtime.quiet_options()).run(None, feeds)[0]
    except Exception:
        return None
