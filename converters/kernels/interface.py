"""What every library of kernels does through ONNX Runtime's C interface: it registers one custom operator, which
works out a region's sizes, checks them, and makes its outputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import onnx_ir as ir

from converters.graph import formulas
from converters.graph.formulas import Size
from converters.kernels import language
from converters.kernels.language import (
    WORD_BYTES,
    Function,
    Int,
    Value,
    Variable,
    at_least,
    at_most,
    call_address,
    choose,
    leave,
    load_word,
    module,
    stack,
    store,
    switch,
    when,
)
from converters.kernels.regions import Region
from converters.runtime import CHECK_MARK
from converters.runtime.control import DOMAIN, OP_TYPE

_API_VERSION = 17
# Places in OrtApi and in OrtCustomOp, which ONNX Runtime only ever appends to.
_API = {
    "CreateStatus": 0, "CreateCustomOpDomain": 26, "CustomOpDomain_Add": 27, "AddCustomOpDomain": 28,
    "GetTensorMutableData": 51, "GetDimensionsCount": 61, "GetDimensions": 62, "GetTensorTypeAndShape": 65,
    "AllocatorAlloc": 75, "AllocatorFree": 76, "KernelInfoGetAttribute_int64": 86, "KernelContext_GetInput": 90,
    "KernelContext_GetOutput": 91, "ReleaseTensorTypeAndShapeInfo": 99, "ReleaseAllocator": 132,
    "KernelContext_GetGPUComputeStream": 193, "GetTensorMemoryInfo": 194, "KernelContext_GetAllocator": 253,
    "KernelContext_ParallelFor": 274,
}  # fmt: skip
_OPERATOR = {
    "CreateKernel": 1, "GetName": 2, "GetExecutionProviderType": 3, "GetInputType": 4, "GetInputTypeCount": 5,
    "GetOutputType": 6, "GetOutputTypeCount": 7, "KernelDestroy": 9, "GetInputCharacteristic": 10,
    "GetOutputCharacteristic": 11, "GetInputMemoryType": 12, "GetVariadicInputMinArity": 13,
    "GetVariadicInputHomogeneity": 14, "GetVariadicOutputMinArity": 15, "GetVariadicOutputHomogeneity": 16,
    "KernelComputeV2": 18,
}  # fmt: skip
_OPERATOR_WORDS = 32
_ANY_TYPE, _FLOAT, _VARIADIC, _INVALID_ARGUMENT, _ON_THE_HOST = 0, 1, 2, 2, -2
_FIRST_TENSOR = 2  # Among a node's inputs, after the control words and the constants.
_MAX_SIDE, _MAX_PIXELS = 2**31, 2**36


class Api:
    def __init__(self, base: Int) -> None:
        """In the library's entry, which is given the base. Every other function may then use it."""
        self._slot = module().data(bytes(WORD_BYTES), writable=True)
        store(self._slot, call_address(load_word(base), _API_VERSION))

    def call(self, name: str, *arguments: Int) -> Value:
        return call_address(load_word(load_word(self._slot) + _API[name] * WORD_BYTES), *arguments)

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


def register(api: Api, options: Int, regions: Sequence[Function], provider: str = "") -> Int:
    """Without a provider, for the CPU's."""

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
    if provider:  # Only the first input, the control words, is then asked about.
        answers |= {
            "GetExecutionProviderType": lambda *_: _text(provider),
            "GetInputMemoryType": lambda *_: _ON_THE_HOST,
        }
    operator = module().data(bytes(_OPERATOR_WORDS * WORD_BYTES), writable=True)
    store(operator, 16)  # The first version with KernelComputeV2.
    for name, place in _OPERATOR.items():
        store(operator + place * WORD_BYTES, module().function(answers.get(name, lambda *_: 0), 3).address)
    api.do("CustomOpDomain_Add", domain := api.get("CreateCustomOpDomain", _text(DOMAIN)), operator)
    return api.call("AddCustomOpDomain", options, domain)


def _write_fetch(api: Api, context: Int, index: Int, rank: Int, found: Int) -> Int:
    """Puts an input's address at `found`, and then its sizes."""
    value = api.get("KernelContext_GetInput", context, index)
    store(found, api.get("GetTensorMutableData", value))
    info = api.get("GetTensorTypeAndShape", value)
    is_expected = api.get("GetDimensionsCount", info) == rank
    api.call("GetDimensions", info, found + WORD_BYTES, rank)
    api.call("ReleaseTensorTypeAndShapeInfo", info)
    api.fail_if(~is_expected, "a tensor has another rank than the model declares")
    return 0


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


class RegionCall:
    """A region's operands in one run. Making it returns from the function being written, if they are not sound."""

    def __init__(self, api: Api, context: Int, region: Region, constant_count: int, control_words: int) -> None:
        self._api, self._context, self._region = api, context, region
        self._fetching = module().function(functools.partial(_write_fetch, api), 4)
        (self.control, words), (self.constants, count) = (self._fetch(index, 1) for index in range(_FIRST_TENSOR))
        api.fail_if(count != constant_count, "the constants are another region's")
        api.fail_if(words < control_words, "the control words do not say which forms to run")
        given = {
            value: self._fetch(index, len(shape))
            for index, (value, shape) in enumerate(region.inputs.items(), _FIRST_TENSOR)
        }
        unknowns = {symbol: given[value][1 + axis] for symbol, (value, axis) in region.unknowns.items()}
        self.size_of = formulas.evaluator(unknowns.__getitem__, _SIZE_FUNCTIONS)
        self._check(given)
        self.addresses = {value: found[0] for value, found in given.items()}
        self._make_outputs()

    def new_output(self, index: int, sizes: Sequence[Int]) -> Value:
        """Its address."""
        words = stack(len(sizes) * WORD_BYTES + 1)
        for axis, size in enumerate(sizes):
            store(words + axis * WORD_BYTES, size)
        made = self._api.get("KernelContext_GetOutput", self._context, index, words, len(sizes))
        return self._api.get("GetTensorMutableData", made)

    def _make_outputs(self) -> None:
        """With no elements in any, there is nothing more to do."""
        has_elements = Variable(0)
        for index, (value, shape) in enumerate(self._region.outputs.items()):
            self.addresses[value] = self.new_output(index, list(map(self.size_of, shape)))
            has_elements.value |= self.size_of(formulas.product(shape))
        with when(has_elements.value == 0):
            leave()
        for sides, label in self._distinct_sizes().items():
            smallest = functools.reduce(at_most, map(self.size_of, sides))
            self._api.fail_if(smallest < 1, _reason(label, "a tensor would be empty"))

    def _fetch(self, index: int, rank: int) -> list[Value]:
        with when((status := self._fetching(self._context, index, rank, found := stack((rank + 1) * WORD_BYTES))) != 0):
            leave(status)
        return [load_word(found + position * WORD_BYTES) for position in range(rank + 1)]

    def _check(self, given: dict[ir.Value, list[Value]]) -> None:
        region, api, size_of = self._region, self._api, self.size_of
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
        labels = [(tensor.sizes, (tensor.layer or self._region.layers[0]).label) for tensor in self._region.tensors]
        return {sizes: next(label for other, label in labels if other == sizes) for sizes in dict(labels)}


def _reason(label: str, reason: str) -> str:
    """In the form of a check's name, which is what users' errors are made from."""
    return f"Name:'{label}/{CHECK_MARK}{reason}~0' Status"
