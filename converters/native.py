"""Runs a model on Paddle Inference, as the reference and as the fallback."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import inference

from converters.program import BFLOAT16


def create_native(program: Path, params: Path, threads: int = 1) -> Any:
    """oneDNN and the optimisation passes stay off: they break about half of the models that Paddle exports."""
    config = inference.Config(str(program), str(params) if params.stat().st_size else "")
    config.disable_gpu()
    config.disable_onednn()
    config.switch_ir_optim(False)
    config.disable_glog_info()
    config.set_cpu_math_library_num_threads(threads)
    return inference.create_predictor(config)


def run_native(predictor: Any, feeds: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    for name, array in feeds.items():
        handle = predictor.get_input_handle(name)
        if array.dtype.kind == "c" or array.dtype in (BFLOAT16, np.int16):  # copy_from_cpu lacks these.
            handle.share_external_data(paddle.to_tensor(array.view(np.uint16) if array.dtype == BFLOAT16 else array))
        else:
            handle.copy_from_cpu(array)
    predictor.run()
    outputs = [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]
    return [output.view(BFLOAT16) if output.dtype == np.uint16 else output for output in outputs]


def run_fresh(program: Path, params: Path, feeds: Mapping[str, np.ndarray], threads: int = 1) -> list[np.ndarray]:
    """Some kernels, such as index_put, give stale values on a predictor's second run."""
    return run_native(create_native(program, params, threads), feeds)
