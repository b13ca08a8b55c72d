"""Operators still handed to paddle2onnx without an audit. A family's module takes each over; then this file goes."""
# ruff: noqa

from converters.lowerings.registry import LOWERINGS, STOCK

NAMES = """abs acos add all any arange argmax argmin argsort asin atan atan2 batch_norm bicubic_interp bilinear_interp
bitwise_and bitwise_not bitwise_or bitwise_xor bmm cast ceil clip concat conv2d conv2d_transpose conv3d conv3d_transpose
cos cosh cross_entropy_with_softmax cumsum deformable_conv depthwise_conv2d depthwise_conv2d_transpose dist divide dot
dropout einsum elementwise_pow elu embedding equal erf exp expand expand_as eye flatten flip floor floor_divide
full_like full_with_tensor gather gather_nd gelu greater_equal greater_than grid_sample group_norm hardshrink
hardsigmoid hardswish index_put index_sample index_select instance_norm isfinite isinf isnan layer_norm leaky_relu
less_equal less_than linear_interp linspace log log10 log1p log2 log_softmax logical_and logical_not logical_or
logical_xor logsigmoid masked_select matmul max maximum mean meshgrid min minimum mish multiclass_nms3 multiply mv
nearest_interp nonzero not_equal numel one_hot p_norm pad pad3d pixel_shuffle pool2d pool3d pow prelu prod put_along_axis
reciprocal relu relu6 remainder reshape rnn roi_align roll round rsqrt scale scatter scatter_nd_add set_value
set_value_with_tensor shape shape64 sigmoid sign silu sin sinh slice softmax softplus softshrink softsign split
split_with_num sqrt square squeeze stack strided_slice subtract sum swish take_along_axis tan tanh tanh_shrink tile topk
transpose tril trilinear_interp triu unbind unfold unique unsqueeze unstack where yolo_box""".split()


def fill() -> None:
    STOCK.update({name: None for name in NAMES if name not in STOCK and name not in LOWERINGS})
