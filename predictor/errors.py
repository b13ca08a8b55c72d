"""The exceptions and warnings that predictors raise."""

from __future__ import annotations


class InputError(ValueError):
    """An input has the wrong name, type or shape, or was never fed."""


class RunError(RuntimeError):
    """A run failed, or a result was asked for that no run has made. The predictor stays usable."""


class RunCancelledError(RunError):
    """The run was cancelled."""


class RunTimeoutError(RunError, TimeoutError):
    """The run passed its time limit."""


class OutOfMemoryError(RunError):
    """The device has no room for the run."""


class DeviceError(RuntimeError):
    """The device that was asked for cannot be used."""


class FallbackWarning(UserWarning):
    """The model runs on native Paddle, not on ONNX Runtime."""
