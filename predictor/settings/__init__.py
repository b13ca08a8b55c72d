"""Everything that an AnalysisConfig decides, as plain data."""

from __future__ import annotations

import copy
import os
from dataclasses import dataclass, field, is_dataclass, replace
from typing import TYPE_CHECKING, Any

from converters.converted import ConvertedModel
from converters.options import FLOAT32, INT16, REPAIRED_FOR_CUDA, ConversionOptions, Precisions, Target
from converters.runtime.instruction_sets import CUDA_HOST, best_instruction_set
from converters.sources.files import Source
from predictor.enums import PrecisionType
from predictor.settings.cores import available_cores, default_threads

if TYPE_CHECKING:
    from predictor.settings.plan import Plan

PRECISION_VARIABLE = "PADDLE_ORT_PRECISION"
OPTIMIZATION_LEVELS = {"disable": 0, "basic": 1, "extended": 2, "all": 99}
LOG_LEVELS = {"verbose": 0, "info": 1, "warning": 2, "error": 3, "fatal": 4}


ShapeRange = tuple[list[int], list[int], list[int]]  # Smallest, largest and most usual.


@dataclass
class GpuSettings:
    enabled: bool = False
    device_id: int = 0
    pool_mb: int = 100
    memory_limit: int | None = None
    stream: int | None = None
    conv_search: str = "auto"
    graphs: bool = False
    kernels: bool = True
    tf32: bool = False
    half: bool = False
    half_io: bool = False
    float32_ops: list[str] = field(default_factory=list)


@dataclass
class TensorRtSettings:
    enabled: bool = False
    workspace: int = 2**30
    min_subgraph_size: int = 3
    precision: PrecisionType = PrecisionType.Float32
    optimization_level: int = 3
    dla_core: int | None = None
    cache_folder: str = ""
    ranges: dict[str, ShapeRange] = field(default_factory=dict)
    ranges_file: str = ""
    collect: bool = False
    tuned: bool = False
    build_at_runtime: bool = False


@dataclass
class Settings:
    source: Source | None = None
    converted: ConvertedModel | None = None  # Made on another machine, to be used in place of the source.
    conversion: ConversionOptions = field(default_factory=ConversionOptions)
    fallback: bool = True
    threads: int = 0  # 0: one for each core.
    kernels: str = ""  # The highest instruction set to use. Empty: as the environment says, or else the best.
    inter_op_threads: int = 0
    parallel: bool = False
    optimization_level: str = "all"
    log_level: str = "fatal"
    profile_prefix: str | None = None
    memory_budget: int = 128 * 2**20
    cpu_precisions: Precisions | None = None  # None: as the environment says, or else float32.
    plan: Plan | None = None
    gpu: GpuSettings = field(default_factory=GpuSettings)
    tensorrt: TensorRtSettings = field(default_factory=TensorRtSettings)
    # The calls that mean something only to Paddle's Config, and the names of those that must be honoured.
    paddle_calls: list[tuple[str, tuple[Any, ...], dict[str, Any]]] = field(default_factory=list)
    needs_paddle: list[str] = field(default_factory=list)

    def copy(self) -> Settings:
        """Shares the model's bytes and the samples, which never change."""
        return _with_own_fields(self)

    @property
    def intra_op_threads(self) -> int:
        """More threads than cores only wait for each other, and several clients ask for 10 on any machine."""
        return min(self.threads, available_cores()) if self.threads else default_threads()

    @property
    def precision(self) -> str:
        """The lowest that is asked for."""
        if self.plan and self.plan.graph:
            return self.plan.precision
        if self.gpu.enabled and self.tensorrt.enabled:
            return ("fp32", "int8", "fp16", "bf16")[self.tensorrt.precision]
        if self.gpu.enabled:
            return "fp16" if self.gpu.half else "fp32"
        precisions = self.cpu_precisions or FLOAT32
        return "int8" if "int8" in precisions.exceptions.values() else precisions.usual

    @property
    def target(self) -> Target | None:
        """None for a processor or setting that wants the portable graph."""
        gpu = self.gpu
        if gpu.enabled and self.tensorrt.enabled:  # What TensorRT leaves runs on CUDA.
            return REPAIRED_FOR_CUDA
        if gpu.enabled and gpu.half:
            return Target("gpu", half=True, half_io=gpu.half_io, float32_ops=tuple(gpu.float32_ops))
        if gpu.enabled:  # Only NVIDIA's libraries use the tensor cores, which TF32 asks for.
            has_kernels = gpu.kernels and not gpu.tf32 and best_instruction_set(self.kernels)
            return Target("gpu", CUDA_HOST.name if has_kernels else "")
        if self.optimization_level != "all":
            return None
        instruction_set = best_instruction_set(self.kernels)
        return Target("cpu", instruction_set.name, self.cpu_precisions or FLOAT32) if instruction_set else None

    def adopt(self, plan: Plan) -> None:
        self.plan, self.threads, self.cpu_precisions = plan, plan.threads, plan.cpu_precisions
        self.gpu.enabled, self.gpu.conv_search = plan.provider in ("cuda", "tensorrt"), plan.conv_search
        self.gpu.half = plan.precision == "fp16" and plan.provider == "cuda"
        self.tensorrt.enabled = plan.provider == "tensorrt"
        self.tensorrt.precision = PrecisionType.Half if plan.precision == "fp16" else PrecisionType.Float32

    def conversion_options(self) -> ConversionOptions:
        interpreter = self.conversion.interpreter or os.environ.get("PADDLE_ORT_PYTHON") or None
        return replace(self.conversion, interpreter=interpreter)


def cpu_precisions_named(name: str) -> Precisions:
    known = {"fp32": FLOAT32, "float32": FLOAT32, "int16": INT16}
    if (found := known.get(str(name).strip().lower())) is None:
        raise ValueError(
            f"The CPU's precision must be fp32 or int16, not {name!r} (see also {PRECISION_VARIABLE}). "
            "For int8, use `paddle-ort tune`."
        )
    return found


def _with_own_fields(item: Any) -> Any:
    if not is_dataclass(item) or isinstance(item, type | ConvertedModel):
        return copy.copy(item)
    return replace(item, **{name: _with_own_fields(value) for name, value in vars(item).items()})
