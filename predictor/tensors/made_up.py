"""Inputs for timing a model, or warming it up."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from converters.options import Feeds
from converters.samples import probes
from converters.samples.inputs import Input, kind_by_name
from predictor.errors import InputError
from predictor.tensors.specs import TensorSpec, find


def made_up_inputs(specs: Sequence[TensorSpec], shapes: Mapping[str, Sequence[int]], seed: int = 0) -> Feeds:
    for name, shape in shapes.items():
        specs[find(specs, name, "input")].check_shape(shape)
    return probes.for_timing([_described(spec) for spec in specs if spec.required], shapes, seed)


def _described(spec: TensorSpec) -> Input:
    if spec.dtype is None or spec.dtype.kind == "O":
        raise InputError(f"Cannot make up a value for {spec.name!r}, which is {spec}. Give input files.")
    shape = tuple(None if size < 0 else size for size in spec.paddle_shape)
    return Input(spec.name, spec.dtype, shape, kind_by_name(spec.name))
