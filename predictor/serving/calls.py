"""From a request of either protocol to a call for the workers, and from its results to the response's tensors."""

from __future__ import annotations

import base64
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import orjson

from converters.lod import LoD, as_lod, lod_of, misfit, with_lod
from converters.options import Feeds
from predictor.errors import InputError
from predictor.serving import bounded_json, tensors
from predictor.serving.protocol import MAX_STRINGS, Limits, RequestError
from predictor.serving.tensors import DATATYPES, WireTensor
from predictor.tensors.specs import TensorSpec, find

JSON = "application/json"
HANDLER_INPUT, HANDLER_OUTPUT = (TensorSpec(name, np.dtype(object), (None,)) for name in ("input", "output"))
Parameters = dict[str, Any]


@dataclass
class Request:
    id: str
    parameters: Parameters
    inputs: list[WireTensor]
    outputs: dict[str, Parameters]  # Empty for all.


@dataclass
class Call:
    feeds: Feeds
    outputs: tuple[str, ...]
    seconds: float
    is_for_handler: bool = False
    is_json: bool = False  # For a handler: each element is the text of a JSON value.
    may_share_a_run: bool = False
    id: str = ""
    classes: dict[str, int] = field(default_factory=dict)  # For the outputs that come back as their best classes.
    binary: frozenset[str] = frozenset()  # The outputs that come back as bytes, over HTTP.

    def is_sent_as_it_is(self, results: Sequence[np.ndarray]) -> bool:
        """Whether the response can point at the results, with no work for each element."""
        return len(self.binary) == len(results) and not self.classes and all(x.dtype != object for x in results)


@dataclass
class Output:
    name: str
    array: np.ndarray
    parameters: Parameters

    @property
    def header(self) -> dict[str, Any]:
        return {"name": self.name, "datatype": DATATYPES[self.array.dtype], "shape": self.array.shape}


