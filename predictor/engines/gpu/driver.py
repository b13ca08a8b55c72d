"""What NVIDIA's driver and libraries say about this machine."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import io

import onnxruntime as ort

from converters.runtime import CUDA
from predictor.errors import DeviceError
from predictor.tensors.cuda_calls import cuda_major, driver, load_library, runtime

TENSORRT = "TensorrtExecutionProvider"
_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
_CAPABILITY_ATTRIBUTES = (75, 76)  # cudaDevAttrComputeCapabilityMajor and Minor
_PROCESSORS_ATTRIBUTE = 16  # cudaDevAttrMultiProcessorCount
_OLDEST_FOR_CUDA_13 = (7, 5)
_USE_CUDA_12 = "use CUDA 12: pip install 'onnxruntime-gpu[cuda,cudnn]==1.26.0' 'nvidia-cudnn-cu12<9.11'"


def require_device(device_id: int) -> None:
    """Raises DeviceError, with the cause and the cure, unless CUDA can use the device."""
    if not 0 <= device_id < (count := _device_count()):
        raise DeviceError(f"CUDA has no device {device_id}: it sees {count}. Check CUDA_VISIBLE_DEVICES.")


@functools.cache
def usable_devices() -> int:
    try:
        return _device_count()
    except DeviceError:
        return 0


def _device_count() -> int:
    if CUDA not in ort.get_available_providers():
        raise DeviceError(
            "CUDA is not in this build of ONNX Runtime. If the CPU-only onnxruntime replaced onnxruntime-gpu, "
            "run: pip uninstall -y onnxruntime && pip install --force-reinstall --no-deps onnxruntime-gpu"
        )
    version, count = ctypes.c_int(), ctypes.c_int()
    try:
        driver().cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        raise DeviceError(
            "CUDA found no device: there is no NVIDIA driver. Install one, give the container --gpus, or use the CPU."
        ) from None
    major, minor = version.value // 1000, version.value % 1000 // 10
    if major < cuda_major():
        raise DeviceError(
            f"The NVIDIA driver is too old: it supports CUDA {major}.{minor}, and ONNX Runtime needs CUDA "
            f"{cuda_major()}. Upgrade to driver 580 or later" + (f", or {_USE_CUDA_12}" if major == 12 else ".")
        )
    if (status := driver().cuInit(0) or driver().cuDeviceGetCount(ctypes.byref(count))) not in (0, _NO_DEVICE):
        raise DeviceError(
            f"CUDA failed to start, with driver error {status}. It cannot start in a fork of a process that used it."
        )
    return count.value


def load_libraries() -> None:
    """From NVIDIA's wheels, the system or PyTorch. Raises DeviceError naming what is missing."""
    major = cuda_major()
    with contextlib.redirect_stdout(io.StringIO()):  # It prints what it cannot find, and goes on.
        ort.preload_dlls()
    for name, version in (("cudart", major), ("cublas", major), ("cublasLt", major), ("curand", 10), ("cudnn", 9)):
        try:
            load_library(f"lib{name}.so.{version}", f"{name}64_{version}.dll")
        except OSError:
            raise DeviceError(
                f"The CUDA library {name} {version} is missing. Install paddle-ort's `cuda` extra."
            ) from None


def compute_capability(device_id: int) -> tuple[int, int]:
    major, minor = (_attribute(device_id, number) for number in _CAPABILITY_ATTRIBUTES)
    return major, minor


def processor_count(device_id: int) -> int:
    return _attribute(device_id, _PROCESSORS_ATTRIBUTE)


def _attribute(device_id: int, number: int) -> int:
    runtime().cudaDeviceGetAttribute(ctypes.byref(found := ctypes.c_int()), number, device_id)
    return found.value


def require_kernels(device_id: int) -> None:
    """On an older GPU a session opens, and then each kernel fails to launch."""
    capability = compute_capability(device_id)
    if cuda_major() >= 13 and capability < _OLDEST_FOR_CUDA_13:
        raise DeviceError(
            f"GPU {device_id} has compute capability {capability[0]}.{capability[1]}, and CUDA {cuda_major()} needs "
            f"7.5 or more. For a V100 or an older GPU, {_USE_CUDA_12}"
        )


def tensorrt_version() -> tuple[int, int, int]:
    """Zeros without version 10, the only one that ONNX Runtime's provider links."""
    with contextlib.suppress(ImportError):
        __import__("tensorrt_libs")  # NVIDIA's wheel loads its libraries on import.
    try:
        number = load_library("libnvinfer.so.10", "nvinfer_10.dll").getInferLibVersion()
    except OSError:
        return 0, 0, 0
    return number // 10000, number // 100 % 100, number % 100


def require_tensorrt() -> None:
    if not any(tensorrt_version()):
        raise DeviceError(
            "TensorRT 10 is missing, and ONNX Runtime can use no other version. "
            f"Drop enable_tensorrt_engine, or run: pip install 'tensorrt-cu{cuda_major()}>=10,<11'"
        )
