"""Runs a session through IOBinding, with tensors left on their device. The CPU and the GPU take the same path."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime as ort

from converters import runtime
from predictor.tensors.specs import onnx_dtype

DLPACK_CUDA = 2
_LEGACY_STREAM = 1  # In DLPack's numbering.


@dataclass(frozen=True)
class Device:
    kind: str = "cpu"
    index: int = 0
    stream: int | None = None


class DeviceArray:
    """A tensor that ONNX Runtime holds, usually on a GPU. PyTorch, CuPy and Paddle take it with `from_dlpack`."""

    def __init__(self, value: ort.OrtValue, source: Any = None) -> None:
        self.value = value
        self.source = source  # Another library's tensor, which that library may still be writing.
        self.shape = tuple(value.shape())
        self.dtype = onnx_dtype(value.data_type())

    @classmethod
    def from_dlpack(cls, data: Any) -> DeviceArray:
        is_cuda = data.__dlpack_device__()[0] == DLPACK_CUDA
        capsule = data.__dlpack__(stream=_LEGACY_STREAM) if is_cuda else data.__dlpack__()
        return cls(ort.OrtValue.from_dlpack(capsule), data)

    @classmethod
    def empty(cls, shape: Sequence[int], dtype: np.dtype, device: Device) -> DeviceArray:
        return cls(ort.OrtValue.ortvalue_from_shape_and_type(list(shape), dtype.type, device.kind, device.index))

    def copy(self) -> np.ndarray:
        """To the host."""
        array = runtime.to_array(self.value)
        return array.copy() if self.value.device_name() == "cpu" else array

    def __dlpack__(self, *, stream: int | None = None, **_: Any) -> Any:
        return self.value.__dlpack__()  # A run waits for its stream, so the values are ready for every other.

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.value.__dlpack_device__()


def run_bound(
    session: ort.InferenceSession, feeds: dict[str, Any], names: Sequence[str], device: Device, options: ort.RunOptions
) -> list[DeviceArray]:
    binding = session.io_binding()
    values = {name: as_ort_value(feed) for name, feed in feeds.items()}
    wait_for_producers(binding, feeds, device)
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for name in names:  # Unallocated, so that no run writes over the results of the one before.
        binding.bind_output(name, device.kind, device.index)
    session.run_with_iobinding(binding, options)
    return list(map(DeviceArray, binding.get_outputs()))


def wait_for_producers(binding: ort.IOBinding, feeds: dict[str, Any], device: Device) -> None:
    """Orders the run after whatever other libraries have queued on their tensors."""
    sources = [feed.source for feed in feeds.values() if isinstance(feed, DeviceArray) and feed.source is not None]
    if device.stream is not None:
        for source in sources:
            source.__dlpack__(stream=device.stream or _LEGACY_STREAM)  # The producer makes that stream wait.
    elif sources:
        binding.synchronize_inputs()  # Our stream is ONNX Runtime's secret, so the whole device must be waited for.


def as_ort_value(feed: np.ndarray | DeviceArray) -> ort.OrtValue:
    if isinstance(feed, DeviceArray):
        return feed.value
    return runtime.to_ort_value(runtime.as_real(feed) if feed.dtype.kind == "c" else feed)


def on_host(value: Any) -> Any:
    return runtime.to_array(value.value) if isinstance(value, DeviceArray) else value
