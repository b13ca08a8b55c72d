"""Repairs to the saved types of attributes."""

from __future__ import annotations

from converters.lowerings.registry import LOWERINGS
from converters.program import Program


def narrow_float_attributes(program: Program) -> None:
    """Paddle 3.3 saves many float attributes as f64. paddle2onnx asks for f32, and silently reads defaults."""
    for op in program.body.walk():
        if op.name in LOWERINGS:  # Ours read either, and `full` must stay f64.
            continue
        for attr in op.tagged_attrs.values():
            for item in attr["D"] if attr["#"] == "0.a_array" else [attr]:
                if item["#"] == "0.a_f64":
                    item["#"] = "0.a_f32"
