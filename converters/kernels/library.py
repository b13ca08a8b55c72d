"""Writes a model's regions as one custom operator of ONNX Runtime's C interface."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from converters.graph import formulas
from converters.graph.formulas import Size
from converters.kernels import language, planning, threads
from converters.kernels.atomics import load_shared
from converters.kernels.language import (
    WORD_BYTES,
    Function,
    Int,
    Module,
    Value,
    Variable,
    at_least,
    at_most,
    call_address,
    choose,
    leave,
    load_word,
    loop,
    module,
    stack,
    store,
    switch,
    when,
)
from converters.kernels.records import Job, LayerPlan
from converters.kernels.regions import Region
from converters.kernels.tables import KernelWriter, Tables
from converters.options import Precisions
from converters.runtime import CHECK_MARK
from converters.runtime.control import CANCELLED, DOMAIN, OP_TYPE, SHRINK, THREADS
from converters.runtime.instruction_sets import InstructionSet

_API_VERSION = 17
# Places in OrtApi and in OrtCustomOp, which ONNX Runtime only ever appends to.
_API = {
    "CreateStatus": 0, "CreateCustomOpDomain": 26, "CustomOpDomain_Add": 27, "AddCustomOpDomain": 28,
    "GetTensorMutableData": 51, "GetDimensionsCount": 61, "GetDimensions": 62, "GetTensorTypeAndShape": 65,
    "AllocatorAlloc": 75, "AllocatorFree": 76, "KernelInfoGetAttribute_int64": 86, "KernelContext_GetInput": 90,
    "KernelContext_GetOutput": 91, "ReleaseTensorTypeAndShapeInfo": 99, "ReleaseAllocator": 132,
    "GetTensorMemoryInfo": 194, "KernelContext_GetAllocator": 253, "KernelContext_ParallelFor": 274,
}  # fmt: skip
_OPERATOR = {
    "CreateKernel": 1, "GetName": 2, "GetExecutionProviderType": 3, "GetInputType": 4, "GetInputTypeCount": 5,
    "GetOutputType": 6, "GetOutputTypeCount": 7, "KernelDestroy": 9, "GetInputCharacteristic": 10,
    "GetOutputCharacteristic": 11, "GetInputMemoryType": 12, "GetVariadicInputMinArity": 13,
    "GetVariadicInputHomogeneity": 14, "GetVariadicOutputMinArity": 15, "GetVariadicOutputHomogeneity": 16,
    "KernelComputeV2": 18,
}  # fmt: skip
_OPERATOR_WORDS = 32
_ANY_TYPE, _FLOAT, _VARIADIC, _INVALID_ARGUMENT = 0, 1, 2, 2
_FIRST_TENSOR = 2  # Among a node's inputs, after the control words and the constants.
_MAX_SIDE, _MAX_PIXELS = 2**31, 2**36


@dataclass
class Written:
    module: Module
    entry: Function
    tables: list[Tables]  # For each region.


def write_library(regions: Sequence[Region], target: InstructionSet, forms: Sequence[Precisions]) -> Written:
    whole = Module()
    tables: list[Tables] = []

    def write_entry(options: Int, base: Int) -> Int:
        api_slot = whole.data(bytes(WORD_BYTES), writable=True)
        store(api_slot, call_address(load_word(base), _API_VERSION))
        kernels = KernelWriter(target, forms)
        tables.extend(map(kernels.describe, regions))
        find_bands = planning.write_bands()
        most_reads = max(len(layer.reads) for region in regions for layer in region.layers)
        worker = threads.write_worker(kernels.functions, most_reads, find_bands)
        run = whole.function(functools.partial(_write_run, api_slot, planning.write_planner(find_bands), worker), 3)
        fetch = whole.function(functools.partial(_write_fetch, api_slot), 4)
        writers = (_RegionWriter(api_slot, region, table, fetch, run) for region, table in zip(regions, tables))
        return _register(_Api(api_slot), options, [whole.function(writer.write, 1) for writer in writers])

    return Written(whole, whole.function(write_entry, 2), tables)


class _Api:
    def __init__(self, slot: Value) -> None:
        self.slot = slot

    def call(self, name: str, *arguments: Int) -> Value:
        return call_address(load_word(load_word(self.slot) + _API[name] * WORD_BYTES), *arguments)

    def do(self, name: str, *arguments: Int) -> None:
        """Returns from the function being written if the call fails."""
        with when((status := self.call(name, *arguments)) != 0):
            leave(status)

    def get(self, name: str, *arguments: Int) -> Value:
        self.do(name, *arguments, result := stack(WORD_BYTES))
        return load_word(result)

    def fail_if(self, fault: Value | bool, message: str) -> None:
        if fault is not False:
            with when(fault):
                leave(self.call("CreateStatus", _INVALID_ARGUMENT, _text(message)))


def _text(text: str) -> Value:
    return module().data(text.encode() + b"\0")


def _register(api: _Api, options: Int, regions: Sequence[Function]) -> Int:
    def create(operator: Int, _: Int, info: Int) -> Int:
        store(index := stack(WORD_BYTES), -1)
        api.call("KernelInfoGetAttribute_int64", info, _text("index"), index)
        return load_word(index) + 1  # As the kernel's own address, which must not be null.

    def compute(kernel: Int, context: Int, _: Int) -> Int:
        for index in switch(kernel - 1, len(regions)):
            leave(regions[index](context))
        api.fail_if(True, "there is no such region")
        return 0

    answers: dict[str, Callable[..., Int]] = {
        "CreateKernel": create,
        "KernelComputeV2": compute,
        "GetName": lambda *_: _text(OP_TYPE),
        "GetInputType": lambda *_: _ANY_TYPE,
        "GetOutputType": lambda *_: _FLOAT,
        **dict.fromkeys(("GetInputCharacteristic", "GetOutputCharacteristic"), lambda *_: _VARIADIC),
        **dict.fromkeys(("GetInputTypeCount", "GetOutputTypeCount", "GetVariadicOutputHomogeneity"), lambda *_: 1),
        **dict.fromkeys(("GetVariadicInputMinArity", "GetVariadicOutputMinArity"), lambda *_: 1),
    }
    operator = module().data(bytes(_OPERATOR_WORDS * WORD_BYTES), writable=True)
    store(operator, 16)  # The first version with KernelComputeV2.
    for name, place in _OPERATOR.items():
        store(operator + place * WORD_BYTES, module().function(answers.get(name, lambda *_: 0), 3).address)
    api.do("CustomOpDomain_Add", domain := api.get("CreateCustomOpDomain", _text(DOMAIN)), operator)
    return api.call("AddCustomOpDomain", options, domain)


def _write_fetch(api_slot: Value, context: Int, index: Int, rank: Int, found: Int) -> Int:
    """Puts an input's address at `found`, and then its sizes."""
    api = _Api(api_slot)
    value = api.get("KernelContext_GetInput", context, index)
    store(found, api.get("GetTensorMutableData", value))
    info = api.get("GetTensorTypeAndShape", value)
    is_expected = api.get("GetDimensionsCount", info) == rank
    api.call("GetDimensions", info, found + WORD_BYTES, rank)
    api.call("ReleaseTensorTypeAndShapeInfo", info)
    api.fail_if(~is_expected, "a tensor has another rank than the model declares")
    return 0


