"""What NVIDIA's driver and libraries say about this machine."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import io
import sys
import weakref
from typing import Any

import numpy as np
import onnxruntime as ort

from predictor.errors import DeviceError

CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
_PORTABLE = 1  # cudaHostAllocPortable


def load_library(linux_name: str, windows_name: str) -> Any:
    return ctypes.CDLL(windows_name if sys.platform == "win32" else linux_name)


def require_device(device_id: int) -> None:
    """Raises DeviceError, with the cause and the cure, unless CUDA can use the device."""
    if CUDA not in ort.get_available_providers():
        raise DeviceError(
            "CUDA is not in this build of ONNX Runtime. If the CPU-only onnxruntime replaced onnxruntime-gpu, "
            "run: pip uninstall -y onnxruntime && pip install --force-reinstall --no-deps onnxruntime-gpu"
        )
    try:
        driver = load_library("libcuda.so.1", "nvcuda.dll")
    except OSError:
        raise DeviceError(
            "CUDA found no device: there is no NVIDIA driver. Install one, give the container --gpus, or use the CPU."
        ) from None
    version, count = ctypes.c_int(), ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    needed = int(ort.cuda_version.partition(".")[0] or 0)
    if version.value // 1000 < needed:
        raise DeviceError(
            f"The NVIDIA driver is too old: it supports CUDA {version.value // 1000}.{version.value % 1000 // 10}, and "
            f"ONNX Runtime needs CUDA {needed}. Upgrade the driver."
        )
    if (status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))) not in (0, _NO_DEVICE):
        raise DeviceError(
            f"CUDA failed to start, with driver error {status}. It cannot start in a fork of a process that used it."
        )
    if not 0 <= device_id < count.value:
        raise DeviceError(f"CUDA has no device {device_id}: it sees {count.value}. Check CUDA_VISIBLE_DEVICES.")


@functools.cache
def usable_devices() -> int:
    try:
        require_device(0)
    except DeviceError:
        return 0
    count = ctypes.c_int()
    load_library("libcuda.so.1", "nvcuda.dll").cuDeviceGetCount(ctypes.byref(count))
    return count.value


def tensorrt_version() -> tuple[int, int, int]:
    with contextlib.suppress(ImportError):
        __import__("tensorrt_libs")  # NVIDIA's wheel loads its libraries on import.
    try:
        number = load_library("libnvinfer.so.10", "nvinfer_10.dll").getInferLibVersion()
    except OSError:
        return 0, 0, 0
    return number // 10000, number // 100 % 100, number % 100


def load_libraries(tensorrt: bool) -> None:
    """From NVIDIA's wheels, the system or PyTorch. Raises DeviceError naming what is missing."""
    major = ort.cuda_version.partition(".")[0]
    with contextlib.redirect_stdout(io.StringIO()):  # It prints what it cannot find, and goes on.
        ort.preload_dlls()
    for name, version in (("cudart", major), ("cublas", major), ("cublasLt", major), ("curand", "10"), ("cudnn", "9")):
        try:
            load_library(f"lib{name}.so.{version}", f"{name}64_{version}.dll")
        except OSError:
            raise DeviceError(
                f"The CUDA library {name} {version} is missing. Install paddle-ort's `cuda` extra."
            ) from None
    if tensorrt and not any(tensorrt_version()):
        raise DeviceError("TensorRT 10 for CUDA is missing. Install it with pip, or drop enable_tensorrt_engine.")


@functools.cache
def _runtime() -> Any:
    major = ort.cuda_version.partition(".")[0]
    return load_library(f"libcudart.so.{major}", f"cudart64_{major}.dll")


def free_bytes(device_id: int) -> int:
    free, total, current = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_int()
    _runtime().cudaGetDevice(ctypes.byref(current))
    _runtime().cudaSetDevice(device_id)
    _runtime().cudaMemGetInfo(ctypes.byref(free), ctypes.byref(total))
    _runtime().cudaSetDevice(current)
    return free.value


def pinned_bytes(size: int) -> np.ndarray | None:
    """Page-locked host memory, which the device reads at the bus's full speed. None if there is no more."""
    address = ctypes.c_void_p()
    if _runtime().cudaHostAlloc(ctypes.byref(address), ctypes.c_size_t(size), _PORTABLE) or not address.value:
        _runtime().cudaGetLastError()  # Or the next kernel launch would report it.
        return None
    memory = (ctypes.c_uint8 * size).from_address(address.value)
    weakref.finalize(memory, _runtime().cudaFreeHost, address).atexit = False
    return np.ctypeslib.as_array(memory)
