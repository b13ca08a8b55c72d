"""For the operators that sort, sample, factorise and transform."""

from benchmarks.sweep.undefined import Undefined

CASES = [
    Undefined(
        "topk kthvalue argsort median nanmedian matrix_nms generate_proposals",
        r"\[:\]=|=nan",
        "equal values, or NaN, go through an unstable sort",
    ),
    Undefined("collect_fpn_proposals", "=nan", "a NaN has no place in a sort"),
    Undefined("gumbel_softmax", "=nan", "no logit stands out, so the result is the noise"),
    Undefined("relu", "=nan", "it gives 0 on Paddle's CPU and NaN on its GPU"),
    Undefined("maxout roi_pool", "=nan", "a maximum keeps a NaN only if it is compared last"),
    Undefined(
        "linear_interp bilinear_interp trilinear_interp bicubic_interp interp_antialias grid_sample deformable_conv "
        "fft_r2c fft_c2c fft_c2r stft",
        "=-?inf|=nan",
        "how far NaN spreads depends on which terms with a weight of 0 a kernel skips",
    ),
    Undefined(
        "sigmoid_cross_entropy_with_logits polygamma sqrt swiglu matrix_power svd qr",
        "inf|huge",
        "whether infinities meet, and make NaN, depends on the order of the arithmetic",
    ),
    Undefined("tanh_shrink qr svd", "tiny", "a difference or a square leaves nothing but rounding"),
    Undefined("topk kthvalue", r"shape\[1\]=5$", "a repeated column makes two NaN tie in an unstable sort"),
    Undefined(
        "lu qr svd",
        r"shape\[2\]=(\S+=)?[45]$",
        "a repeated column makes the matrix singular, so the result is rounding",
    ),
]
