"""Small classes of paddle.inference that only hold settings."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import Any


class XpuConfig:
    context = stream = l3_ptr = None
    conv_autotune_file = fc_autotune_file = ""
    conv_autotune_file_writeback = fc_autotune_file_writeback = False
    conv_autotune_level = fc_autotune_level = device_id = l3_autotune_size = l3_size = 0
    quant_post_dynamic_activation_method = transformer_softmax_optimize_level = 0
    gemm_compute_precision = quant_post_dynamic_weight_precision = 1
    context_gm_size = -1
    quant_post_dynamic_op_types: Iterable[str] = ()
    quant_post_static_gelu_out_threshold = 10.0
    transformer_encoder_adaptive_seqlen = True


class PassBuilder:
    """Remembers names. None of Paddle's passes runs here, so the list starts empty."""

    def __init__(self, passes: Iterable[str] = ()) -> None:
        self._passes = list(passes)
        self._analysis: list[str] = []

    def all_passes(self) -> list[str]:
        return list(self._passes)

    def analysis_passes(self) -> list[str]:
        return list(self._analysis)

    def append_pass(self, name: str) -> None:
        self._passes.append(name)

    def append_analysis_pass(self, name: str) -> None:
        self._analysis.append(name)

    def insert_pass(self, index: int, name: str) -> None:
        self._passes.insert(index, name)

    def delete_pass(self, name: str) -> None:
        self._passes = [item for item in self._passes if item != name]

    def set_passes(self, passes: Iterable[str]) -> None:
        self._passes = list(passes)

    def debug_string(self) -> str:
        return "".join(f"  - {name}\n" for name in self._passes)

    def turn_on_debug(self) -> None:
        """There are no passes to trace."""


class NativeConfig:
    """A config's basic settings, in the form of Paddle's oldest API."""

    def __init__(self, config: Any) -> None:
        self.model_dir, self.prog_file, self.param_file = config.model_dir(), config.prog_file(), config.params_file()
        self.use_gpu, self.use_xpu, self.device = config.use_gpu(), config.use_xpu(), config.gpu_device_id()
        self.fraction_of_gpu_memory = config.fraction_of_gpu_memory_for_pool()
        self.specify_input_name = config.specify_input_name()
        self._threads = config.cpu_math_library_num_threads()

    def cpu_math_library_num_threads(self) -> int:
        return self._threads

    def set_cpu_math_library_num_threads(self, threads: int) -> None:
        self._threads = threads


def portable(arg: Any) -> Any:
    """An argument in a form that the worker can turn into Paddle's own class."""
    if isinstance(arg, enum.Enum):
        return {"paddle_class": type(arg).__name__, "value": arg.value}
    if isinstance(arg, XpuConfig):
        return {"paddle_class": "XpuConfig", "value": dict(vars(arg))}
    return arg