@dataclass(frozen=True)
class Signature:
    """What a served model takes and gives."""

    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    limits: Limits
    has_handler: bool = False
    labels: Sequence[str] = ()

    def call_for(self, request: Request) -> Call:
        for owner in (request.parameters, *(x.parameters for x in request.inputs), *request.outputs.values()):
            _refuse_missing_extensions(owner)
        try:
            call = self._handler_call(request) if self._is_for_handler(request) else self._model_call(request)
        except InputError as error:
            raise RequestError(str(error)) from None
        wishes = {name: request.outputs.get(name, {}) for name in call.outputs}
        all_binary = request.parameters.get("binary_data_output")
        call.binary = frozenset(name for name, wish in wishes.items() if wish.get("binary_data", all_binary))
        call.classes = {name: n for name, wish in wishes.items() if (n := _count(wish, "classification", "classes"))}
        if microseconds := _count(request.parameters, "timeout", "microseconds"):  # As Triton's clients send it.
            call.seconds = min(microseconds / 1e6, call.seconds)
        call.id = request.id
        return call

    def plain_call(self, elements: np.ndarray, is_json: bool) -> Call:
        return Call({HANDLER_INPUT.name: elements}, (HANDLER_OUTPUT.name,), self.limits.seconds, True, is_json)

    def outputs_of(self, call: Call, results: Sequence[np.ndarray]) -> list[Output]:
        outputs = []
        for name, result in zip(call.outputs, results):
            array, lod = np.asarray(result), lod_of(result)
            if name in call.classes:
                array = self._best_classes(name, array, call.classes[name])
            outputs.append(Output(name, array, {"lod": orjson.dumps(lod).decode()} if lod else {}))
        return outputs

    def _is_for_handler(self, request: Request) -> bool:
        if not self.has_handler:
            return False
        if self.inputs == [HANDLER_INPUT]:
            return True
        own_strings = [spec.name for spec in self.inputs if spec.dtype == object]
        return [x.datatype for x in request.inputs] == ["BYTES"] and request.inputs[0].name not in own_strings

    def _handler_call(self, request: Request) -> Call:
        if [x.datatype for x in request.inputs] != ["BYTES"]:
            raise RequestError("This model is a handler, which takes one input of the datatype BYTES.")
        (given,) = request.inputs
        given.check_size(self.limits)
        _output_names(request, [HANDLER_OUTPUT])
        content_type = given.parameters.get("content_type", request.parameters.get("content_type"))
        elements = map(_from_base64 if content_type == "base64" else tensors.as_bytes, given.array().flat)
        return self.plain_call(tensors.strings(elements, given.shape), content_type == JSON)

    def _model_call(self, request: Request) -> Call:
        specs = [self.inputs[find(self.inputs, x.name, "input")] for x in request.inputs]
        given, required = [spec.name for spec in specs], [spec.name for spec in self.inputs if spec.required]
        if len(set(given)) < len(given) or not set(given) >= set(required):
            raise RequestError(f"The request must give each of the inputs {required} once; it gives {given}.")
        outputs = _output_names(request, self.outputs)
        feeds = {spec.name: self._feed(spec, x) for spec, x in zip(specs, request.inputs)}
        # What is proved of a model's rows holds for its declared sizes, and for rows that LoD does not group.
        is_declared = all(spec.is_as_declared(feeds[spec.name].shape) for spec in specs)
        has_lod = any(map(lod_of, feeds.values()))
        return Call(feeds, outputs, self.limits.seconds, may_share_a_run=is_declared and not has_lod)

    def _feed(self, spec: TensorSpec, given: WireTensor) -> np.ndarray:
        assert spec.dtype is not None
        expected = DATATYPES[spec.dtype]
        if given.datatype != expected and (given.datatype, expected) != ("INT32", "INT64"):
            raise RequestError(
                f"Input {spec.name!r} has the datatype {expected}, but the request gives {given.datatype[:20]!r}."
            )
        given.check_size(self.limits)
        spec.check_shape(given.shape)
        array = given.array().astype(spec.dtype, copy=False)
        if expected == "BYTES":
            try:
                array = tensors.strings(map(tensors.as_text, array.flat), array.shape)
            except UnicodeDecodeError:
                raise RequestError(f"Input {spec.name!r} must hold UTF-8 text.") from None
        return with_lod(array, _lod(given))

    def _best_classes(self, name: str, scores: np.ndarray, count: int) -> np.ndarray:
        """SCORE:INDEX:LABEL for each row, best first."""
        if scores.dtype.kind == "O":
            raise RequestError(f"Output {name!r} holds strings, so it has no classification.")
        batch = scores.shape[:1] if scores.ndim > 1 else ()
        rows = scores.reshape(math.prod(batch), math.prod(scores.shape[len(batch) :]))
        if len(rows) * (count := min(count, rows.shape[1])) > MAX_STRINGS:
            raise RequestError(f"The classes of {name!r} would be past the limit of {MAX_STRINGS} strings.", 413)
        best = np.argsort(-rows.astype(np.promote_types(rows.dtype, np.float32)), kind="stable")[:, :count]
        texts = (":".join([str(row[i]), str(i), *self.labels[i : i + 1]]) for row, top in zip(rows, best) for i in top)
        return tensors.strings(texts, (*batch, count))


def _output_names(request: Request, specs: Sequence[TensorSpec]) -> tuple[str, ...]:
    return tuple([specs[find(specs, name, "output")].name for name in request.outputs] or [s.name for s in specs])


def _refuse_missing_extensions(parameters: Parameters) -> None:
    """Other parameters that we do not know are ignored, but ignoring these would give a wrong answer."""
    for name in ("shared_memory_region", "sequence_id"):
        if parameters.get(name):
            raise RequestError(f"The parameter {name!r} belongs to an extension that this server does not have.")


def _count(parameters: Parameters, name: str, unit: str) -> int:
    if type(value := parameters.get(name, 0)) is not int or value < 0:
        raise RequestError(f"The {name} parameter must be a whole number of {unit}.")
    return value


def _from_base64(element: str | bytes) -> bytes:
    try:
        return base64.b64decode(element)
    except ValueError as error:
        raise RequestError(f"The input is not base64, as its content_type says: {error}.") from None


def _lod(given: WireTensor) -> LoD:
    """The protocol's parameters are scalars, so it comes as JSON text; over HTTP, the list itself will do."""
    value = given.parameters.get("lod") or []
    try:
        lod = as_lod(bounded_json.loads(value.encode()) if isinstance(value, str) else value)
    except (TypeError, RequestError):
        raise RequestError(f'The lod parameter of {given.name!r} must be like "[[0, 2, 5]]".') from None
    if lod and (cause := misfit(lod, tuple(given.shape))):
        raise RequestError(f"{given} cannot have that lod: {cause}.")
    return lod
