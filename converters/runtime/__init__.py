"""Opens a converted model in ONNX Runtime. The worker verifies through the same door that predictors use."""

from __future__ import annotations

import ctypes
import mmap
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from converters.converted import ALIGNMENT, WEIGHTS_FILE, Buffer
from converters.runtime import forks

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
BFLOAT16_CODE = 16  # In ONNX's TensorProto.
CHECK_MARK = "check: "  # In the name of a node that fails on purpose, before its reason.
_UNWANTED_OPTIMIZERS = (
    "ReshapeFusion",  # It drops checks.
    "ExpandElimination",  # It drops an Expand from 1 to 0.
    "SkipLayerNormFusion",  # On a CPU the fused kernel takes several times as long as its two parts.
)


def quiet_options(libraries: Sequence[Path] = (), threads: int = 1) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # What goes wrong is raised; logging it too would say it twice.
    for library in libraries:
        options.register_custom_ops_library(str(library))
    return options


def open_session(
    graph: Buffer | Path, weights: Buffer, options: ort.SessionOptions, providers: Sequence[Any] | None = (CPU,)
) -> ort.InferenceSession:
    options.add_session_config_entry("optimization.disable_specified_optimizers", ";".join(_UNWANTED_OPTIMIZERS))
    options.add_session_config_entry("session.x64quantprecision", "1")  # Without VNNI, int8 sums would saturate.
    if is_read_in_place(weights):
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    if weights:
        options.add_external_initializers_from_files_in_memory([WEIGHTS_FILE], [weights], [len(weights)])
    model = str(graph) if isinstance(graph, Path) else bytes(graph)
    session = ort.InferenceSession(model, options, providers=providers, enable_fallback=False)
    forks.protect(session)
    session._model_bytes = None  # A second copy of the model, kept only to retry on another provider.
    session._weights = weights
    if _is_mapped(weights) and hasattr(mmap, "MADV_DONTNEED"):  # The session has its own copy now.
        weights.obj.madvise(mmap.MADV_DONTNEED)  # type: ignore[union-attr]
    return session


def is_read_in_place(weights: Buffer) -> bool:
    """Otherwise each session copies them all."""
    return bool(weights) and not _is_mapped(weights) and np.frombuffer(weights, np.uint8).ctypes.data % ALIGNMENT == 0


def _is_mapped(weights: Buffer) -> bool:
    return isinstance(weights, memoryview) and isinstance(weights.obj, mmap.mmap)


def trim_heap() -> None:
    """glibc keeps freed pages until asked; other allocators have no such call and need none."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def summary(error: Exception) -> str:
    """One line of an engine's message, without its C++ stack and source paths."""
    if checks := re.findall(rf"Name:'([^']*)/{CHECK_MARK}(.*?)~\d+' Status", str(error)):
        return "in {}, {}".format(*checks[-1])
    text = str(error).rpartition("Error Message Summary:")[2]
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ :", "", text)
    text = re.sub(r"(?:/\S+cuda_call\.cc:\d+.*?)?(CU\w+ failure .*?) ; GPU=.*", r"\1", text, flags=re.DOTALL)
    text = re.sub(r"\(at /\S+\)|\[Hint:.*|-{5,}|/\S+\.(?:cc|h):\d+.*?\) (?=[\w(])", "", text)
    return " ".join(text.split())[:400]


def as_real(array: np.ndarray) -> np.ndarray:
    """A complex array as the graph takes it, with a last axis of (real, imaginary)."""
    return np.require(array, requirements="C")[..., None].view(array.real.dtype)


def as_complex(array: np.ndarray) -> np.ndarray:
    return array.view(np.result_type(array.dtype, np.complex64))[..., 0]


def to_ort_value(array: np.ndarray) -> ort.OrtValue:
    """Aliases a contiguous array."""
    array = np.require(array, requirements="C")
    if array.dtype.kind == "V" and array.dtype.name == "bfloat16":  # A name is slow to get.
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), BFLOAT16_CODE)
    return ort.OrtValue.ortvalue_from_numpy(array)


def to_array(value: ort.OrtValue) -> np.ndarray:
    """Aliases a value in host memory, and copies one from a device."""
    if value.element_type() != BFLOAT16_CODE:
        return value.numpy()
    import ml_dtypes

    host = value if value.device_name() == "cpu" else _copied_to_host(value)
    return np.asarray(_Bits(host)).view(ml_dtypes.bfloat16)


def _copied_to_host(value: ort.OrtValue) -> ort.OrtValue:
    host = ort.OrtValue.ortvalue_from_shape_and_type(value.shape(), value.element_type())
    host.update_inplace(value)
    return host


class _Bits:
    """Shows NumPy a bfloat16 value as uint16, and keeps the value alive."""

    def __init__(self, value: ort.OrtValue) -> None:
        self._value = value
        self.__array_interface__ = {
            "version": 3,
            "typestr": np.dtype(np.uint16).str,
            "shape": tuple(value.shape()),
            "data": (value.data_ptr(), False),
        }
