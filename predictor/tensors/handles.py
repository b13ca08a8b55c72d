"""Handles to a predictor's inputs and outputs."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from converters.lod import LOD_SUFFIX, LoD, LoDArray, as_lod, lod_of, with_lod
from predictor.enums import DataType
from predictor.errors import InputError, RunError
from predictor.tensors import values
from predictor.tensors.binding import on_host
from predictor.tensors.specs import TensorSpec
from predictor.tensors.state import State, Unfilled


class Tensor:
    """A live view: it shows what was last fed, or what the last run gave. `state.py` says whose.

    Nothing is ever written in place, so an array from `numpy()` keeps its values through later runs.
    """

    _copy: Callable[[np.ndarray], np.ndarray] = staticmethod(np.ndarray.copy)

    def __init__(self, spec: TensorSpec, value: Any = None) -> None:
        self.spec = spec
        self._value = value

    def name(self) -> str:
        return self.spec.name

    def shape(self) -> list[int]:
        """Before there is a value, the declared shape, with -1 for free sizes."""
        value = self._current()
        return self.spec.paddle_shape if value is None else list(np.shape(value) if self.spec.dtype else [len(value)])

    def type(self) -> DataType:
        name = "" if self.spec.dtype is None else self.spec.dtype.name.upper()
        if name not in DataType.__members__:
            raise TypeError(f"Paddle has no DataType for {self.spec}. Use the handle's spec.dtype.")
        return DataType[name]

    def numpy(self) -> Any:
        """The value itself, without a copy. One on a GPU is copied to the host; DLPack reaches it where it is."""
        value = on_host(self._required())
        return np.asarray(value) if type(value) is LoDArray else value

    def copy_to_cpu(self) -> Any:
        """A fresh, writable array."""
        value = self._required()
        return np.array(value, order="C") if isinstance(value, np.ndarray) else values.copied(value)

    def clone(self) -> Tensor:
        """A copy that belongs to no predictor."""
        value, lod = self.copy_to_cpu(), self.lod()
        return Tensor(self.spec, LoDArray(value, lod) if lod else value)

    def copy_from_cpu(self, data: np.ndarray | list[str]) -> None:
        if not isinstance(data, np.ndarray | np.generic | Tensor) and self.spec.dtype not in (None, np.object_):
            raise TypeError(f"copy_from_cpu takes a NumPy array, not {type(data).__name__}. Use numpy.asarray.")
        value = self._checked(data)
        self._set(self._copy(value) if type(value) is np.ndarray else values.copied(value))

    def share_external_data(self, data: Any) -> None:
        """Uses a NumPy array, another handle's value or anything with `__dlpack__`. Later writes to it are seen."""
        self._set(self._checked(data))

    def reshape(self, shape: Sequence[int]) -> None:
        """Keeps the data if it has as many elements; otherwise `numpy()` gives a new buffer to fill."""
        sizes = tuple(map(operator.index, shape))
        if min(sizes, default=0) < 0:
            raise InputError(f"Input {self.spec.name!r} cannot be reshaped to {list(sizes)}: give every size.")
        self.spec.check_shape(sizes)
        own = self._own()
        if isinstance(own, np.ndarray) and own.size == math.prod(sizes):
            self._set(own.reshape(sizes))
        else:
            self._reserve(sizes)

    def lod(self) -> LoD:
        """The offsets that group its rows into sequences, or boxes into images."""
        return as_lod(lod_of(self._current()))

    def set_lod(self, lod: Sequence[Sequence[int]]) -> None:
        self._set(with_lod(self.numpy(), as_lod(lod)))

    def share_external_data_by_ptr_name(self, data: Any, shape: Any, dtype: Any, place: Any) -> None:
        raise NotImplementedError("Only Paddle has named shared pointers. Use share_external_data with DLPack.")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._required().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._required().__dlpack_device__()

    def __repr__(self) -> str:
        try:
            value = self._current()
        except RunError:
            value = None
        value = None if isinstance(value, Unfilled) else value
        return f"Tensor({self.spec.name!r}, {f'{self.spec}, no value' if value is None else values.summary(value)})"

    def _checked(self, data: Any) -> Any:
        return values.shared(data._required() if isinstance(data, Tensor) else data, self.spec)

    def _required(self) -> Any:
        value = self._current()
        if value is None:
            raise self._empty()
        return value

    def _current(self) -> Any:
        return self._value

    def _own(self) -> Any:
        return self._value

    def _set(self, value: Any) -> None:
        self._value = value

    def _reserve(self, shape: tuple[int, ...]) -> None:
        self._set(np.zeros(shape, self.spec.dtype))

    def _empty(self) -> Exception:
        return InputError(f"Input {self.spec.name!r} ({self.spec}) was never fed.")


