"""The free functions of paddle.inference."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from converters.worker.jobs import Job, run_job
from predictor.config.analysis_config import AnalysisConfig
from predictor.config.paddle_types import portable
from predictor.enums import DataType, PlaceType, PrecisionType
from predictor.tensors.specs import dtype_named


class InternalUtils:
    @staticmethod
    def disable_tensorrt_half_ops(config: AnalysisConfig, op_types: Iterable[str]) -> None:
        config.exp_disable_mixed_precision_ops(op_types)

    @staticmethod
    def set_transformer_posid(config: AnalysisConfig, name: str) -> None:
        """Has a meaning only with `enable_tensorrt_varseqlen`, which only Paddle has."""
        config.settings.paddle_calls.append(("InternalUtils.set_transformer_posid", (name,), {}))

    @staticmethod
    def set_transformer_maskid(config: AnalysisConfig, name: str) -> None:
        config.settings.paddle_calls.append(("InternalUtils.set_transformer_maskid", (name,), {}))


def get_version() -> str:
    import onnxruntime

    from predictor.compat.startup.paddle_ort_hook import paddle_version
    from predictor.version import __version__

    return f"version: {paddle_version()}\npaddle-ort: {__version__}\nonnxruntime: {onnxruntime.__version__}\n"


def get_num_bytes_of_data_type(dtype: DataType) -> int:
    return dtype_named(dtype.name.lower()).itemsize


def get_trt_runtime_version() -> tuple[int, int, int]:
    """(0, 0, 0) without TensorRT."""
    from predictor.engines.gpu.driver import tensorrt_version

    return tensorrt_version()


get_trt_compile_version = get_trt_runtime_version


def _get_phi_kernel_name(op_type: str) -> str:
    return _in_paddle("_get_phi_kernel_name", op_type)


def convert_to_mixed_precision(
    model_file: str,
    params_file: str,
    mixed_model_file: str,
    mixed_params_file: str,
    mixed_precision: PrecisionType,
    backend: PlaceType,
    keep_io_types: bool = True,
    black_list: Iterable[str] = frozenset(),
    **kwargs: Any,
) -> None:
    """Writes Paddle files, so Paddle does it."""
    paths = (os.path.abspath(path) for path in (model_file, params_file, mixed_model_file, mixed_params_file))  # noqa: PTH100
    _in_paddle("convert_to_mixed_precision", *paths, mixed_precision, backend, keep_io_types, set(black_list), **kwargs)


def _in_paddle(function: str, *args: Any, **kwargs: Any) -> Any:
    options = AnalysisConfig().settings.conversion_options()
    return run_job(Job.CALL_PADDLE, options, function, tuple(map(portable, args)), kwargs)
