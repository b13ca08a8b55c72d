"""Paddle's predictor API on ONNX Runtime."""

# First, because it turns ONNX Runtime's telemetry off before anything loads ONNX Runtime.
from converters.errors import CacheWarning, ConversionError, ModelError, ModelNotFoundError
from converters.lod import LoDArray
from converters.report import ConversionReport
from predictor.cancellation import Cancellation
from predictor.compat.functions import (
    InternalUtils,
    _get_phi_kernel_name,
    convert_to_mixed_precision,
    get_num_bytes_of_data_type,
    get_trt_compile_version,
    get_trt_runtime_version,
    get_version,
)
from predictor.compat.startup.paddle_ort_hook import install as patch_paddle
from predictor.config.analysis_config import AnalysisConfig
from predictor.config.paddle_types import XpuConfig
from predictor.enums import DataType, PlaceType, PrecisionType
from predictor.errors import (
    BusyWarning,
    DeviceError,
    FallbackWarning,
    InputError,
    OutOfMemoryError,
    RewriteWarning,
    RunCancelledError,
    RunError,
    RunTimeoutError,
    UncheckedWarning,
)
from predictor.pool import PredictorPool
from predictor.predictor import ONNXRuntimePredictor, create_predictor
from predictor.tensors.handles import Tensor
from predictor.tensors.specs import ModelMetadata, TensorSpec
from predictor.version import __version__ as __version__

Config = AnalysisConfig
Predictor = ONNXRuntimePredictor


def __getattr__(name: str) -> object:
    if name == "tune":  # On first use, to keep a warm start short.
        from predictor.tuning.search import tune

        return tune
    raise AttributeError(f"module 'predictor' has no attribute {name!r}")


__all__ = [
    "AnalysisConfig",
    "BusyWarning",
    "CacheWarning",
    "Cancellation",
    "Config",
    "ConversionError",
    "ConversionReport",
    "DataType",
    "DeviceError",
    "FallbackWarning",
    "InputError",
    "InternalUtils",
    "LoDArray",
    "ModelError",
    "ModelMetadata",
    "ModelNotFoundError",
    "ONNXRuntimePredictor",
    "OutOfMemoryError",
    "PlaceType",
    "PrecisionType",
    "Predictor",
    "PredictorPool",
    "RewriteWarning",
    "RunCancelledError",
    "RunError",
    "RunTimeoutError",
    "Tensor",
    "TensorSpec",
    "UncheckedWarning",
    "XpuConfig",
    "_get_phi_kernel_name",
    "convert_to_mixed_precision",
    "create_predictor",
    "get_num_bytes_of_data_type",
    "get_trt_compile_version",
    "get_trt_runtime_version",
    "get_version",
    "patch_paddle",
]
