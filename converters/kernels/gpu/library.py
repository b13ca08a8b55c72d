"""Writes a model's regions as a library that launches their kernels on the run's stream, or else emulates them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from converters.kernels.constants import Constants
from converters.kernels.gpu import attention, emulation, pixels, products, reductions
from converters.kernels.gpu.blocks import PLACE_WORDS, Block, Kernel, Place, Weights
from converters.kernels.gpu.scratch import scratch_layout
from converters.kernels.interface import Api, RegionCall, register
from converters.kernels.language import (
    FLOAT_BYTES,
    WORD_BYTES,
    Function,
    Int,
    Module,
    at_least,
    call_address,
    integer,
    leave,
    load_word,
    loop,
    module,
    stack,
    store,
    when,
)
from converters.kernels.layers.dense import Dense
from converters.kernels.layers.integer_attention import Attention
from converters.kernels.layers.layer import Layer
from converters.kernels.layers.pixels import Arrange, Blend, Elementwise, Transpose
from converters.kernels.layers.reductions import ChannelReduction, LayerNorm, PixelReduction, Softmax
from converters.kernels.layers.windows import AveragePool, Depthwise, MaxPool
from converters.kernels.regions import Region
from converters.runtime import CUDA
from converters.runtime.control import FIRST_KERNEL, LAUNCHER, SHRINK, THREADS

KERNELS: dict[type[Layer], Callable[[Any], Kernel]] = {
    Elementwise: pixels.ElementwiseKernel,
    Arrange: pixels.ArrangeKernel,
    Transpose: pixels.TransposeKernel,
    Blend: pixels.BlendKernel,
    **dict.fromkeys((Depthwise, MaxPool, AveragePool), pixels.WindowKernel),
    **dict.fromkeys((ChannelReduction, LayerNorm, Softmax), reductions.PerPixelKernel),
    PixelReduction: reductions.PixelReductionKernel,
    Attention: attention.AttentionKernel,
}
LAYERS: tuple[type[Layer], ...] = (Dense, *KERNELS)
_EMULATED_PROCESSORS = 128  # The control words shrink it, so that small inputs go the way of large ones.
_MOST_BLOCKS = 2**31 - 1


@dataclass
class Written:
    module: Module
    entry: Function = field(init=False)
    constants: list[np.ndarray] = field(default_factory=list)  # For each region.
    kernels: dict[str, int] = field(default_factory=dict)  # LLVM's text for the GPU, and its number.


def write_library(regions: Sequence[Region], is_emulated: bool) -> Written:
    """Each region's node has one more output than the region, which holds the tensors between its layers."""
    written = Written(Module())

    def write_entry(options: Int, base: Int) -> Int:
        api = Api(base)
        writers = [_RegionWriter(api, region, written, is_emulated) for region in regions]
        functions = [module().function(writer.write, 1) for writer in writers]
        return register(api, options, functions, "" if is_emulated else CUDA)

    written.entry = written.module.function(write_entry, 2)
    return written


def _argument_count(layer: Layer) -> int:
    """The address of its constants, the launch's setting, and the places of its output and of each read."""
    return 2 + PLACE_WORDS * (1 + len(layer.reads))


