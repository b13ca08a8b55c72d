"""The exceptions that conversion raises."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from converters.report import ConversionReport


class ModelError(ValueError):
    """The model's files are ambiguous, damaged or do not belong together. No engine may run them."""


class ModelNotFoundError(ModelError, FileNotFoundError):
    """There is no model at the given path."""


class ConversionError(RuntimeError):
    """A sound Paddle model cannot be turned into ONNX that gives Paddle's answer."""

    def __init__(self, message: str, report: ConversionReport | None = None) -> None:
        super().__init__(message)
        self.report = report


class Decline(Exception):
    """Raised by a lowering that cannot express one use of its operator. The message is the reason."""


class ChildDiedError(RuntimeError):
    """A child process crashed, or ran past its time limit, before it answered."""


class KernelsRefusedError(RuntimeError):
    """The system did not load a model's kernels."""


class CacheWarning(UserWarning):
    """The cache has an entry that cannot be used, or lacks one that cannot be made."""
