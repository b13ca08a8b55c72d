"""Runs a session through IOBinding, with tensors left on their device."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime as ort

from converters import runtime
from predictor.errors import InputError
from predictor.tensors import cuda_calls, dlpack
from predictor.tensors.specs import onnx_dtype

DLPACK_CUDA = 2
_LEGACY_STREAM = 1  # In DLPack's numbering.
_VECTOR_BYTES = 16  # Kernels load this much at once, and a slice of another library's tensor may start anywhere.


@dataclass(frozen=True)
class Device:
    kind: str = "cpu"
    index: int = 0

    def in_use(self) -> contextlib.AbstractContextManager[None]:
        return cuda_calls.using(self.index) if self.kind == "cuda" else contextlib.nullcontext()


class DeviceArray:
    """A tensor that ONNX Runtime holds, usually on a GPU. PyTorch, CuPy and Paddle take it with `from_dlpack`."""

    def __init__(self, value: ort.OrtValue, device: Device, source: Any = None) -> None:
        self.value, self.device = value, device
        self.shape = tuple(value.shape())
        self.dtype = onnx_dtype(value.data_type())
        self._source = source  # The other library's tensor that this one is a view of.
        self._is_shared = source is not None  # Another library may have work queued on it.

    @classmethod
    def from_dlpack(cls, data: Any) -> DeviceArray:
        """From another library's tensor on a GPU."""
        capsule = data.__dlpack__(stream=_LEGACY_STREAM)
        try:
            value = ort.OrtValue.from_dlpack(capsule)
        except Exception as error:
            if "contiguous" in str(error):
                raise InputError(
                    "An input on a GPU must be contiguous, and this one is strided, as a transpose or slice is. "
                    "Use .contiguous(), or cupy.ascontiguousarray."
                ) from None
            raise InputError(f"ONNX Runtime cannot take this tensor on a GPU: {runtime.summary(error)}") from None
        return cls(value, Device("cuda", data.__dlpack_device__()[1]), data)

    @classmethod
    def copy_of(cls, feed: Feed, session: ort.InferenceSession, device: Device) -> DeviceArray:
        """In the session's memory, which its limit counts and a shrink frees."""
        # The builds for CUDA 12 cannot allocate there, and use a pool of the process.
        allocate = getattr(session, "create_ortvalue_from_shape_and_type", ort.OrtValue.ortvalue_from_shape_and_type)
        source = finished_value(feed)
        with device.in_use():
            allocated = allocate(source.shape(), source.element_type(), device.kind, device.index)
            value = ort.OrtValue(allocated._get_c_value())  # The first wrapper is refused by other sessions.
            value.update_inplace(source)
        return cls(value, device)

    def wait(self, stream: int | None = None) -> None:
        """Makes `stream`, or else this thread, wait for what other libraries have queued on the tensor."""
        if stream and self._source is not None:
            self._source.__dlpack__(stream=stream)
        elif self._is_shared:  # Their streams are unknown, and DLPack orders only the calling thread's.
            cuda_calls.wait_for(self.device.index)

    def copy(self) -> np.ndarray:
        """To the host."""
        array = on_host(self)
        return array.copy() if self.device.kind == "cpu" else array

    def __dlpack__(self, **_: Any) -> Any:
        """A run waits for its stream, so the values are ready for every other."""
        if self.device.kind == "cpu":
            return self.value.__dlpack__()
        self.wait()
        self._is_shared, index = True, self.device.index
        # The consumer may drop it with reads still queued, and the next run would write over it.
        return dlpack.lend(self.value.__dlpack__(), lambda: cuda_calls.wait_for(index))

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.value.__dlpack_device__()


Feed = np.ndarray | DeviceArray


def run_bound(
    session: ort.InferenceSession,
    feeds: dict[str, Feed],
    names: Sequence[str],
    device: Device,
    options: ort.RunOptions,
    stream: int | None = None,
) -> list[DeviceArray]:
    """The results are on `device`. `stream` is the one that the session was opened on, if any.

    Each input is first put where the session reads it, since a binding would copy it on some other run's stream.
    `run_with_ortvaluevector` copies rightly, but it also copies `options`, and so never sees a cancellation.
    """
    binding, places = session.io_binding(), input_places(session)
    for name, feed in feeds.items():
        binding.bind_ortvalue_input(name, _placed(feed, session, places.get(name, Device()), stream))
    if not feeds.keys() <= places.keys():  # The session does not say where it reads an input that has a default.
        binding.synchronize_inputs()
    for name in names:  # Unallocated, so that no run writes over the results of the one before.
        binding.bind_output(name, device.kind, device.index)
    session.run_with_iobinding(binding, options)
    # By position, the values do not keep the binding and its inputs alive.
    results = binding.get_outputs_as_ortvaluevector()
    return [DeviceArray(ort.OrtValue(results[index]), device) for index in range(len(names))]


def input_places(session: ort.InferenceSession) -> dict[str, Device]:
    return {
        declared.name: Device("cuda", memory.device_id) if memory.name == "Cuda" else Device()
        for declared, memory in zip(session.get_inputs(), session.get_input_memory_infos())
    }


def _placed(feed: Feed, session: ort.InferenceSession, place: Device, stream: int | None) -> ort.OrtValue:
    if isinstance(feed, DeviceArray) and feed.device == place and feed.value.data_ptr() % _VECTOR_BYTES == 0:
        feed.wait(stream)
        return feed.value
    if place.kind == "cpu":
        return finished_value(on_host(feed))
    return DeviceArray.copy_of(feed, session, place).value


def finished_value(feed: Feed) -> ort.OrtValue:
    """Where it lies, with nothing still writing to it."""
    if isinstance(feed, DeviceArray):
        feed.wait()
        return feed.value
    return runtime.to_ort_value(runtime.as_real(feed) if feed.dtype.kind == "c" else feed)


def on_host(value: Any) -> Any:
    if not isinstance(value, DeviceArray):
        return value
    with value.device.in_use():
        return runtime.to_array(finished_value(value))
