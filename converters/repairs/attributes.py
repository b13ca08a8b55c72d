"""Repairs to the saved types of attributes."""

from __future__ import annotations

from converters.paddle_model.program import Program


def narrow_float_attributes(program: Program) -> None:
    """Paddle 3.3 saves many float attributes as f64. paddle2onnx asks for f32, and silently reads defaults."""
    for op in program.body.walk():
        if op.name == "full":  # The one whose value it reads as f64.
            continue
        for attr in op.tagged_attrs.values():
            for item in attr["D"] if attr["#"] == "0.a_array" else [attr]:
                if item["#"] == "0.a_f64":
                    item["#"] = "0.a_f32"
