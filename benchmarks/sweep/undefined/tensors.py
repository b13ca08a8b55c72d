"""For the operators that index, rearrange, reduce and multiply."""

from benchmarks.sweep.undefined import Undefined

CASES = [
    Undefined(
        "pool2d pool3d lp_pool2d p_norm dist",
        "=nan",
        "a maximum keeps a NaN only if it is compared last, and oneDNN's drops it even then",
    ),
    Undefined(
        "norm instance_norm group_norm",
        "huge|inf",
        "a sum of squares overflows, and Eigen's root of infinity is NaN inside a SIMD vector and infinity after it",
    ),
    Undefined("softmax", "inf|huge", "whether infinite scores make NaN depends on the order and rounding of sums"),
    Undefined("relu", "=-inf", "infinities meet, and the relu of NaN is 0 on Paddle's CPU and NaN on its GPU", "nan"),
    Undefined("pow elementwise_pow", r"=(2\*\*32|min|max)$", "C++ leaves a power beyond the integers undefined"),
    Undefined("sin", "=100$", "a hundred trips of a chaotic recurrence leave nothing but rounding"),
    Undefined("fft_r2c", "tiny", "Paddle flushes denormal results on some processors only"),
    Undefined("while", "=(-1|-100|0|min)$", "with no trips, a variable that the loop sets is unset", r"for \w+\[\]$"),
    Undefined("while", "", "Paddle's executor now and then fails in a branch inside a loop", "^std::exception$"),
    Undefined("add", "=0$", "Paddle's binding takes an empty int16 array for a list of strings", "Variable type must"),
    Undefined("prod", "tiny", "whether a denormal product survives depends on the order of the factors"),
    Undefined("linspace", "nan|inf|huge", "C++ leaves the cast of such a float to an integer undefined"),
    Undefined("fmax fmin heaviside copysign", "=max", "it passes through a double, which overflows on the way back"),
    Undefined(
        "complex as_complex",
        "nan|inf|huge",
        "C++ leaves complex arithmetic undefined where a result is not a representable number",
    ),
    Undefined(
        "while",
        r"shape\S*=0",
        "a loop does not carry an empty tensor forward, so an earlier trip's shows",
        r"\] for \w+\[",
    ),
]
