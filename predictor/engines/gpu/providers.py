"""Settings as options for ONNX Runtime's CUDA and TensorRT providers."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

from converters.cache.keys import cache_key
from converters.cache.store import private_folder
from predictor.engines.declared import declared_inputs
from predictor.engines.gpu.driver import CUDA, TENSORRT
from predictor.engines.shape_ranges import read_ranges
from predictor.enums import PrecisionType
from predictor.errors import DeviceError
from predictor.settings import Settings

Provider = tuple[str, dict[str, Any]]


def providers(settings: Settings, conv_search: str, graphs: bool = False) -> list[Provider]:
    gpu = settings.gpu
    shared: dict[str, Any] = {"device_id": gpu.device_id}
    if gpu.stream is not None:
        shared["user_compute_stream"] = str(gpu.stream)
    cuda = shared | {
        "cudnn_conv_algo_search": conv_search.upper(),
        "use_tf32": int(gpu.tf32),
        "enable_cuda_graph": int(graphs),
        "arena_extend_strategy": "kSameAsRequested",  # With the default, the first region is never freed.
    }
    if gpu.memory_limit:
        cuda["gpu_mem_limit"] = gpu.memory_limit
    if not settings.tensorrt.enabled:
        return [(CUDA, cuda)]
    return [(TENSORRT, shared | _tensorrt(settings)), (CUDA, cuda)]


def _tensorrt(settings: Settings) -> dict[str, Any]:
    trt = settings.tensorrt
    if trt.precision == PrecisionType.Int8:
        raise DeviceError("TensorRT's int8 calibration is not available on CUDA here. Use Half, or Float32.")
    options: dict[str, Any] = {
        "trt_max_workspace_size": trt.workspace,
        "trt_min_subgraph_size": trt.min_subgraph_size,
        "trt_builder_optimization_level": trt.optimization_level,
        "trt_fp16_enable": trt.precision == PrecisionType.Half,
        "trt_bf16_enable": trt.precision == PrecisionType.Bfloat16,
        "trt_layer_norm_fp32_fallback": trt.precision == PrecisionType.Half,
    }
    if trt.dla_core is not None:
        options |= {"trt_dla_enable": True, "trt_dla_core": trt.dla_core}
    ranges = read_ranges(Path(trt.ranges_file)) if trt.tuned and trt.ranges_file else trt.ranges
    if ranges:  # Paddle's ranges also name inner tensors, which TensorRT works out for itself here.
        ranges = {spec.name: ranges[spec.name] for spec in declared_inputs(settings) if spec.name in ranges}
    for position, bound in enumerate(("min", "max", "opt") if ranges else ()):
        shapes = (f"{name}:{'x'.join(map(str, bounds[position]))}" for name, bounds in ranges.items())
        options[f"trt_profile_{bound}_shapes"] = ",".join(shapes)
    if folder := _engine_folder(settings, options):
        options |= {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(folder)}
    return options


def _engine_folder(settings: Settings, options: dict[str, Any]) -> Path | None:
    """TensorRT names an engine by the graph's shape alone, so each set of weights and options gets a folder."""
    source = settings.source
    if source is None or source.in_memory:
        return None
    key = (
        cache_key(source.digest(), settings.conversion_options())
        + hashlib.sha256(repr(options).encode()).hexdigest()[:8]
    )
    try:
        chosen = settings.tensorrt.cache_folder
        folder = (Path(chosen) if chosen else private_folder("tensorrt")) / key
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return None
    return folder
