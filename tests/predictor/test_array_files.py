import ml_dtypes
import numpy as np
import pytest

from predictor import InputError, LoDArray, TensorSpec
from predictor.tensors.array_files import read_inputs, save_arrays


def spec(dtype):
    return [TensorSpec("x", np.dtype(dtype), (None,))]


def test_lod_survives_a_file_and_a_cast(tmp_path):
    save_arrays(tmp_path / "x.npz", {"x": LoDArray(np.arange(5.0), [[0, 2], [0, 2, 5]])})
    x = read_inputs([str(tmp_path / "x.npz")], spec("float32"))["x"]
    assert (x.lod, x.dtype, x.tolist()) == ([[0, 2], [0, 2, 5]], np.float32, [0, 1, 2, 3, 4])


@pytest.mark.parametrize(
    ("levels", "cause"),
    [({"y.lod0": [0, 5]}, "no array 'y'"), ({"x.lod1": [0, 5]}, "no x.lod0"), ({"x.lod0": [0.5]}, "whole numbers")],
)
def test_bad_lod_in_a_file(tmp_path, levels, cause):
    np.savez(tmp_path / "x.npz", x=np.arange(5.0), **levels)
    with pytest.raises(InputError, match=cause):
        read_inputs([str(tmp_path / "x.npz")], spec("float32"))


@pytest.mark.parametrize(
    ("saved", "read"),
    [
        (np.array(["né", "b"], object),) * 2,
        (np.array(["né".encode(), b"b"]), np.array(["né", "b"], object)),
        (np.array([1.5, 3], ml_dtypes.bfloat16),) * 2,
    ],
)
def test_types_that_numpy_saves_as_others(tmp_path, saved, read):
    save_arrays(tmp_path / "x.npz", {"x": saved})
    x = read_inputs([str(tmp_path / "x.npz")], spec(read.dtype))["x"]
    assert (x.dtype, x.tolist()) == (read.dtype, read.tolist())
