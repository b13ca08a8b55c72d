"""What a model takes and gives, and the checks on what it is fed."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from converters.converted import SIGNATURE_FORMAT, SIGNATURE_KEY
from converters.errors import ModelError
from converters.runtime.control import CONTROL_INPUT
from predictor.errors import InputError

_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}


@dataclass(frozen=True)
class TensorSpec:
    """One input or output. A size is an int, a symbolic name, or None."""

    name: str
    dtype: np.dtype | None  # None for an ONNX sequence or map; `object` for strings.
    shape: tuple[int | str | None, ...] | None
    type: str = "tensor"  # Or ONNX's description, such as "seq(map(int64,tensor(float)))".
    required: bool = True
    graph_name: str = field(default="", repr=False)
    open_rank: bool = field(default=False, repr=False)
    loose_axes: tuple[int, ...] = field(default=(), repr=False, compare=False)  # Their sizes are only declared.

    @property
    def paddle_shape(self) -> list[int]:
        """With -1 for each size that is not fixed."""
        return [size if isinstance(size, int) else -1 for size in self.shape or ()]

    def __str__(self) -> str:
        if self.dtype is None:
            return self.type
        sizes = ["..."] if self.shape is None else ["?" if size is None else str(size) for size in self.shape]
        return f"{'string' if self.dtype.kind == 'O' else self.dtype.name}[{', '.join(sizes)}]"

    def is_as_declared(self, shape: Sequence[int]) -> bool:
        """Of a shape that passed `check_shape`."""
        return not self.shape or all(shape[axis] == self.shape[axis] for axis in self.loose_axes)

    def check_shape(self, shape: Sequence[int]) -> None:
        if self.shape is None or self.open_rank:
            return
        if len(shape) != len(self.shape):
            cause = f"rank {len(self.shape)}, but got rank {len(shape)}"
        elif wrong := [
            axis for axis, size in self._fixed_sizes() if size != shape[axis] and axis not in self.loose_axes
        ]:
            cause = f"size {self.shape[wrong[0]]} on axis {wrong[0]}, but got {shape[wrong[0]]}"
        else:
            return
        raise InputError(f"Input {self.name!r} is {self}: expected {cause} in shape {list(shape)}.")

    def check_dtype(self, dtype: np.dtype) -> None:
        if dtype != self.dtype:
            cure = f" Convert it with .astype('{self.dtype}')." if self.dtype is not None else ""
            raise InputError(f"Input {self.name!r} is {self}: expected dtype {self.dtype}, but got {dtype}.{cure}")

    def accept(self, array: np.ndarray) -> np.ndarray:
        """The array itself, or a copy where only its representation differs from what the model takes."""
        if array.dtype != self.dtype:
            if array.dtype.kind == "U" and self.dtype == np.object_:
                array = array.astype(object)
            elif not array.dtype.isnative:  # ONNX Runtime would read the bytes in the wrong order.
                array = array.astype(array.dtype.newbyteorder("="))
            if array.dtype == np.int32 and self.dtype == np.int64:  # Paddle takes either for ids.
                array = array.astype(np.int64)
            if array.dtype == np.uint16 and self.dtype is not None and self.dtype.name == "bfloat16":
                array = array.view(self.dtype)  # Paddle's spelling.
            self.check_dtype(array.dtype)
        self.check_shape(array.shape)
        return array

    def loosened(self, axes: Iterable[int] | None = None) -> TensorSpec:
        """Takes any size on those axes, or else on all."""
        return replace(self, loose_axes=tuple(dict(self._fixed_sizes()) if axes is None else axes))

    def _fixed_sizes(self) -> list[tuple[int, int]]:
        return [(axis, size) for axis, size in enumerate(self.shape or ()) if isinstance(size, int)]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


def dtype_named(name: str) -> np.dtype:
    if name.startswith(("bfloat", "float8", "float4", "int4", "uint4")):
        import ml_dtypes  # Teaches NumPy these names.

        name = name.replace("float8e", "float8_e").replace("float4e2m1", "float4_e2m1fn")
        return np.dtype(getattr(ml_dtypes, name))
    return np.dtype(_NUMPY_NAMES.get(name, name))


@functools.cache
def onnx_dtype(description: str) -> np.dtype:
    """From the likes of "tensor(float)"."""
    return dtype_named(description[len("tensor(") : -1])


def from_signature(items: Iterable[Sequence[Any]]) -> list[TensorSpec]:
    return [TensorSpec(name, dtype_named(dtype), tuple(shape), graph_name=name) for name, dtype, shape in items]


def session_specs(session: Any, can_convert: bool = False) -> tuple[list[TensorSpec], list[TensorSpec]]:
    """With `can_convert`, the Paddle model is at hand to make a graph for other sizes than the declared ones."""
    inputs, outputs = [arg for arg in session.get_inputs() if arg.name != CONTROL_INPUT], session.get_outputs()
    if stored := session.get_modelmeta().custom_metadata_map.get(SIGNATURE_KEY):
        signature = json.loads(stored)
        if signature["format"] > SIGNATURE_FORMAT:
            raise ModelError("This model was converted by a newer paddle-ort. Upgrade, or convert it again.")
        # Other tools keep the metadata when they edit a graph, so it counts only while it still fits.
        described = [item[0] for item in signature["inputs"] + signature["outputs"]]
        if described == [arg.name.rstrip("'") for arg in inputs + outputs]:
            taken = _with_signature(inputs, signature["inputs"])
            if can_convert:
                taken = list(map(TensorSpec.loosened, taken, signature["loose"]))
            return taken, _with_signature(outputs, signature["outputs"])
    defaulted = [_from_node_arg(arg, required=False) for arg in session.get_overridable_initializers()]
    return [_from_node_arg(arg) for arg in inputs] + defaulted, [_from_node_arg(arg) for arg in outputs]


def find(specs: Sequence[TensorSpec], name: str, role: str) -> int:
    for index, spec in enumerate(specs):
        if spec.name == name:
            return index
    raise InputError(f"The model has no {role} {name!r}. Its {role}s are {[spec.name for spec in specs]}.")


def _with_signature(args: list[Any], items: list[list[Any]]) -> list[TensorSpec]:
    specs = []
    for arg, (name, dtype, shape) in zip(args, items):
        if not dtype.startswith("complex"):
            dtype, shape = _from_node_arg(arg).dtype, arg.shape if len(arg.shape) == len(shape) else shape
        specs.append(TensorSpec(name, np.dtype(dtype), tuple(shape), graph_name=arg.name))
    return specs


def _from_node_arg(arg: Any, required: bool = True) -> TensorSpec:
    kind = arg.type.removeprefix("optional(").removesuffix(")") if arg.type.startswith("optional(") else arg.type
    required = required and kind == arg.type
    if not kind.startswith("tensor("):
        return TensorSpec(arg.name, None, None, kind, required, arg.name)
    # ONNX Runtime lists no sizes both for a scalar and for an unknown rank, so it must check those itself.
    dtype = onnx_dtype(kind)
    return TensorSpec(arg.name, dtype, tuple(arg.shape), "tensor", required, arg.name, open_rank=not arg.shape)
