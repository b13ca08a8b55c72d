"""Runs a graph on our kernels, with a forbidden page beside every buffer, and compares it with plain ONNX Runtime."""

import contextlib
import ctypes
import mmap
from dataclasses import replace
from unittest import mock

import numpy as np
import onnx_ir as ir
import pytest

from converters import runtime
from converters.graph import graphs, nodes
from converters.graph.builder import Builder, Var
from converters.graph.packing import pack
from converters.kernels import interface, language
from converters.kernels.compiler import compile_regions
from converters.kernels.layers import dense, product
from converters.options import FLOAT32
from converters.report import ConversionReport
from converters.runtime import control
from converters.runtime.instruction_sets import CUDA_HOST, INSTRUCTION_SETS, best_instruction_set
from converters.worker.isolation import isolated
from predictor import Cancellation
from predictor.engines.gpu.cuda import GpuEngine, require_gpu
from predictor.engines.gpu.driver import usable_devices
from predictor.settings import Settings
from predictor.tensors.binding import on_host
from tests.oracle import assert_same, session_for

ALL_TARGETS = [
    pytest.param(
        target, id=name, marks=pytest.mark.skipif(best_instruction_set(name) != target, reason=f"needs {name}")
    )
    for name, target in INSTRUCTION_SETS.items()
]
TARGETS = [item for item in ALL_TARGETS if "vnni" not in item.id]  # In float32, those write the same code.
EMULATED_GPU = CUDA_HOST.emulated()
GPU_TARGETS = [
    pytest.param(
        EMULATED_GPU, id="emulated-gpu", marks=pytest.mark.skipif(not CUDA_HOST.runs_here, reason="needs avx2")
    ),
    pytest.param(
        CUDA_HOST, id="gpu", marks=[pytest.mark.gpu, pytest.mark.skipif(not usable_devices(), reason="needs a GPU")]
    ),
]
PAGE = mmap.PAGESIZE


def fenced(size, at_end=True):
    """Bytes that read as NaN. The page after them, or else the one before, may not be touched."""
    pages = -(-size // PAGE) * PAGE
    memory = np.frombuffer(mmap.mmap(-1, pages + 2 * PAGE), np.uint8)
    memory[:] = 255
    for offset in (0, PAGE + pages):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), PAGE, 0) == 0
    return memory[PAGE + (pages - size) * at_end :][:size]


def fenced_like(array, at_end):
    return fenced(array.nbytes, at_end).view(array.dtype).reshape(array.shape)


_scratch = []


@ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_size_t, ctypes.POINTER(ctypes.c_int64))
def _allocate(_, size, result):
    _scratch[:] = [fenced(size)]
    result[0] = _scratch[0].ctypes.data
    return 0


@contextlib.contextmanager
def _with_fenced_scratch():
    real = interface.Api.call

    def call(api, name, *arguments):
        if name == "AllocatorAlloc":
            return language.call_address(ctypes.cast(_allocate, ctypes.c_void_p).value, *arguments)
        return None if name == "AllocatorFree" else real(api, name, *arguments)

    with mock.patch.object(interface.Api, "call", call):
        yield


@contextlib.contextmanager
def tiny_caches():
    """So that small tensors take the paths that large ones do: many steps, rings, chunks and all the threads."""
    with (
        mock.patch.multiple(dense, CHUNK_BYTES=1, _COPIED_BYTES=1),
        mock.patch.multiple(product, CHUNK_BYTES=1, MAX_DEPTH=64),
        mock.patch.object(Fused, "SHRINK", 7),
    ):
        yield


def graph_of(network, *shapes):
    g = Builder()
    inputs = [nodes.placeholder("float32", shape, f"x{index}") for index, shape in enumerate(shapes)]
    results = network(g, *(Var(g, value) for value in inputs))
    copies = [nodes.identity(result.value) for result in (results if isinstance(results, list) else [results])]
    for index, copy in enumerate(copies):
        copy.outputs[0].name = f"y{index}"
    return ir.Graph(inputs, [copy.outputs[0] for copy in copies], nodes=g.nodes + copies, name="network")


class Fused:
    SHRINK = 0
    _engine = None

    def __init__(self, graph, target, is_fenced=True, precisions=FLOAT32):
        with _with_fenced_scratch() if is_fenced else contextlib.nullcontext():
            self.compiled = compile_regions(graph, target, precisions)
        self.left = [node.op_type for node in graph.all_nodes() if node.op_type != "Identity"]
        self._model = pack(graphs.as_model(graph), ConversionReport())

    def open(self, threads):
        options = runtime.quiet_options(threads=threads)
        if self.compiled:
            control.register_kernels(options, self.compiled.library)
        weights = fenced(len(self._model.weights))
        weights[:] = self._model.weights
        return runtime.open_session(self._model.graph, weights.data, options)

    def feeds(self, arrays, threads):
        is_for_gpu = self.compiled and self.compiled.instruction_set == CUDA_HOST.name
        shrink = {1: 0, 2: 4}.get(threads, 7) if is_for_gpu else self.SHRINK
        words = {control.CONTROL_INPUT: control.control_words(threads, shrink)} if self.compiled else {}
        return {f"x{index}": array for index, array in enumerate(arrays)} | words

    def run(self, arrays, threads=1, like=None):
        """In a fork, so that a fault is an exception. With `like`, the results' buffers are fenced too."""
        if self.compiled and self.compiled.ptx:
            return self._run_on_the_gpu(arrays, threads)
        return isolated(self._run, arrays, threads, like, seconds=120)

    def _run_on_the_gpu(self, arrays, threads):
        """With more threads it seems to have fewer processors, so that small tensors go the way of large ones."""
        if not self._engine:
            (settings := Settings()).gpu.enabled = True
            require_gpu(settings)
            self._engine = GpuEngine(replace(self._model, kernels=self.compiled), settings)
        self._engine.fixed_control[control.THREADS] = 128 // threads**4
        feeds = {f"x{index}": array for index, array in enumerate(arrays)}
        return list(map(on_host, self._engine.run(feeds, None, Cancellation())))

    def _run(self, arrays, threads, like):
        session, at_end = self.open(threads), threads % 2 == 1
        copies = [fenced_like(array, at_end) for array in arrays]
        for copy, array in zip(copies, arrays):
            copy[...] = array
        if like is None:
            return session.run(None, self.feeds(copies, threads))
        binding, results = session.io_binding(), [fenced_like(array, at_end) for array in like]
        for name, array in self.feeds(copies, threads).items():
            binding.bind_cpu_input(name, array)
        for item, result in zip(session.get_outputs(), results):
            binding.bind_output(item.name, "cpu", 0, result.dtype, result.shape, result.ctypes.data)
        session.run_with_iobinding(binding)
        return [result.copy() for result in results]


def compared(make_graph, target, inputs, threads=(1, 2, 3)):
    """The fused graph, once it has given plain ONNX Runtime's answer on each list of inputs."""
    fused, plain = Fused(make_graph(), target), session_for(make_graph())
    for arrays in inputs:
        expected = plain.run(None, {f"x{index}": array for index, array in enumerate(arrays)})
        for count in threads:
            assert_same(fused.run(arrays, count, expected), expected)
    return fused
