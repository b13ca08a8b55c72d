"""Paddle's predictor API."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, overload

import numpy as np

from converters.report import ConversionReport
from predictor.cancellation import Cancellation
from predictor.config.analysis_config import AnalysisConfig
from predictor.engines.engine import Engine
from predictor.engines.variants import Variants
from predictor.errors import InputError
from predictor.settings import Settings
from predictor.sharing import open_variants
from predictor.tensors import specs, values
from predictor.tensors.binding import DeviceArray, on_host
from predictor.tensors.handles import InputTensor, OutputTensor, Tensor, joined_with_lod
from predictor.tensors.pinned import PinnedCopies
from predictor.tensors.specs import ModelMetadata, TensorSpec
from predictor.tensors.state import Run, State

Inputs = Mapping[str, Any] | Sequence[Any]


class ONNXRuntimePredictor:
    """Runs one model. Threads and tasks may share it: those that overlap each get their own inputs and results."""

    def __init__(self, config: AnalysisConfig) -> None:
        if not isinstance(config, AnalysisConfig):
            raise TypeError(f"Expected an AnalysisConfig, not {type(config).__name__}. Use AnalysisConfig(path).")
        self.__setstate__(config.resolved_settings())

    def _attach(self, variants: Variants, settings: Settings) -> None:
        self._variants: Variants | None = variants
        engine = variants.engine
        self.settings = settings
        self._required = [spec.name for spec in engine.inputs if spec.required]
        self._state = State([spec.name for spec in engine.inputs], self._required)
        self._running: list[Cancellation] = []
        self._spare: list[Cancellation] = []  # Making one takes longer than a tiny model's run.
        self._handles: dict[tuple[str, str], Tensor] = {}
        self._is_on_device = engine.device.kind != "cpu"
        self._pinned = {spec.name: PinnedCopies(engine.device.index) for spec in engine.inputs if self._is_on_device}
        self.backend = engine.backend
        self.inputs: Sequence[TensorSpec] = tuple(engine.inputs)
        self.outputs: Sequence[TensorSpec] = tuple(engine.outputs)

    @property
    def engine(self) -> Engine:
        return self._open_variants().engine

    @property
    def report(self) -> ConversionReport | None:
        """How the model converted and what was compared; None for an ONNX model."""
        return self.engine.report

    def get_model_metadata(self) -> ModelMetadata:
        return self.engine.metadata

    def get_input_names(self) -> list[str]:
        return list(self._required)

    def get_output_names(self) -> list[str]:
        return [spec.name for spec in self.outputs]

    def get_input_count(self) -> int:
        return len(self._required)

    def get_output_count(self) -> int:
        return len(self.outputs)

    def get_input_tensor_shape(self) -> dict[str, list[int]]:
        """With -1 for free sizes, as in Paddle. `inputs` has their symbolic names."""
        return {spec.name: spec.paddle_shape for spec in self.inputs}

    def get_output_tensor_shape(self) -> dict[str, list[int]]:
        return {spec.name: spec.paddle_shape for spec in self.outputs}

    def get_input_types(self) -> dict[str, np.dtype | None]:
        return {spec.name: spec.dtype for spec in self.inputs}

    def get_output_types(self) -> dict[str, np.dtype | None]:
        return {spec.name: spec.dtype for spec in self.outputs}

    def get_input_handle(self, name: str) -> Tensor:
        if ("input", name) not in self._handles:
            spec = self.inputs[specs.find(self.inputs, name, "input")]
            copy = self._pinned[spec.name].copy if self._is_on_device else np.ndarray.copy
            self._handles["input", name] = InputTensor(spec, self._state, copy)
        return self._handles["input", name]

    def get_output_handle(self, name: str) -> Tensor:
        if ("output", name) not in self._handles:
            index = specs.find(self.outputs, name, "output")
            self._handles["output", name] = OutputTensor(self.outputs[index], self._state, index)
        return self._handles["output", name]

    def zero_copy_run(self, *, timeout: float | None = None, cancellation: Cancellation | None = None) -> None:
        """Runs on what the input handles hold, and leaves the results in the output handles."""
        run, feeds = self._begin_run()
        outputs = None
        try:
            outputs = self._execute(feeds, None, timeout, cancellation)
        finally:
            self._state.end_run(run, outputs)

    @overload
    def run(self, *, timeout: float | None = None, cancellation: Cancellation | None = None) -> None: ...

    @overload
    def run(
        self,
        inputs: Inputs,
        outputs: Sequence[str] | None = None,
        *,
        timeout: float | None = None,
        cancellation: Cancellation | None = None,
    ) -> list[Any]: ...

    def run(
        self,
        inputs: Inputs | None = None,
        outputs: Sequence[str] | None = None,
        *,
        timeout: float | None = None,
        cancellation: Cancellation | None = None,
    ) -> list[Any] | None:
        """Without arguments, `zero_copy_run`. With a dict or list of inputs, returns arrays and touches no handle."""
        if inputs is None and outputs is None:
            self.zero_copy_run(timeout=timeout, cancellation=cancellation)
            return None
        given = self._by_name(inputs)
        feeds = {name: self._checked(name, data) for name, data in given.items()}
        wanted = None if outputs is None else self._positions(outputs)
        distinct = wanted and list(dict.fromkeys(wanted))
        results = self._execute(feeds, distinct, timeout, cancellation)
        if wanted and distinct:
            results = [results[distinct.index(index)] for index in wanted]
        if self._is_on_device and not any(isinstance(feed, DeviceArray) for feed in feeds.values()):
            results = list(map(on_host, results))
        if any(map(values.is_paddle_tensor, given.values())):
            paddle = sys.modules["paddle"]
            return [paddle.from_dlpack(x) if isinstance(x, DeviceArray) else paddle.to_tensor(x) for x in results]
        return results

    async def run_async(
        self, inputs: Inputs | None = None, outputs: Sequence[str] | None = None, *, timeout: float | None = None
    ) -> list[Any] | None:
        """`run` in the event loop's executor. Cancelling the task stops the run."""
        import asyncio

        work: Callable[..., list[Any]] = self.run
        cancellation, run, results = Cancellation(), None, None
        if inputs is None:  # Taken now: by the time the executor gets to it, another task may have fed.
            run, inputs = self._begin_run()
        try:
            results = await asyncio.to_thread(work, inputs, outputs, timeout=timeout, cancellation=cancellation)
        except asyncio.CancelledError:
            cancellation.cancel()
            raise
        finally:
            if run:
                self._state.end_run(run, results if outputs is None else None)
        return results

    def cancel(self) -> None:
        """Stops this predictor's runs in progress, in every thread. Later runs and its clones are not affected."""
        for running in self._running.copy():
            running.cancel()

    def clone(self) -> ONNXRuntimePredictor:
        """A predictor with tensors of its own, on the same session. It may outlive this one."""
        clone = object.__new__(type(self))
        clone._attach(self._open_variants(), self.settings)
        return clone

    def try_shrink_memory(self, budget_mb: float | None = None) -> int:
        """Returns working memory to the operating system if there is more than the budget; says how many bytes."""
        for copies in self._pinned.values():
            copies.release()
        return self.engine.shrink(None if budget_mb is None else int(budget_mb * 2**20), self._state.evacuate)

    def clear_intermediate_tensor(self) -> None:
        """Intermediate tensors never outlive their run."""

    def end_profiling(self) -> str:
        """Writes the trace that `enable_profile` asked for, and returns its path."""
        return self._open_variants().end_profiling()

    def register_input_hook(self, hook: Callable[..., None]) -> None:
        raise NotImplementedError("Only Paddle has operator hooks. Use `paddle-ort check` or `bench --profile`.")

    register_output_hook = register_input_hook

    def close(self) -> None:
        """Drops the tensors, and the session with its last clone. Arrays already handed out stay valid."""
        self._state.close()
        self._variants = None
        for copies in self._pinned.values():
            copies.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __copy__(self) -> ONNXRuntimePredictor:
        return self.clone()

    def __deepcopy__(self, memo: object) -> ONNXRuntimePredictor:
        return self.clone()

    def __getstate__(self) -> Settings:
        """A pickle holds the settings; loading it opens the model again."""
        self._state.check_open()
        return self.settings

    def __setstate__(self, settings: Settings) -> None:
        self._attach(open_variants(settings), settings)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(f"{s.name}: {s}" for s in group) for group in (self.inputs, self.outputs))
        return f"<ONNXRuntimePredictor on {self.backend}: ({inputs}) -> ({outputs})>"

    def _open_variants(self) -> Variants:
        variants = self._variants
        self._state.check_open()
        assert variants is not None
        return variants

    def _begin_run(self) -> tuple[Run, dict[str, Any]]:
        run, fed = self._state.begin_run()
        return run, fed if len(fed) == len(self._required) else joined_with_lod(fed)

    def _execute(
        self,
        feeds: dict[str, Any],
        wanted: Sequence[int] | None,
        timeout: float | None,
        cancellation: Cancellation | None,
    ) -> list[Any]:
        variants = self._variants or self._open_variants()
        # A timer may fire just after its run, so a timed run shares its token with no later one.
        is_borrowed = cancellation is None and timeout is None
        cancellation = cancellation or (self._borrow() if is_borrowed else Cancellation())
        self._running.append(cancellation)
        try:
            if timeout is None:
                return variants.run(feeds, wanted, cancellation)
            with cancellation.after(timeout):
                return variants.run(feeds, wanted, cancellation)
        finally:
            self._running.remove(cancellation)
            if is_borrowed:
                self._spare.append(cancellation)

    def _borrow(self) -> Cancellation:
        try:
            spare = self._spare.pop()
        except IndexError:
            return Cancellation()
        return Cancellation() if spare.reason else spare

    def _by_name(self, inputs: Inputs | None) -> Mapping[str, Any]:
        if isinstance(inputs, list | tuple):
            if len(inputs) != len(self._required):
                raise InputError(f"Expected {len(self._required)} inputs, {self._required}, but got {len(inputs)}.")
            return dict(zip(self._required, inputs))
        if not isinstance(inputs, Mapping):
            raise TypeError(f"run takes a dict or list of the inputs {self._required}, not {type(inputs).__name__}.")
        if missing := [name for name in self._required if name not in inputs]:
            raise InputError(f"Inputs {missing} are missing; given {list(inputs)}, expected {self._required}.")
        return inputs

    def _checked(self, name: str, data: Any) -> Any:
        return self.get_input_handle(name)._checked(data)

    def _positions(self, outputs: Sequence[str]) -> list[int]:
        if isinstance(outputs, str) or not outputs:
            raise InputError(f"outputs must be a list of some of {self.get_output_names()}, not {outputs!r}.")
        return [specs.find(self.outputs, name, "output") for name in outputs]


def create_predictor(config: AnalysisConfig) -> ONNXRuntimePredictor:
    return ONNXRuntimePredictor(config)
