"""Runs a session through IOBinding, with tensors left on their device."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import _pybind_state as C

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
        with device.in_use():
            return cls(_copied(feed, session, device), device)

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
Places = dict[str, Device]  # Where a session reads each input, or makes each output.
_HOST = Device()
_of_inputs: weakref.WeakKeyDictionary[ort.InferenceSession, Places] = weakref.WeakKeyDictionary()
_of_outputs: weakref.WeakKeyDictionary[ort.InferenceSession, Places] = weakref.WeakKeyDictionary()


def run_bound(
    session: ort.InferenceSession,
    feeds: dict[str, Feed],
    names: Sequence[str],
    device: Device,
    options: ort.RunOptions,
    stream: int | None = None,
) -> list[DeviceArray]:
    """The results are on `device`, which must be in use. `stream` is the one that the session was opened on, if any.

    Each input is first put where the session reads it, since a binding would copy it on some other run's stream.
    A result that the CPU makes is moved only afterwards, since a binding could put it over what a kernel still reads.
    `run_with_ortvaluevector` copies rightly, but it also copies `options`, and so never sees a cancellation.
    """
    # These are the C++ objects. The public wrappers around them cost more than a small model's kernels.
    binding, places = C.SessionIOBinding(session._sess), input_places(session)
    values = [_placed(feed, session, places.get(name, _HOST), stream) for name, feed in feeds.items()]
    for name, value in zip(feeds, values):
        binding.bind_ortvalue_input(name, value._get_c_value())
    if not feeds.keys() <= places.keys():  # The session does not say where it reads an input that has a default.
        binding.synchronize_inputs()
    sources = _output_places(session)
    for name in names:  # Unallocated, so that no run writes over the results of the one before.
        binding.bind_output(name, _as_ort_device(sources[name]))
    session._sess.run_with_iobinding(binding, options)
    # By position, the values do not keep the binding and its inputs alive.
    made = binding.get_outputs()
    results = [DeviceArray(ort.OrtValue(made[index]), sources[name]) for index, name in enumerate(names)]
    return [x if x.device == device else DeviceArray(_copied(x, session, device), device) for x in results]


def input_places(session: ort.InferenceSession) -> Places:
    if session not in _of_inputs:
        _of_inputs[session] = _places(session.get_inputs(), session.get_input_memory_infos())
    return _of_inputs[session]


def _output_places(session: ort.InferenceSession) -> Places:
    if session not in _of_outputs:
        _of_outputs[session] = _places(session.get_outputs(), session.get_output_memory_infos())
    return _of_outputs[session]


def _places(declared: Sequence[ort.NodeArg], memories: Sequence[ort.OrtMemoryInfo]) -> Places:
    return {
        item.name: Device("cuda", memory.device_id) if memory.name == "Cuda" else _HOST
        for item, memory in zip(declared, memories)
    }


@functools.cache
def _as_ort_device(device: Device) -> C.OrtDevice:
    return ort.OrtDevice.make(device.kind, device.index)._get_c_device()


def _placed(feed: Feed, session: ort.InferenceSession, place: Device, stream: int | None) -> ort.OrtValue:
    if isinstance(feed, DeviceArray) and feed.device == place and feed.value.data_ptr() % _VECTOR_BYTES == 0:
        feed.wait(stream)
        return feed.value
    if place.kind == "cpu":
        return finished_value(on_host(feed))
    return _copied(feed, session, place)


def _copied(feed: Feed, session: ort.InferenceSession, device: Device) -> ort.OrtValue:
    source = finished_value(feed)
    # The builds for CUDA 12 cannot allocate in a session, and use a pool of the process.
    allocate = getattr(
        session._sess, "create_ortvalue_from_shape_and_onnx_type", C.OrtValue.ortvalue_from_shape_and_onnx_type
    )
    value = allocate(source.shape(), source.element_type(), _as_ort_device(device))
    value.update_inplace(source._get_c_value())
    return ort.OrtValue(value)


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