class InputTensor(Tensor):
    def __init__(self, spec: TensorSpec, state: State, copy: Callable[[np.ndarray], np.ndarray]) -> None:
        super().__init__(spec)
        self._state, self._copy = state, copy
        self._accepted: tuple[int, ...] | None = None  # The last shape that passed the check.

    def copy_from_cpu(self, data: np.ndarray | list[str]) -> None:
        if type(data) is np.ndarray and data.shape == self._accepted and data.dtype is self.spec.dtype:
            self._state.feed(self.spec.name, self._copy(data))
            return
        super().copy_from_cpu(data)
        if isinstance(data, np.ndarray) and self.spec.dtype is not None:
            self._accepted = data.shape

    def shape(self) -> list[int]:
        value = self._current()
        return list(value.shape) if isinstance(value, Unfilled) else super().shape()

    def lod(self) -> LoD:
        name = self.spec.name + LOD_SUFFIX
        return as_lod(self._state.input(name) or ()) if self._state.has_input(name) else []

    def set_lod(self, lod: Sequence[Sequence[int]]) -> None:
        # As in Paddle, an input keeps its LoD when it is fed again. So the LoD is an input of its own.
        name, lod = self.spec.name + LOD_SUFFIX, as_lod(lod)
        if lod or self._state.has_input(name):
            self._state.admit(name)
            self._state.feed(name, lod)

    def _required(self) -> Any:
        if isinstance(value := self._current(), Unfilled):
            super()._reserve(value.shape)
        return super()._required()

    def _current(self) -> Any:
        return self._state.input(self.spec.name)

    def _own(self) -> Any:
        return self._state.own_input(self.spec.name)

    def _set(self, value: Any) -> None:
        if type(value) is LoDArray:
            self.set_lod(value.lod)
            value = np.asarray(value)
        self._state.feed(self.spec.name, value)

    def _reserve(self, shape: tuple[int, ...]) -> None:
        self._set(Unfilled(shape))  # Most callers copy next, and need no buffer.


class OutputTensor(Tensor):
    def __init__(self, spec: TensorSpec, state: State, index: int) -> None:
        super().__init__(spec)
        self._state, self._index = state, index

    def _current(self) -> Any:
        return self._state.output(self._index, is_read=False)

    def _required(self) -> Any:
        if (value := self._state.output(self._index, is_read=True)) is None:
            raise self._empty()
        return value

    def _set(self, value: Any) -> None:
        raise InputError(f"{self.spec.name!r} is an output, and only a run can set it. Use get_input_handle.")

    def _empty(self) -> Exception:
        return RunError(f"Output {self.spec.name!r} has no value yet. Feed the inputs and call run().")


def joined_with_lod(fed: dict[str, Any]) -> dict[str, Any]:
    """What the input handles hold, as an engine takes it."""
    for key in [key for key in fed if key.endswith(LOD_SUFFIX)]:
        lod, name = fed.pop(key), key.removesuffix(LOD_SUFFIX)
        if lod and name in fed:
            fed[name] = LoDArray(on_host(fed[name]), lod)
    return fed
