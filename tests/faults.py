"""Plants faults in conversions that run in this process."""

from unittest import mock

from converters import repairs
from converters.lowerings.registry import VOUCHED


def without_lowering(operator):
    """paddle2onnx converts every use of the operator."""
    return mock.patch.dict(VOUCHED, {operator: lambda op: True})


def without_repair(name):
    return mock.patch.object(repairs, "REPAIRS", [step for step in repairs.REPAIRS if step.__name__ != name])
