"""OpenVINO as an execution provider, from the `openvino` extra."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import json
from typing import Any

import onnxruntime as ort

from predictor.errors import DeviceError

_PACKAGE = "onnxruntime_ep_openvino"


def unavailable() -> str:
    """Why the provider cannot be used, or nothing."""
    try:
        _cpu_device()
    except DeviceError as error:
        return str(error)
    return ""


def add_provider(options: ort.SessionOptions, threads: int, precision: str) -> None:
    # Left to itself it would choose bfloat16 wherever the processor has it.
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32",
        "INFERENCE_NUM_THREADS": str(threads),
    }
    settings |= {"NUM_STREAMS": "1", "ENABLE_CPU_PINNING": "NO"}
    options.add_provider_for_devices([_cpu_device()], {"load_config": json.dumps({"CPU": settings})})
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL  # It fuses better from plain ONNX.


def _cpu_device() -> Any:
    if not importlib.util.find_spec(_PACKAGE):
        raise DeviceError("OpenVINO is not installed. Install paddle-ort's `openvino` extra.")
    name = _register()
    for device in ort.get_ep_devices():
        if device.ep_name == name and device.device.type == ort.OrtHardwareDeviceType.CPU:
            return device
    raise DeviceError("OpenVINO's plugin offers no device for this processor; it is made for Intel's.")


@functools.cache
def _register() -> str:
    plugin = importlib.import_module(_PACKAGE)
    ort.register_execution_provider_library("openvino", plugin.get_library_path())
    return plugin.get_ep_name()
