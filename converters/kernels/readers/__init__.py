"""Reads ONNX nodes as layers or views: one module for each family."""

from converters.kernels.readers import attention, elementwise, matrices, rearranging, reductions, resizing
from converters.kernels.readers.registry import READERS

__all__ = ["READERS", "attention", "elementwise", "matrices", "rearranging", "reductions", "resizing"]
