"""What a caller may ask of a conversion."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

# portable: standard ONNX for any runtime. cpu: laid out for this processor in ONNX Runtime. gpu: for CUDA.
Target = Literal["portable", "cpu", "gpu"]
Feeds = dict[str, np.ndarray]


@dataclass(frozen=True)
class CustomNode:
    """A lowering to one node of an ONNX Runtime custom-operator library.

    The node gets the Paddle operator's operands in order, and the attributes named in `attributes`.
    """

    op_type: str
    domain: str
    attributes: tuple[str, ...] = ()

    def __call__(self, g: Any, *operands: Any, op: Any) -> tuple[Any, ...]:
        attrs = {name: op.attrs[name] for name in self.attributes}
        return tuple(g.emit(self.op_type, *operands, outputs=len(op.results), domain=self.domain, **attrs))


@dataclass
class ConversionOptions:
    target: Target = "portable"
    rewrite: bool = True
    half: bool = False
    half_io: bool = False
    float32_ops: tuple[str, ...] = ()  # Paddle operators that `half` leaves alone.
    verify: bool = True
    samples: list[Feeds] = field(default_factory=list)
    # By operator name. None hands an operator to paddle2onnx even though we have a lowering for it.
    lowerings: Mapping[str, Callable[..., Any] | None] = field(default_factory=dict)
    skipped_steps: frozenset[str] = frozenset()  # Names of repairs and rewrites.
    ort_libraries: list[Path] = field(default_factory=list)
    paddle_libraries: list[Path] = field(default_factory=list)
    # The rest cannot change the result.
    use_cache: bool = True
    verbose: bool = False
    time_limit: float = 600.0
    interpreter: str | None = None
