"""Makes a run fail, with a reason, where Paddle raises or ONNX Runtime would crash.

ONNX has no assertion, and a bad index is none: CUDA's Gather writes zeros. But every provider works out a Reshape's
target on the host, and refuses a size of -2. So a check is a Reshape of a tensor to its own shape, or else to that.
"""

from __future__ import annotations

import numpy as np

from converters.builder import Builder, Var
from converters.runtime import CHECK_MARK

INVALID_SIZE = -2


def failing_if(g: Builder, faults: Var, x: Var, reason: str) -> Var:
    """`x`, but the run fails before anything reads it if any of `faults` is true.

    `reason` finishes the user's error, as in "an id is outside the table".
    """
    if faults.const is not None and not faults.const.any():
        return x
    if x.rank == 0:  # Its shape has no size to spoil.
        return failing_if(g, faults, x.unsqueeze(0), reason).squeeze(0)
    is_faulty = faults if faults.shape in ((), (1,)) else g.ReduceSum(faults.astype(np.float32), keepdims=0) > 0
    checked = g.Reshape(x, g.Where(is_faulty, np.int64(INVALID_SIZE), g.Shape(x)), allowzero=1)
    g.nodes[-1].name = f"{g.label}/{CHECK_MARK}{reason}"
    return checked.hint(x.shape)
