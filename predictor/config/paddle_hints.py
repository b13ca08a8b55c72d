"""The methods of Paddle's Config that do nothing on ONNX Runtime, or that only Paddle can honour.

Each lambda has Paddle's signature, and returns what the call changes in the getters.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from predictor.config.paddle_types import NativeConfig, PassBuilder, XpuConfig, portable
from predictor.enums import PrecisionType
from predictor.settings import Settings

_FP32 = PrecisionType.Float32


def _recorded(kind: str, effect: Callable[..., dict[str, Any] | None]) -> Callable[..., None]:
    @functools.wraps(effect, assigned=())
    def method(self: PaddleConfigMethods, *args: Any, **kwargs: Any) -> None:
        self._answers |= effect(self, *args, **kwargs) or {}
        call = method.__name__, tuple(map(portable, args)), {name: portable(arg) for name, arg in kwargs.items()}
        self.settings.paddle_calls.append(call)
        if kind == "paddle":
            self.settings.needs_paddle.append(method.__name__)

    method.kind = kind  # type: ignore[attr-defined]
    return method


def hint(effect: Callable[..., dict[str, Any] | None]) -> Callable[..., None]:
    """Tunes Paddle's own engine, and cannot change a result."""
    return _recorded("hint", effect)


def paddle_only(effect: Callable[..., dict[str, Any] | None]) -> Callable[..., None]:
    """Sends the model to native Paddle, which then gets every recorded call."""
    return _recorded("paddle", effect)


def getter(default: Any, shared_with: str = "") -> Callable[..., Any]:
    def method(self: PaddleConfigMethods) -> Any:
        return copy.copy(self._answers.get(shared_with or method.__name__, default))

    method.kind = "getter"  # type: ignore[attr-defined]
    return method