class _RegionWriter:
    def __init__(self, api: Api, region: Region, written: Written, is_emulated: bool) -> None:
        self._api, self._region, self._written, self._is_emulated = api, region, written, is_emulated
        self._code: dict[Layer, list[tuple[Kernel, Any]]] = {}  # Each kernel's emulation, or its number on the GPU.
        self._starts: dict[Layer, int] = {}
        constants = Constants()
        for layer in region.layers:
            weights = Weights()
            kernels = products.kernels_for(layer) if isinstance(layer, Dense) else [KERNELS[type(layer)](layer)]
            self._code[layer] = [(kernel, self._write_kernel(kernel, weights)) for kernel in kernels]
            self._starts[layer] = constants.add(weights.arrays)
        self._constants = constants.gathered()
        written.constants.append(self._constants)

    def _write_kernel(self, kernel: Kernel, weights: Weights) -> Any:
        def body(arguments: Sequence[Int], barrier: Callable[[], None]) -> None:
            kernel.write(Block(kernel.layer, weights, arguments, barrier))

        if self._is_emulated:
            return emulation.emulated(kernel, body, _argument_count(kernel.layer))
        from converters.kernels.gpu import ptx  # Its packages are installed only where we have kernels.

        text = ptx.as_llvm(kernel, body, _argument_count(kernel.layer))
        return self._written.kernels.setdefault(text, len(self._written.kernels))

    def write(self, context: Int) -> None:
        region, control_words = self._region, FIRST_KERNEL + len(self._written.kernels) if not self._is_emulated else 0
        call = RegionCall(self._api, context, region, self._constants.size, control_words)
        offsets, size = scratch_layout(region, call.size_of)
        # As an output, since ONNX Runtime then knows which stream is still using it.
        spare = emulation.WORKSPACE_BYTES if self._is_emulated else 0
        scratch = call.new_output(len(region.outputs), [(size + spare) // FLOAT_BYTES])
        addresses = {tensor: call.addresses[tensor.value] for tensor in region.tensors if tensor.value is not None}
        addresses |= {tensor: scratch + offset for tensor, offset in offsets.items()}
        words = {tensor: [address, *map(call.size_of, tensor.sizes)] for tensor, address in addresses.items()}
        if self._is_emulated:
            processors = at_least(integer(_EMULATED_PROCESSORS) >> load_word(call.control + SHRINK * WORD_BYTES), 1)
            where = scratch + size
        else:
            processors = load_word(call.control + THREADS * WORD_BYTES)
            where = self._api.get("KernelContext_GetGPUComputeStream", context)
        arguments = stack(max(map(_argument_count, region.layers)) * WORD_BYTES)
        for layer in region.layers:
            store(arguments, call.constants + self._starts[layer])
            tensors = [layer.output, *(read.tensor for read in layer.reads)]
            for index, word in enumerate((word for tensor in tensors for word in words[tensor]), 2):
                store(arguments + index * WORD_BYTES, word)
            run = module().function(functools.partial(self._write_layer, layer), 4)
            with when((status := run(arguments, processors, call.control, where)) != 0):
                leave(status)

    def _write_layer(self, layer: Layer, arguments: Int, processors: Int, control: Int, where: Int) -> None:
        """Launches the first of its kernels that suits. `where` is the stream, or the emulation's workspace."""
        words = [load_word(arguments + (2 + index) * WORD_BYTES) for index in range(PLACE_WORDS)]
        for kernel, code in self._code[layer]:
            launch = kernel.launch(Place.of(layer.output, words), processors)
            with when(launch.suits):
                self._api.fail_if(launch.blocks > _MOST_BLOCKS, "a tensor is too large for one launch")
                store(arguments + WORD_BYTES, launch.setting)
                if self._is_emulated:
                    code(launch.blocks, arguments, where)
                    leave()
                else:
                    write = functools.partial(_write_launch, self._api, kernel.THREADS, _argument_count(layer))
                    leave(module().function(write, 5)(code, launch.blocks, arguments, control, where))


def _write_launch(
    api: Api, threads: int, count: int, number: Int, blocks: Int, arguments: Int, control: Int, stream: Int
) -> None:
    addresses = stack(count * WORD_BYTES)
    for offset in loop(0, count * WORD_BYTES, WORD_BYTES):
        store(addresses + offset, arguments + offset)
    launcher, kernel = (load_word(control + place * WORD_BYTES) for place in (LAUNCHER, FIRST_KERNEL + number))
    status = call_address(launcher, kernel, blocks, 1, 1, threads, 1, 1, 0, stream, addresses, 0)
    api.fail_if((status & 0xFFFF_FFFF) != 0, "CUDA could not launch a kernel")
