"""The few calls of CUDA that choose a device and wait for it.

They go to the runtime library that ONNX Runtime loaded. NVIDIA's `cuda-bindings` carries a runtime of its own, and
would be a further requirement for those whose CUDA comes from the system or from PyTorch.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

import onnxruntime as ort

from predictor.errors import DeviceError


def cuda_major() -> int:
    return int(ort.cuda_version.partition(".")[0])


def load_library(linux_name: str, windows_name: str) -> Any:
    return ctypes.CDLL(windows_name if sys.platform == "win32" else linux_name)


@functools.cache
def driver() -> Any:
    return load_library("libcuda.so.1", "nvcuda.dll")


@functools.cache
def runtime() -> Any:
    return load_library(f"libcudart.so.{cuda_major()}", f"cudart64_{cuda_major()}.dll")


class _Users:
    """Counts the `using` blocks in progress. While a CUDA graph is captured, most calls fail in every other thread."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock, self.count = threading.RLock(), 0

    def add(self, count: int) -> None:
        with self.lock:
            self.count += count


_users = _Users()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_users.reset)


class using:  # A generator would be slower, and every run has several.
    """Goes around everything that reaches CUDA, which otherwise opens device 0 for a thread that has chosen none."""

    def __init__(self, index: int) -> None:
        self._index, self._previous = index, ctypes.c_void_p()

    def __enter__(self) -> None:
        get_context, set_device = driver().cuCtxGetCurrent, runtime().cudaSetDevice
        _users.add(1)
        get_context(ctypes.byref(self._previous))
        set_device(self._index)

    def __exit__(self, *_: object) -> None:
        if self._previous:  # PyTorch's current device is this same setting. Going back to none would open device 0.
            driver().cuCtxSetCurrent(self._previous)
        _users.add(-1)


@contextlib.contextmanager
def alone() -> Iterator[bool]:
    """Inside `using`: whether no other such block is in progress. No thread enters one until this block ends."""
    with _users.lock:
        yield _users.count == 1


def wait_for(index: int) -> None:
    """Until all that any library has queued on the device is done."""
    with using(index):
        if status := runtime().cudaDeviceSynchronize():
            raise DeviceError(f"Work on GPU {index} failed with CUDA error {status}. Start the process again.")


def free_bytes(index: int) -> int:
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    with using(index):
        runtime().cudaMemGetInfo(ctypes.byref(free), ctypes.byref(total))
    return free.value