# fmt: off
class PaddleConfigMethods:
    settings: Settings
    _answers: dict[str, Any]

    # Passes and executors
    switch_ir_optim = hint(lambda self, x=True: {"ir_optim": bool(x)})
    ir_optim = getter(True)
    switch_ir_debug = hint(lambda self, x=True, passes=(): None)
    delete_pass = hint(lambda self, name: None)
    enable_custom_passes = hint(lambda self, passes=(), custom_pass_only=False: None)
    set_optimization_level = hint(lambda self, opt_level=2: None)
    enable_memory_optim = hint(lambda self, x=True: None)
    enable_new_executor = hint(lambda self, x=True: None)
    enable_new_ir = hint(lambda self, x=True: {"new_ir_enabled": bool(x)})
    new_ir_enabled = getter(False)
    enable_cinn = hint(lambda self: None)
    enable_save_optim_model = hint(lambda self, save_optimized_model=False: None)
    use_optimized_model = hint(lambda self, x=True: None)
    switch_use_feed_fetch_ops = hint(lambda self, x=True: None)
    use_feed_fetch_ops_enabled = getter(False)
    switch_specify_input_names = hint(lambda self, x=True: {"specify_input_name": bool(x)})
    specify_input_name = getter(False)
    disable_glog_info = hint(lambda self: {"glog_info_disabled": True})
    glog_info_disabled = getter(False)
    enable_onnxruntime = hint(lambda self: {"onnxruntime_enabled": True})
    disable_onnxruntime = hint(lambda self: {"onnxruntime_enabled": False})
    onnxruntime_enabled = getter(False)
    enable_ort_optimization = hint(lambda self: None)

    # oneDNN, under both of its names
    enable_onednn = hint(lambda self: {"onednn_enabled": True})
    enable_mkldnn = hint(lambda self: {"onednn_enabled": True})
    disable_onednn = hint(lambda self: {"onednn_enabled": False})
    disable_mkldnn = hint(lambda self: {"onednn_enabled": False})
    onednn_enabled = getter(True)
    mkldnn_enabled = getter(True, "onednn_enabled")
    set_onednn_cache_capacity = hint(lambda self, capacity=0: None)
    set_mkldnn_cache_capacity = hint(lambda self, capacity=0: None)
    disable_onednn_fc_passes = hint(lambda self: None)
    disable_mkldnn_fc_passes = hint(lambda self: None)
    set_onednn_op = hint(lambda self, op_types: None)
    set_mkldnn_op = hint(lambda self, op_types: None)
    set_bfloat16_op = hint(lambda self, op_types: None)
    enable_onednn_int8 = paddle_only(
        lambda self, onednn_int8_enabled_op_types=frozenset(): {"onednn_int8_enabled": True}
    )
    enable_mkldnn_int8 = paddle_only(
        lambda self, mkldnn_int8_enabled_op_types=frozenset(): {"onednn_int8_enabled": True}
    )
    onednn_int8_enabled = getter(False)
    mkldnn_int8_enabled = getter(False, "onednn_int8_enabled")

    # Paddle's own GPU kernels and TensorRT partitioning
    exp_enable_use_cutlass = hint(lambda self: None)
    exp_enable_mixed_precision_ops = hint(lambda self, op_types: None)
    exp_sparse_conv_using_buffer = hint(lambda self, kernels, strides: None)
    exp_disable_tensorrt_dynamic_shape_ops = hint(lambda self, disable: None)
    exp_disable_tensorrt_ops = hint(lambda self, op_types: None)
    exp_disable_tensorrt_subgraph = hint(lambda self, names: None)
    mark_trt_engine_outputs = hint(lambda self, output_tensor_names=(): None)
    enable_tensorrt_memory_optim = hint(lambda self, engine_memory_sharing=True, sharing_identifier=0: None)
    enable_tensorrt_inspector = hint(lambda self, inspector_serialize=False: {"tensorrt_inspector_enabled": True})
    tensorrt_inspector_enabled = getter(False)
    enable_tensorrt_explicit_quantization = hint(lambda self: {"tensorrt_explicit_quantization_enabled": True})
    tensorrt_explicit_quantization_enabled = getter(False)
    exp_specify_tensorrt_subgraph_precision = paddle_only(lambda self, fp16, int8, bfloat16: None)
    enable_tensorrt_varseqlen = paddle_only(lambda self: {"tensorrt_varseqlen_enabled": True})
    tensorrt_varseqlen_enabled = getter(False)

    # Other hardware
    enable_xpu = paddle_only(
        lambda self, l3_size=2**24, l3_locked=False, conv_autotune=False, conv_autotune_file="",
        transformer_encoder_precision="int16", transformer_encoder_adaptive_seqlen=False, enable_multi_stream=False:
        {"use_xpu": True}
    )
    use_xpu = getter(False)
    set_xpu_device_id = hint(lambda self, device_id=0: {"xpu_device_id": device_id})
    xpu_device_id = getter(0)
    set_xpu_config = hint(lambda self, config: {"xpu_config": copy.copy(config), "xpu_device_id": config.device_id})
    xpu_config = getter(XpuConfig())
    enable_custom_device = paddle_only(lambda self, device_type, device_id=0, precision=_FP32: None)
    enable_ipu = paddle_only(
        lambda self, ipu_device_num=1, ipu_micro_batch_size=1, ipu_enable_pipelining=False, ipu_batches_per_step=1: None
    )
    set_ipu_config = hint(
        lambda self, ipu_enable_fp16=False, ipu_replica_num=1, ipu_available_memory_proportion=1.0,
        ipu_enable_half_partial=False, ipu_enable_model_runtime_executor=False: None
    )
    set_ipu_custom_info = hint(lambda self, ipu_custom_ops_info=(), ipu_custom_patterns=None: None)
    load_ipu_config = paddle_only(lambda self, config_path: None)
    # fmt: on

    def pass_builder(self) -> PassBuilder:
        return self._answers.setdefault("pass_builder", PassBuilder())

    def to_native_config(self) -> NativeConfig:
        return NativeConfig(self)


for _name, _method in vars(PaddleConfigMethods).items():
    if hasattr(_method, "kind"):
        _method.__name__, _method.__qualname__ = _name, f"AnalysisConfig.{_name}"