def _write_run(api_slot: Value, plan: Function, worker: Function, context: Int, address: Int, _: Int) -> Int:
    api, job = _Api(api_slot), Job(address)
    job.threads = at_least(load_shared(job.control + THREADS * WORD_BYTES), 1)
    job.shrink = load_word(job.control + SHRINK * WORD_BYTES)
    plan(address)
    place = api.get("GetTensorMemoryInfo", api.get("KernelContext_GetInput", context, 0))
    allocator = api.get("KernelContext_GetAllocator", context, place)
    status = Variable(api.call("AllocatorAlloc", allocator, threads.memory_bytes(job), memory := stack(WORD_BYTES)))
    with when(status.value == 0):
        job.memory = load_word(memory)
        threads.clear_counters(job)
        status.value = api.call("KernelContext_ParallelFor", context, worker.address, job.threads, 0, address)
        api.call("AllocatorFree", allocator, job.memory)
    api.call("ReleaseAllocator", allocator)
    is_cancelled = load_shared(job.control + CANCELLED * WORD_BYTES) > 0
    api.fail_if(is_cancelled & (status.value == 0), "the run was cancelled")
    return status.value


def _floor(size: Int, divisor: Int) -> Int:
    divisor = at_least(divisor, 1)
    return choose(size < 0, -language.ceiling(at_least(-size, 0), divisor), at_least(size, 0) // divisor)


def _broadcast(*sizes: Int) -> Int:
    return functools.reduce(lambda one, other: choose(one == 1, other, one), sizes)


_SIZE_FUNCTIONS: dict[object, Callable[..., Int]] = {
    "floor": _floor,
    "maximum": at_least,
    "minimum": at_most,
    "broadcast": _broadcast,
    "is_negative": lambda size: choose(size < 0, 1, 0),
    "is_zero": lambda size: choose(size == 0, 1, 0),
    "sum": lambda size: size,
}


@dataclass
class _RegionWriter:
    """Works out a region's sizes and checks them, makes its outputs, and runs it."""

    api_slot: Value
    region: Region
    tables: Tables
    fetch: Function
    run: Function

    def write(self, context: Int) -> Int:
        region, api, job = self.region, _Api(self.api_slot), Job(stack(Job.BYTES))
        control, constants = (self._fetch(context, index, 1) for index in range(_FIRST_TENSOR))
        api.fail_if(constants[1] != self.tables.constants.size, "the constants are another region's")
        api.fail_if(control[1] < self.tables.control_words, "the control words do not say which forms to run")
        given = {
            value: self._fetch(context, index, len(shape))
            for index, (value, shape) in enumerate(region.inputs.items(), _FIRST_TENSOR)
        }
        unknowns = {symbol: given[value][1 + axis] for symbol, (value, axis) in region.unknowns.items()}
        size_of = formulas.evaluator(unknowns.__getitem__, _SIZE_FUNCTIONS)
        self._check(api, size_of, given)
        batch = size_of(region.batch)
        job.set(layers=self.tables.layers(control[0], len(region.tensors)), reads=self.tables.reads)
        job.set(plans=stack(len(region.tensors) * LayerPlan.BYTES))
        job.set(inputs=len(region.tensors) - len(region.layers), count=len(region.tensors), batch=batch)
        job.set(control=control[0], constants=constants[0])
        self._fill_plans(api, job, size_of)
        addresses = {value: found[0] for value, found in given.items()}
        has_elements = Variable(0)
        for index, (value, shape) in enumerate(region.outputs.items()):
            sizes = stack(len(shape) * WORD_BYTES + 1)
            for axis, size in enumerate(shape):
                store(sizes + axis * WORD_BYTES, size_of(size))
            addresses[value] = api.get(
                "GetTensorMutableData", api.get("KernelContext_GetOutput", context, index, sizes, len(shape))
            )
            has_elements.value |= size_of(formulas.product(shape))
        with when(has_elements.value == 0):
            leave()
        for sides, label in self._distinct_sizes().items():
            api.fail_if(functools.reduce(at_most, map(size_of, sides)) < 1, _reason(label, "a tensor would be empty"))
        for index, tensor in enumerate(region.tensors):
            if tensor.value is not None:
                job.plan(index).data = addresses[tensor.value]
        return self.run(context, job.address, 0)

    def _fetch(self, context: Int, index: int, rank: int) -> list[Value]:
        with when((status := self.fetch(context, index, rank, found := stack((rank + 1) * WORD_BYTES))) != 0):
            leave(status)
        return [load_word(found + position * WORD_BYTES) for position in range(rank + 1)]

    def _check(self, api: _Api, size_of: Callable[[Size], Int], given: dict[ir.Value, list[Value]]) -> None:
        region = self.region
        for sizes, label in self._distinct_sizes().items():
            batch, height, width = map(size_of, sizes)
            api.fail_if((batch < 0) | (height < 0) | (width < 0), _reason(label, "the input is too small"))
            is_large = (at_least(at_least(height, width), batch) > _MAX_SIDE) | (
                height * width > _MAX_PIXELS // at_least(batch, 1)
            )
            api.fail_if(is_large, _reason(label, "a tensor would be too large"))
        for check in region.checks:
            size, other = size_of(check.size), size_of(check.other)
            api.fail_if(
                (size != other) & (size != 1) if check.may_be_one else size != other, _reason(check.label, check.reason)
            )
        for value, shape in region.inputs.items():
            for found, size in (pair for pair in zip(given[value][1:], shape) if pair[1] is not None):
                api.fail_if(
                    found != size_of(size), _reason(region.layers[0].label, "an empty tensor has sizes that do not fit")
                )

    def _distinct_sizes(self) -> dict[tuple[Size, Size, Size], str]:
        labels = [(tensor.sizes, (tensor.layer or self.region.layers[0]).label) for tensor in self.region.tensors]
        return {sizes: next(label for other, label in labels if other == sizes) for sizes in dict(labels)}

    def _fill_plans(self, api: _Api, job: Job, size_of: Callable[[Size], Int]) -> None:
        """Many tensors have the same sizes, so each different one is worked out once, and a table says whose it is."""
        rows = [(*tensor.sizes, self.tables.scratch_bytes.get(tensor, 0)) for tensor in self.region.tensors]
        places = {size: index for index, size in enumerate(dict.fromkeys(size for row in rows for size in row))}
        values = stack(len(places) * WORD_BYTES)
        for size, index in places.items():
            store(values + index * WORD_BYTES, size_of(size))
        table = module().data(np.array([[places[size] for size in row] for row in rows], np.int64).tobytes())
        for index in loop(0, len(rows)):
            for position, name in enumerate(("batch", "height", "width", "scratch_bytes")):
                place = load_word(table + (index * 4 + position) * WORD_BYTES)
                setattr(job.plan(index), name, load_word(values + place * WORD_BYTES))


def _reason(label: str, reason: str) -> str:
    """In the form of a check's name, which is what users' errors are made from."""
    return f"Name:'{label}/{CHECK_MARK}{reason}~0' Status"
