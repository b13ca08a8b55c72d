"""Opens sessions on TensorRT, for the shapes that the user allows."""

from __future__ import annotations

import hashlib
import os
import re
from pathlib import Path
from typing import Any

import onnxruntime as ort

from converters import runtime
from converters.cache.keys import cache_key
from converters.cache_folders import private_folder
from converters.converted import ConvertedModel
from predictor.engines.gpu import driver
from predictor.engines.gpu.sessions import open_on_gpu
from predictor.engines.onnx_runtime import Model
from predictor.engines.shape_ranges import read_ranges
from predictor.enums import PrecisionType
from predictor.errors import DeviceError, InputError
from predictor.settings import Settings, ShapeRange

TF32_VARIABLE = "NVIDIA_TF32_OVERRIDE"
LACKS_RANGES = "has no associated shape profiles provided: "  # ONNX Runtime's words, before the tensors' names.
_FIRST_WITH_TF32 = (8, 0)
_INPUT_CHECK = re.compile(rf"input [^/]*/{runtime.CHECK_MARK}".encode())


def is_wanted(settings: Settings) -> bool:
    """As in Paddle, a predictor that collects shape ranges runs without TensorRT."""
    return settings.tensorrt.enabled and not settings.tensorrt.collect


def require_support(settings: Settings) -> None:
    """Refuses what the provider would ignore."""
    if settings.tensorrt.precision == PrecisionType.Int8:
        raise DeviceError("TensorRT's int8 calibration is not available on CUDA here. Use Half, or Float32.")
    if settings.gpu.memory_limit:
        raise DeviceError(
            "TensorRT allocates outside set_gpu_memory_limit. Drop one of the two; "
            "the workspace_size of enable_tensorrt_engine bounds its scratch memory."
        )
    if _has_unwanted_tf32(settings):  # Setting the variable here would break engines that the process already has.
        raise DeviceError(
            "On this GPU TensorRT rounds float32 products to TF32, which loosens agreement with Paddle. "
            f"Start the process with {TF32_VARIABLE}=0 to stop that, or accept it with config.enable_tf32()."
        )
    driver.require_tensorrt()


def _has_unwanted_tf32(settings: Settings) -> bool:
    if settings.gpu.tf32 or settings.tensorrt.precision != PrecisionType.Float32:
        return False
    if os.environ.get(TF32_VARIABLE) == "0":
        return False
    return driver.compute_capability(settings.gpu.device_id) >= _FIRST_WITH_TF32


class TensorRt:
    """Without ranges, the provider itself builds an engine again whenever a shape is outside all that it has seen."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self._model, self._settings = model, settings
        self._ranges = _given_ranges(settings)
        self._is_built_for_ranges = True

    def open(self, conv_search: str) -> ort.InferenceSession:
        trt = self._settings.tensorrt
        try:
            return open_on_gpu(self._model, self._settings, conv_search, tensorrt=self._options())
        except DeviceError as error:
            _, is_lacking, names = str(error.__cause__).partition(LACKS_RANGES)
            if not is_lacking:
                raise
        if trt.tuned and not trt.build_at_runtime:
            raise DeviceError(
                f"TensorRT needs a range for every tensor that enters one of its engines, and has none for {names}. "
                "Pass allow_build_at_runtime=True to enable_tuned_tensorrt_dynamic_shape."
            )
        self._is_built_for_ranges = False
        return open_on_gpu(self._model, self._settings, conv_search, tensorrt=self._options())

    def check(self, feeds: dict[str, Any]) -> None:
        """Raises for a shape that would need an engine to be built, unless that is allowed."""
        if not self._settings.tensorrt.build_at_runtime and (outside := self._outside(feeds)):
            name = next(iter(outside))
            low, high, _ = self._ranges[name]
            raise InputError(
                f"Input {name!r} has shape {outside[name]}, outside TensorRT's range from {low} to {high}. Widen the "
                "range, or call enable_tuned_tensorrt_dynamic_shape with allow_build_at_runtime=True."
            )

    def reopened_for(self, feeds: dict[str, Any], conv_search: str) -> ort.InferenceSession | None:
        """A session for wider ranges, if `feeds` need one."""
        if not self._is_built_for_ranges or not (outside := self._outside(feeds)):
            return None
        earlier = dict(self._ranges)
        for name, shape in outside.items():
            low, high, usual = earlier[name]
            self._ranges[name] = list(map(min, low, shape)), list(map(max, high, shape)), usual
        try:
            return self.open(conv_search)
        except DeviceError:
            self._ranges = earlier
            raise

    def _outside(self, feeds: dict[str, Any]) -> dict[str, list[int]]:
        shapes = {name: list(feeds[name].shape) for name in feeds if name in self._ranges}
        return {name: shape for name, shape in shapes.items() if not _is_within(shape, self._ranges[name])}

    def _options(self) -> dict[str, Any]:
        trt = self._settings.tensorrt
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
        if _has_inner_checks(self._model):  # They are Reshapes, which CUDA's provider is known to refuse.
            options["trt_op_types_to_exclude"] = "Reshape"
        if self._is_built_for_ranges:
            options |= _profile(self._ranges)
        if folder := _engine_folder(self._settings, options):
            options |= {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(folder)}
        return options


def _given_ranges(settings: Settings) -> dict[str, ShapeRange]:
    trt = settings.tensorrt
    if not (trt.tuned and trt.ranges_file):
        return dict(trt.ranges)
    try:
        return read_ranges(Path(trt.ranges_file))
    except OSError as error:
        raise DeviceError(
            f"TensorRT's shape ranges cannot be read from {trt.ranges_file}: {error.strerror}. "
            "Make the file with collect_shape_range_info and some runs."
        ) from None


def _is_within(shape: list[int], bounds: ShapeRange) -> bool:
    return all(low <= size <= high for size, low, high in zip(shape, bounds[0], bounds[1]))


def _profile(ranges: dict[str, ShapeRange]) -> dict[str, str]:
    """Scalars, and names with the option's separators, would spoil it. Names of no input are ignored."""
    usable = {name: bounds for name, bounds in ranges.items() if bounds[0] and not set(name) & set(":,")}
    return {
        f"trt_profile_{bound}_shapes": ",".join(f"{name}:{'x'.join(map(str, usable[name][index]))}" for name in usable)
        for index, bound in enumerate(("min", "max", "opt") if usable else ())
    }


def _has_inner_checks(model: Model) -> bool:
    """Other than that an input is large enough, which TensorRT's own rules for shapes see to."""
    graph = model.graph if isinstance(model, ConvertedModel) else model
    stored = graph.read_bytes() if isinstance(graph, Path) else bytes(graph)
    return stored.count(f"/{runtime.CHECK_MARK}".encode()) > len(_INPUT_CHECK.findall(stored))


def _engine_folder(settings: Settings, options: dict[str, Any]) -> Path | None:
    """TensorRT names an engine by the graph's shape alone, so each set of weights and options gets a folder."""
    source = settings.source
    if source is None or source.in_memory:
        return None
    built_with = repr((options, os.environ.get(TF32_VARIABLE))).encode()
    key = cache_key(source.digest(), settings.conversion_options()) + hashlib.sha256(built_with).hexdigest()[:8]
    try:
        chosen = settings.tensorrt.cache_folder
        folder = (Path(chosen) if chosen else private_folder("tensorrt")) / key
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return None
    return folder
