"""The kinds of ONNX operator that analyses and rewrites treat alike."""

from __future__ import annotations


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


# Each result is a function of the same element of the first operand. Other operands are single numbers.
ACTIVATIONS = _names("""
    Relu LeakyRelu Clip Sigmoid Tanh HardSigmoid HardSwish Gelu Elu Selu Celu Softplus Softsign Mish ThresholdedRelu
""")
UNARY = ACTIVATIONS + _names("""
    Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast Ceil Cos Cosh Erf Exp Floor IsInf IsNaN Log Neg Not
    Reciprocal Round Shrink Sign Sin Sinh Sqrt Tan
""")
ARITHMETIC = _names("Add Sub Mul Div")
# The operands broadcast against each other.
BROADCASTING = ARITHMETIC + _names("""
    And BitShift BitwiseAnd BitwiseOr BitwiseXor Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod Or Pow
    PRelu Sum Where Xor
""")
ELEMENTWISE = (*UNARY, *BROADCASTING, "Identity")
# With constant operands, these scale and shift.
AFFINE = (*ARITHMETIC, "BatchNormalization")

CONVOLUTIONS = _names("Conv ConvTranspose")
PRODUCTS = _names("MatMul Gemm")
POOLS = _names("MaxPool AveragePool LpPool")
GLOBAL_POOLS = _names("GlobalAveragePool GlobalMaxPool")
IMAGE_NORMS = _names("BatchNormalization InstanceNormalization GroupNormalization LRN")
# The first axis of the first operand counts images, and each is treated alone.
PER_IMAGE = CONVOLUTIONS + POOLS + GLOBAL_POOLS + IMAGE_NORMS + _names("DepthToSpace SpaceToDepth QLinearConv")

REDUCTIONS = tuple(f"Reduce{kind}" for kind in _names("Sum Mean Max Min Prod L1 L2 LogSum LogSumExp SumSquare"))
SEARCHES = _names("ArgMax ArgMin")
# They work along some axes, and keep the shape.
ROW_NORMS = _names("Softmax LogSoftmax Hardmax LayerNormalization")
RECURRENT = _names("LSTM GRU RNN")
QUANTIZERS = _names("QuantizeLinear DequantizeLinear")
QUANTIZED = QUANTIZERS + _names("DynamicQuantizeLinear QLinearConv QLinearMatMul ConvInteger MatMulInteger")
# They can flatten any operand into zeros and ones.
SATURATING = _names("Softmax Sigmoid Exp Tanh HardSigmoid Clip Relu")
# Rounding in a float operand can change their results by any amount.
DISCONTINUOUS = SEARCHES + _names("""
    TopK NonMaxSuppression NonZero Unique Hardmax Floor Ceil Round Sign Mod Equal Less LessOrEqual Greater
    GreaterOrEqual ThresholdedRelu Shrink QuantizeLinear GridSample RoiAlign MaxRoiPool Range
""")

# They keep the elements and their order.
RESHAPING = _names("Reshape Flatten Squeeze Unsqueeze")
# They only move or copy elements.
REARRANGING = RESHAPING + _names("Transpose Concat Slice Gather")
RANDOM = _names("RandomUniform RandomUniformLike RandomNormal RandomNormalLike Bernoulli Multinomial Dropout")
