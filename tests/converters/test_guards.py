import numpy as np
import paddle
import pytest

from predictor import RunError
from tests.models import load
from tests.oracle import export, floats


def in_a_branch(x, y):
    return paddle.static.nn.cond(y.sum() < 100, lambda: paddle.concat([x, y], 1), lambda: y)


@pytest.mark.parametrize("network", [lambda x, y: paddle.concat([x * 1.0, y], 1), in_a_branch], ids=["plain", "branch"])
def test_an_empty_operand_cannot_leave_part_of_a_result_unwritten(network, tmp_path):
    model = load(export(tmp_path, network, floats(1, 2), floats(1, 3), dynamic="all"))
    with pytest.raises(RunError, match="concat"):
        model.run([floats(0, 2), floats(1, 3)])
    for x, y in ((floats(1, 0), floats(1, 3)), (floats(0, 2), floats(0, 3)), (floats(2, 2), floats(2, 3))):
        np.testing.assert_array_equal(model.run([x, y])[0], np.concatenate([x, y], 1))
