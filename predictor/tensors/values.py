"""Turns what users pass into what engines take."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from converters.lod import LoDArray
from predictor.errors import InputError
from predictor.tensors.binding import DLPACK_CUDA, DeviceArray, on_host
from predictor.tensors.specs import TensorSpec


def is_paddle_tensor(data: Any) -> bool:
    return type(data).__module__.startswith("paddle") and isinstance(data, sys.modules["paddle"].Tensor)


def shared(data: Any, spec: TensorSpec) -> Any:
    """`data` as a checked feed, without a copy wherever its layout allows."""
    if spec.dtype is None:
        if not isinstance(data, list | dict):
            raise InputError(f"Input {spec.name!r} is {spec}: expected a list or dict, but got {type(data).__name__}.")
        return data
    if type(data) is LoDArray:
        return LoDArray(spec.accept(np.asarray(data)), data.lod)
    if isinstance(data, np.ndarray | np.generic) or (spec.dtype.kind == "O" and isinstance(data, list | tuple | str)):
        return spec.accept(np.asarray(data))
    if _is_dense_tensor(data):  # What a paddle.Tensor wraps. It has only the capsule form of DLPack.
        value = shared(sys.modules["paddle"].from_dlpack(data._to_dlpack()), spec)
        return LoDArray(on_host(value), data.lod()) if data.lod() else value
    data = data.detach() if is_paddle_tensor(data) else data
    if isinstance(data, DeviceArray) or (hasattr(data, "__dlpack__") and data.__dlpack_device__()[0] == DLPACK_CUDA):
        array = data if isinstance(data, DeviceArray) else DeviceArray.from_dlpack(data)
        spec.check_dtype(array.dtype)
        spec.check_shape(array.shape)
        return array
    if is_paddle_tensor(data) and str(data.dtype).endswith("bfloat16"):  # NumPy cannot import it through DLPack.
        return spec.accept(data.numpy())
    if hasattr(data, "__dlpack__"):
        return spec.accept(np.from_dlpack(data))
    raise TypeError(
        f"Input {spec.name!r} takes a NumPy array or an object with __dlpack__, not {type(data).__name__}. "
        f"Use numpy.asarray(data, '{spec.dtype}')."
    )


def _is_dense_tensor(data: Any) -> bool:
    return type(data).__module__.startswith("paddle") and isinstance(data, sys.modules["paddle"].base.core.DenseTensor)


def copied(value: Any) -> Any:
    if isinstance(value, list):
        return [copied(item) for item in value]
    return value.copy() if isinstance(value, np.ndarray | dict | DeviceArray) else value


def summary(value: Any) -> str:
    """Shape, dtype and statistics."""
    if isinstance(value, DeviceArray):
        return f"on {value.value.device_name()}, {summary(on_host(value))}"
    if not isinstance(value, np.ndarray):
        return f"{type(value).__name__} of {len(value)}"
    text = f"shape={list(value.shape)}, dtype={value.dtype}"
    if value.dtype.kind == "O" or not value.size:
        return text
    numbers = np.abs(value) if value.dtype.kind == "c" else value.astype(np.float64)
    finite = numbers[np.isfinite(numbers)]
    if finite.size:
        text += f", min={finite.min():.4g}, max={finite.max():.4g}, mean={finite.mean():.4g}, std={finite.std():.4g}"
    return text + (f", not finite={value.size - finite.size}" if finite.size < value.size else "")
