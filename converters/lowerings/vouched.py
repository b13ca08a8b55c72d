"""The operators that paddle2onnx converts. The families' test tables compare these with Paddle too."""

from converters.lowerings.registry import leave_to_paddle2onnx

leave_to_paddle2onnx("meshgrid", "index_sample")
# For other dtypes it aborts, loses precision or writes nodes that have no kernel, and our lowerings take over.
leave_to_paddle2onnx(
    "add", "subtract", "multiply", "divide", "maximum", "minimum", "bmm",
    "less_than", "less_equal", "greater_than", "greater_equal", "isnan", "isinf",
    "sin", "cos", "tanh", "erf", "rsqrt", "sign", "leaky_relu", "hardswish", "hardsigmoid",
    only_float32=True,
)  # fmt: skip
