"""For the operators that index, rearrange, reduce and multiply."""

from benchmarks.sweep.undefined import Undefined

CASES = [
    Undefined(
        "pool2d pool3d lp_pool2d max_pool2d_with_index max_pool3d_with_index fractional_max_pool2d "
        "fractional_max_pool3d p_norm dist",
        "=nan",
        "a maximum keeps a NaN only if it is compared last, and one that also returns indices drops it even then",
    ),
    Undefined(
        "pool2d pool3d lp_pool2d",
        r"\[:\]=-inf",
        "a window with no finite value gives the number that the kernel happened to start from",
    ),
    Undefined(
        "norm instance_norm group_norm",
        "huge|inf",
        "a sum of squares overflows, and Eigen's root of infinity is NaN inside a SIMD vector and infinity after it",
    ),
    Undefined("softmax", "=-?inf", "infinity times a vanishing probability is NaN or not, as that was rounded"),
    Undefined("prod", "tiny", "whether a denormal product survives depends on the order of the factors"),
    Undefined("linspace", "nan|inf|huge", "C++ leaves the cast of such a float to an integer undefined"),
    Undefined("fmax fmin heaviside copysign", "=max", "it passes through a double, which overflows on the way back"),
    Undefined(
        "complex as_complex",
        "nan|inf|huge",
        "C++ leaves complex arithmetic undefined where a result is not a representable number",
    ),
    Undefined("while", r"shape\S*=0", "a loop does not carry an empty tensor forward, so an earlier trip's shows"),
]
