"""AnalysisConfig: which model, and how to convert and run it."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from converters.conversion import convert
from converters.errors import ModelError
from converters.options import CustomNode
from converters.report import ConversionReport, Verification
from converters.runtime.instruction_sets import best_instruction_set
from converters.sources.files import PaddleSource, PathLike
from converters.sources.finding import find_model, from_buffers
from predictor.config.gpu_methods import GpuConfigMethods
from predictor.config.paddle_hints import PaddleConfigMethods
from predictor.config.summary import summarize
from predictor.engines.choice import load_engine
from predictor.enums import PrecisionType
from predictor.settings import LOG_LEVELS, OPTIMIZATION_LEVELS, Settings, cpu_precisions_named
from predictor.settings.environment import apply_environment

if TYPE_CHECKING:
    from predictor.settings.plan import Plan

Bytes = bytes | bytearray | memoryview


class AnalysisConfig(GpuConfigMethods, PaddleConfigMethods):
    """Takes a folder, a file, (program, params), (folder, prefix), an ONNX model, bytes, or a config to copy.

    One config can make any number of predictors. Changing it does not affect those already made.
    """

    Precision = PrecisionType
    Float32, Int8, Half, Bfloat16 = PrecisionType

    def __init__(self, model: AnalysisConfig | PathLike | Bytes | None = None, params: PathLike | Bytes | None = None):
        self.settings = Settings()
        self._answers = {}
        self._paths = {"dir": "", "program": "", "params": ""}  # As the user gave them.
        if isinstance(model, AnalysisConfig):
            self.__dict__.update(model.__copy__().__dict__)
        elif isinstance(model, Bytes):
            self.set_model_buffer(model, params)
        elif model is not None and model != "":
            self.set_model(model, params)  # type: ignore[arg-type]

    # The model

    def set_model(self, model: PathLike, params: PathLike | None = None) -> None:
        self.settings.source = source = find_model(model, params)
        self._paths = {"dir": "", "program": "", "params": ""}
        if params is None and Path(model).is_dir():
            self._paths["dir"] = str(model)
        elif params is not None and Path(model).is_file():
            self._paths |= {"program": str(model), "params": str(params)}
        elif isinstance(source, PaddleSource):
            self._paths |= {"program": source.name, "params": source.params_name}

    def set_prog_file(self, path: PathLike) -> None:
        self._paths["program"], self.settings.source = str(path), None

    def set_params_file(self, path: PathLike) -> None:
        self._paths["params"], self.settings.source = str(path), None

    def set_model_buffer(self, program: Bytes | str, *rest: Any) -> None:
        """Takes (program, size, params, size) as Paddle does, or (program, params), or an ONNX model.

        A model given this way is never cached and, on Linux, never reaches the disk.
        """
        params: Bytes | None
        if len(rest) == 3:
            program, params = _sized(program, rest[0], "program"), _sized(rest[1], rest[2], "params")
        elif len(rest) <= 1:
            params = rest[0] if rest else None
        else:
            raise TypeError("set_model_buffer takes (program, params) or (program, program_size, params, params_size).")
        self.settings.source = from_buffers(_as_bytes(program), _as_bytes(params))
        self._paths = dict.fromkeys(self._paths, "")

    def model_dir(self) -> str:
        return self._paths["dir"]

    def prog_file(self) -> str:
        return self._paths["program"]

    def params_file(self) -> str:
        return self._paths["params"]

    def model_from_memory(self) -> bool:
        return self.settings.source is not None and self.settings.source.in_memory

    # Conversion

    def check_convert_to_onnx(self) -> ConversionReport:
        """Converts and verifies, or finds that in the cache. Truthy when the model will run on ONNX Runtime."""
        settings = self.resolved_settings()
        if isinstance(settings.source, PaddleSource):
            return convert(settings.source, settings.conversion_options(), settings.target).report
        load_engine(settings)
        return ConversionReport(verification=Verification("skipped", "it is an ONNX model already"))

    def warm_cache(self) -> None:
        """What `paddle-ort cache warm` does, for a program that has conversion settings of its own."""
        from predictor.engines.warming import warm

        warm(self.resolved_settings())

    def disable_fallback(self) -> None:
        """Raise ConversionError rather than run on native Paddle."""
        self.settings.fallback = False

    def enable_fallback(self) -> None:
        self.settings.fallback = True

    def set_verification_samples(self, samples: Sequence[Mapping[str, Any]] | Mapping[str, Any]) -> None:
        """Real inputs, by name, on which to compare with Paddle instead of generated ones."""
        samples = [samples] if isinstance(samples, Mapping) else samples
        self.settings.conversion.samples = [
            {name: np.array(data, np.asarray(data).dtype.newbyteorder("="), order="C") for name, data in sample.items()}
            for sample in samples
        ]

    def disable_verification(self) -> None:
        self.settings.conversion.verify = False

    def disable_rewrites(self) -> None:
        """Keep the graph as converted, operator for operator."""
        self.settings.conversion.rewrite = False

    def disable_cache(self) -> None:
        self.settings.conversion.use_cache = False

    def enable_verbose_conversion(self, enabled: bool = True) -> None:
        """Show what Paddle and paddle2onnx print, on standard error."""
        self.settings.conversion.verbose = enabled

    def set_conversion_timeout(self, seconds: float) -> None:
        if not seconds > 0:
            raise ValueError(f"The time limit must be a positive number of seconds, not {seconds}.")
        self.settings.conversion.time_limit = seconds

    def set_conversion_python(self, interpreter: PathLike) -> None:
        """Convert with another Python, one that has paddle-ort with Paddle and paddle2onnx."""
        self.settings.conversion.interpreter = str(interpreter)

    def register_lowering(self, operator: str, lowering: Callable[..., Any]) -> None:
        """Convert a Paddle operator with `lowering(g, *operands, **attributes)`, even a built-in one."""
        if not callable(lowering):
            raise TypeError(f"A lowering is a function, not {type(lowering).__name__}.")
        name = operator.removeprefix("pd_op.").removeprefix("custom_op.")
        self.settings.conversion.lowerings = {**self.settings.conversion.lowerings, name: lowering}

    def map_custom_op(self, operator: str, op_type: str, domain: str, attributes: Sequence[str] = ()) -> None:
        """Convert a Paddle operator to one node of a library given to `register_custom_ops_library`."""
        self.register_lowering(operator, CustomNode(op_type, domain, tuple(attributes)))

    def register_custom_ops_library(self, path: PathLike) -> None:
        """Load an ONNX Runtime custom-operator library."""
        self.settings.conversion.ort_libraries.append(_library(path))

    def register_paddle_ops_library(self, path: PathLike) -> None:
        """Load a compiled Paddle custom operator in the worker, for verification and fallback."""
        self.settings.conversion.paddle_libraries.append(_library(path))

    # The session

    def set_cpu_math_library_num_threads(self, threads: int) -> None:
        """Threads within an operator, up to the cores that this process may use. 0 means one for each core."""
        self.settings.threads = max(operator.index(threads), 0)

    set_intra_op_num_threads = set_cpu_math_library_num_threads

    def cpu_math_library_num_threads(self) -> int:
        return self.settings.threads or self.settings.intra_op_threads

    def set_cpu_kernels(self, highest: str) -> None:
        """The highest instruction set for our kernels, such as "avx2", or "none" for ONNX Runtime's."""
        best_instruction_set(highest)
        self.settings.kernels = highest

    def set_cpu_precision(self, precision: str) -> None:
        """Either "fp32", the default, or "int16", which is faster. It replaces a tuning plan's precision."""
        settings = self.settings
        settings.cpu_precisions = cpu_precisions_named(precision)
        settings.plan = settings.plan and replace(settings.plan, graph=b"")

    def enable_onednn_bfloat16(self) -> None:
        """It asks for speed at less precision, which is int16 here."""
        self.set_cpu_precision("int16")

    enable_mkldnn_bfloat16 = enable_onednn_bfloat16

    def set_inter_op_num_threads(self, threads: int) -> None:
        """Operators run side by side, in the "parallel" execution mode."""
        self.settings.inter_op_threads = max(operator.index(threads), 0)

    def set_execution_mode(self, mode: Any) -> None:
        self.settings.parallel = _choice(mode, {"sequential": 0, "parallel": 1}, "execution mode") == "parallel"

    def set_graph_optimization_level(self, level: Any) -> None:
        """ONNX Runtime's: "disable", "basic", "extended" or "all"."""
        self.settings.optimization_level = _choice(level, OPTIMIZATION_LEVELS, "graph optimisation level")

    def set_log_level(self, level: Any) -> None:
        """ONNX Runtime's: "verbose", "info", "warning", "error" or "fatal"."""
        self.settings.log_level = _choice(level, LOG_LEVELS, "log level")

    def enable_profile(self, prefix: PathLike = "paddle_ort_profile") -> None:
        """Record a trace of every run; see the predictor's `end_profiling`."""
        self.settings.profile_prefix = str(prefix)

    def set_memory_budget(self, megabytes: float) -> None:
        """The working memory that `try_shrink_memory` leaves alone."""
        if not megabytes >= 0:
            raise ValueError(f"The memory budget must be 0 or more megabytes, not {megabytes}.")
        self.settings.memory_budget = int(megabytes * 2**20)

    def enable_openvino_engine(self, inference_precision: PrecisionType = PrecisionType.Float32) -> None:
        """Our kernels take OpenVINO's place, and int16 that of its Bfloat16."""
        names = {PrecisionType.Float32: "fp32", PrecisionType.Bfloat16: "int16"}
        if int(inference_precision) not in names:
            raise ValueError("OpenVINO's precision must be Float32 or Bfloat16 here. For int8, use `paddle-ort tune`.")
        self.set_cpu_precision(names[PrecisionType(int(inference_precision))])
        self._answers["openvino_engine_enabled"] = True

    def openvino_engine_enabled(self) -> bool:
        return "openvino_engine_enabled" in self._answers

    def set_tuning_plan(self, plan: Plan | PathLike) -> None:
        """Use the provider, precision and threads that `tune` chose for this model. Later calls can change them."""
        from predictor.settings.plan import Plan

        self.settings.adopt(plan if isinstance(plan, Plan) else Plan.load(plan))

    def summary(self) -> str:
        """What really runs. Finding that out converts the model, unless the cache has it."""
        has_model = self.settings.source or self.prog_file()
        return summarize(self.resolved_settings() if has_model else self.settings)

    def resolved_settings(self) -> Settings:
        """A snapshot for a predictor."""
        settings = self.settings.copy()
        if settings.source is None:
            if not self._paths["program"]:
                raise ModelError("The config names no model. Give it a path, or call set_model or set_model_buffer.")
            settings.source = find_model(self._paths["program"], self._paths["params"] or None)
        apply_environment(settings)
        return settings

    def __copy__(self) -> AnalysisConfig:
        duplicate = object.__new__(type(self))
        duplicate.__dict__ = {name: copy.copy(value) for name, value in vars(self).items()}
        duplicate.settings = self.settings.copy()
        return duplicate


def _as_bytes(data: Bytes | str | None) -> bytes:
    return data.encode() if isinstance(data, str) else b"" if data is None else bytes(memoryview(data))


def _sized(data: Bytes | str | None, size: int, what: str) -> bytes:
    whole = _as_bytes(data)
    if not 0 <= size <= len(whole):
        raise ModelError(f"The {what} buffer has {len(whole)} bytes, but its size was given as {size}.")
    return whole[:size]


def _library(path: PathLike) -> Path:
    library = Path(path).expanduser().absolute()
    if not library.is_file():
        raise FileNotFoundError(f"The custom-operator library {library} does not exist.")
    return library


def _choice(given: Any, choices: Mapping[str, int], what: str) -> str:
    """Takes a name, or ONNX Runtime's number or enum for it."""
    for name, number in choices.items():
        if (given.lower() if isinstance(given, str) else getattr(given, "value", given)) in (name, number):
            return name
    raise ValueError(f"The {what} must be one of {list(choices)}, not {given!r}.")
