import numpy as np
import pytest
from paddle import linalg

from tests.oracle import case, check, floats

A = floats(2, 4, 4)
SQUARES = [(floats(1, 33, 33),), (floats(3, 1, 1),), (A * 0,), (floats(2, 2, 2),)]
LOW_RANK = np.stack([floats(5, 2).round() @ floats(2, 5).round(), floats(5, 5)])


CASES = [
    case("singular_values", linalg.svdvals, A, dynamic="all", more=[*SQUARES, (floats(2, 9, 3),), (floats(2, 5, 8),)]),
    case("svd_values_only", lambda a: (linalg.svd(a)[1], linalg.cond(a), linalg.norm(a, "nuc", [1, 2])), A, dynamic=()),
    case("eigvalsh", lambda a: (linalg.eigvalsh(a), linalg.eigh(a, "U")[0]), A, dynamic="all", more=SQUARES),
    case("float64", lambda a: (linalg.eigvalsh(a, "U"), linalg.svdvals(a)), LOW_RANK.astype("float64")),
    case("singular_vectors", linalg.svd, A, declines="result 0 is used"),
    case("eigenvectors", linalg.eigh, A, declines="result 1 is used"),
    case("lstsq", lambda a, b: linalg.lstsq(a, b)[0], A, floats(2, 4, 3), declines="rank"),
]


@pytest.mark.parametrize("row", CASES)
def test_matches_paddle(row):
    check(row)
