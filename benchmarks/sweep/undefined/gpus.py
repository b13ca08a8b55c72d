"""Where a GPU may differ from a CPU, because C++ or Paddle's manual leaves the answer open."""

import functools

from benchmarks.sweep.undefined import Undefined

_OnAGpu = functools.partial(Undefined, only_on_a_gpu=True)

CASES = [
    _OnAGpu(
        "cast sum pow elementwise_pow matmul",
        "=nan|inf|huge|=max|=100|min/-1",
        "a float does not fit its integer",
        r"\[-?\d+[] ]",
    ),
    _OnAGpu("scatter index_put put_along_axis", r"\[:\]=|shape", "threads write a repeated index in any order"),
    _OnAGpu("layer_norm", "huge", "the variance overflows"),
    _OnAGpu("gumbel_softmax", r"\[:\]=", "no logit stands out, so the result is the noise"),
    _OnAGpu("conv2d_transpose roi_align lrn", "=-?inf|=nan", "kernels skip other terms that have a weight of 0"),
]
