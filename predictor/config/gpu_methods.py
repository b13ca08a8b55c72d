"""The Config methods for the GPU and TensorRT."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from converters.sources.files import PathLike
from predictor.enums import PrecisionType
from predictor.settings import Settings

Shapes = Mapping[str, Sequence[int]]
_CONV_SEARCHES = ("auto", "heuristic", "exhaustive", "default")


class _Stream(int):
    """An address, which is valid only in this process and while its owner lives."""

    owner: object

    def __copy__(self) -> _Stream:
        return self

    def __deepcopy__(self, memo: object) -> _Stream:
        return self

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (0,)  # The default stream, whose runs wait for every other.


def _address_of(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        _version, address = stream.__cuda_stream__()
    else:  # Older releases of PyTorch, Paddle and CuPy.
        address = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(address, Integral) or int(address) < 0:
        raise TypeError(f"set_exec_stream takes a CUDA stream or its address, not {stream!r}.")
    return int(address)


class GpuConfigMethods:
    settings: Settings

    def enable_use_gpu(
        self, memory_pool_init_size_mb: int, device_id: int = 0, precision_mode: PrecisionType = PrecisionType.Float32
    ) -> None:
        """A GPU that cannot be used is then an error, never a silent return to the CPU."""
        gpu = self.settings.gpu
        if int(precision_mode) not in (PrecisionType.Float32, PrecisionType.Half):
            raise ValueError(f"CUDA runs in Float32 or Half here, not {PrecisionType(int(precision_mode)).name}.")
        gpu.enabled, gpu.device_id, gpu.pool_mb = True, device_id, memory_pool_init_size_mb
        gpu.half = int(precision_mode) == PrecisionType.Half

    def disable_gpu(self) -> None:
        self.settings.gpu.enabled = False

    def use_gpu(self) -> bool:
        return self.settings.gpu.enabled

    def gpu_device_id(self) -> int:
        return self.settings.gpu.device_id

    def memory_pool_init_size_mb(self) -> int:
        return self.settings.gpu.pool_mb

    def fraction_of_gpu_memory_for_pool(self) -> float:
        """Nothing is reserved in advance."""
        return 0.0

    def set_gpu_memory_limit(self, megabytes: float) -> None:
        if not megabytes > 0:
            raise ValueError(f"The GPU memory limit must be a positive number of megabytes, not {megabytes}.")
        self.settings.gpu.memory_limit = int(megabytes * 2**20)

    def set_exec_stream(self, stream: Any) -> None:
        """Run on the caller's CUDA stream: an address, or a stream object of PyTorch, CuPy or Paddle."""
        held = self.settings.gpu.stream = _Stream(_address_of(stream))
        held.owner = stream

    def set_gpu_conv_search(self, search: str) -> None:
        """How cuDNN picks convolution algorithms: "auto", "heuristic", "exhaustive" or "default"."""
        if search not in _CONV_SEARCHES:
            raise ValueError(f"The convolution search must be one of {list(_CONV_SEARCHES)}, not {search!r}.")
        self.settings.gpu.conv_search = search

    def enable_cuda_graphs(self, enabled: bool = True) -> None:
        """Replay a graph for shapes that repeat. While one is captured, other libraries' CUDA calls can fail."""
        self.settings.gpu.graphs = enabled

    def enable_gpu_kernels(self, enabled: bool = True) -> None:
        """Run float32 layers on our fused kernels, rather than on cuDNN and cuBLAS. On by default."""
        self.settings.gpu.kernels = enabled

    def enable_tf32(self, enabled: bool = True) -> None:
        """Faster float32 products with a 10-bit mantissa. Off by default, since it loosens agreement with Paddle."""
        self.settings.gpu.tf32 = enabled

    def exp_disable_mixed_precision_ops(self, op_types: Iterable[str]) -> None:
        """Paddle operators to keep in float32 under Half."""
        self.settings.gpu.float32_ops = sorted({*self.settings.gpu.float32_ops, *op_types})

    def enable_low_precision_io(self, x: bool = True) -> None:
        """Under Half, float inputs and outputs are float16 too."""
        self.settings.gpu.half_io = x

    def enable_tensorrt_engine(
        self,
        workspace_size: int = 2**30,
        max_batch_size: int = 1,
        min_subgraph_size: int = 3,
        precision_mode: PrecisionType = PrecisionType.Float32,
        use_static: bool = False,
        use_calib_mode: bool = True,
        use_cuda_graph: bool = False,
    ) -> None:
        """Needs `enable_use_gpu`. Engines are cached whatever `use_static` says, unless the model came as bytes."""
        trt = self.settings.tensorrt
        trt.enabled, trt.workspace, trt.min_subgraph_size = True, workspace_size, min_subgraph_size
        trt.precision = PrecisionType(int(precision_mode))

    def tensorrt_engine_enabled(self) -> bool:
        return self.settings.tensorrt.enabled

    def tensorrt_precision_mode(self) -> PrecisionType:
        return self.settings.tensorrt.precision

    def set_trt_dynamic_shape_info(
        self,
        min_input_shape: Shapes | None = None,
        max_input_shape: Shapes | None = None,
        optim_input_shape: Shapes | None = None,
        disable_trt_plugin_fp16: bool = False,
    ) -> None:
        low, high, usual = (dict(shapes or {}) for shapes in (min_input_shape, max_input_shape, optim_input_shape))
        if not low.keys() == high.keys() == usual.keys():
            raise ValueError(f"The three shape ranges must name the same inputs: {[*low]}, {[*high]}, {[*usual]}.")
        ranges = {name: (list(low[name]), list(high[name]), list(usual[name])) for name in low}
        for name, (least, most, common) in ranges.items():
            is_ordered = all(a <= b <= c for a, b, c in zip(least, common, most))
            if not len(least) == len(common) == len(most) or not is_ordered:
                raise ValueError(f"{name!r} needs min <= optim <= max on every axis, not {least}, {common}, {most}.")
        self.settings.tensorrt.ranges = ranges

    def tensorrt_dynamic_shape_enabled(self) -> bool:
        return bool(self.settings.tensorrt.ranges)

    def collect_shape_range_info(self, path: PathLike) -> None:
        """Keep the range of the input shapes that runs see in a file, for `enable_tuned_tensorrt_dynamic_shape`."""
        self.settings.tensorrt.ranges_file, self.settings.tensorrt.collect = str(path), True

    def shape_range_info_collected(self) -> bool:
        return self.settings.tensorrt.collect

    def shape_range_info_path(self) -> str:
        return self.settings.tensorrt.ranges_file

    def enable_tuned_tensorrt_dynamic_shape(
        self, shape_range_info_path: PathLike = "", allow_build_at_runtime: bool = True
    ) -> None:
        trt = self.settings.tensorrt
        trt.ranges_file, trt.tuned, trt.build_at_runtime = str(shape_range_info_path), True, allow_build_at_runtime

    def tuned_tensorrt_dynamic_shape(self) -> bool:
        return self.settings.tensorrt.tuned

    def trt_allow_build_at_runtime(self) -> bool:
        return self.settings.tensorrt.build_at_runtime

    def enable_tensorrt_dla(self, dla_core: int = 0) -> None:
        self.settings.tensorrt.dla_core = dla_core

    def tensorrt_dla_enabled(self) -> bool:
        return self.settings.tensorrt.dla_core is not None

    def set_tensorrt_optimization_level(self, level: int) -> None:
        self.settings.tensorrt.optimization_level = level

    def tensorrt_optimization_level(self) -> int:
        return self.settings.tensorrt.optimization_level

    def set_optim_cache_dir(self, folder: PathLike) -> None:
        """Where TensorRT engines are kept, instead of the cache folder."""
        self.settings.tensorrt.cache_folder = str(folder)
