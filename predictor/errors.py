"""The exceptions and warnings that predictors raise."""

from __future__ import annotations

import sys
import warnings

from converters.options import ConversionOptions
from converters.report import ConversionReport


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


class UncheckedWarning(UserWarning):
    """The model runs on ONNX Runtime, but cannot be compared with Paddle."""


class RewriteWarning(UserWarning):
    """The model runs without its rewrites, which did not pass verification."""


class BusyWarning(UserWarning):
    """Other work took the cores, so times that were measured mean little."""


def warn(message: str, category: type[Warning]) -> None:
    """Points at the user's own line."""
    level, frame = 2, sys._getframe(1)
    while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(f"{__package__}."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


def warn_of(report: ConversionReport, options: ConversionOptions) -> None:
    if report.verification.status == "skipped" and options.verify:
        warn(f"Running unchecked: {report.verification.detail}", UncheckedWarning)
    if report.rewrite_failure:
        warn(
            f"Running without rewrites or kernels, which is slower. They did not pass: {report.rewrite_failure}",
            RewriteWarning,
        )
