"""Runs a model on Paddle Inference, as the reference and as the fallback."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import inference

from converters.lod import lod_of, with_lod
from converters.paddle_model.program import BFLOAT16

ConfigCall = tuple[str, tuple[Any, ...], dict[str, Any]]

# Its handler allocates to print a trace, so it waits for ever when the crash was inside malloc.
paddle.disable_signal_handler()


def create_native(program: Path, params: Path, threads: int = 1, calls: Sequence[ConfigCall] = ()) -> Any:
    """`calls` are a user's own, for something that only Paddle has."""
    config = inference.Config(str(program), str(params) if params.stat().st_size else "")
    config.disable_gpu()
    config.disable_glog_info()
    config.set_cpu_math_library_num_threads(threads)
    if not calls:  # These break about half of the models that Paddle itself exports.
        config.disable_mkldnn()
        config.switch_ir_optim(False)
        config.delete_pass("common_subexpression_elimination_pass")  # It loses one of two equal outputs.
    for method, args, kwargs in calls:
        call_job(None, method if "." in method else f"Config.{method}", (config, *args), kwargs)
    return inference.create_predictor(config)


def call_job(channel: object, function: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Calls something of paddle.inference."""
    keywords = {name: _as_paddle_argument(arg) for name, arg in kwargs.items()}
    return operator.attrgetter(function)(inference)(*map(_as_paddle_argument, args), **keywords)


def _as_paddle_argument(arg: Any) -> Any:
    if not isinstance(arg, dict) or "paddle_class" not in arg:
        return arg
    make = getattr(inference, arg["paddle_class"])
    if not isinstance(arg["value"], dict):
        return make(arg["value"])
    settings = make()
    for name, setting in arg["value"].items():
        setattr(settings, name, setting)
    return settings


def run_native(predictor: Any, feeds: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    for name, array in feeds.items():
        handle = predictor.get_input_handle(name)
        if array.dtype.kind == "c" or array.dtype == BFLOAT16:  # copy_from_cpu lacks these.
            handle.share_external_data(paddle.to_tensor(array.view(np.uint16) if array.dtype == BFLOAT16 else array))
        elif array.dtype.kind == "O":
            handle.copy_from_cpu(array.tolist())
        else:
            handle.copy_from_cpu(np.asarray(array))
        if lod := lod_of(array):
            handle.set_lod(lod)
    predictor.run()
    handles = map(predictor.get_output_handle, predictor.get_output_names())
    outputs = [(handle.copy_to_cpu(), handle.lod()) for handle in handles]
    return [with_lod(array.view(BFLOAT16) if array.dtype == np.uint16 else array, lod) for array, lod in outputs]


def run_fresh(program: Path, params: Path, feeds: Mapping[str, np.ndarray], threads: int = 1) -> list[np.ndarray]:
    """Some kernels, such as index_put, give stale values on a predictor's second run."""
    return run_native(create_native(program, params, threads), feeds)


def load_libraries(libraries: Sequence[Path]) -> None:
    """Registers users' compiled Paddle operators."""
    for library in libraries:
        paddle.utils.cpp_extension.load_op_meta_info_and_register_op(str(library))
