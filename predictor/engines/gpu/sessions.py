"""Opens a session on ONNX Runtime's CUDA provider."""

from __future__ import annotations

from typing import Any

import onnxruntime as ort

from converters import runtime
from converters.errors import KernelsRefusedError
from converters.runtime import CUDA
from predictor.engines.gpu.driver import TENSORRT
from predictor.engines.onnx_runtime import Model, open_model
from predictor.errors import DeviceError
from predictor.settings import Settings

_LAST_DEFAULT_STREAM = 2  # 0, then CUDA's handles for the legacy and the per-thread default streams.


def users_stream(settings: Settings) -> int | None:
    """A default stream counts as none, as 0 does to ONNX Runtime. Runs then wait for the whole device instead."""
    stream = settings.gpu.stream or 0
    return int(stream) if stream > _LAST_DEFAULT_STREAM else None


def open_on_gpu(
    model: Model, settings: Settings, conv_search: str, graphs: bool = False, tensorrt: dict[str, Any] | None = None
) -> ort.InferenceSession:
    """With `tensorrt`, the options for that provider, it gets the first choice of nodes."""
    gpu = settings.gpu
    # ONNX Runtime warns whenever a device is named, so the usual one is not.
    shared = _given(device_id=gpu.device_id, user_compute_stream=users_stream(settings))
    cuda = _given(gpu_mem_limit=gpu.memory_limit) | {
        "cudnn_conv_algo_search": conv_search.upper(),
        "use_tf32": int(gpu.tf32),
        "enable_cuda_graph": int(graphs),
        "arena_extend_strategy": "kSameAsRequested",  # With the default, the first region is never freed.
    }
    wanted = [(TENSORRT, shared | tensorrt)] if tensorrt else []
    wanted.append((CUDA, shared | cuda))
    try:
        session = open_model(model, settings, wanted)
    except KernelsRefusedError:
        raise
    except Exception as error:
        raise DeviceError(f"CUDA cannot load the model: {runtime.summary(error)}") from error
    if missing := [name for name, _ in wanted if name not in session.get_providers()]:  # ONNX Runtime only warns.
        raise DeviceError(
            f"{missing[0]} did not start, so CUDA is not in use. config.set_log_level('error') shows why."
        )
    return session


def _given(**options: int | None) -> dict[str, Any]:
    return {name: str(value) for name, value in options.items() if value}
