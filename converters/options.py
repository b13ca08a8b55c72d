"""What a caller may ask of a conversion."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

Feeds = dict[str, np.ndarray]
Device = Literal["cpu", "gpu"]
CPU_PRECISIONS = ("fp32", "int16", "int8")


@dataclass(frozen=True)
class Precisions:
    """Of the products in a CPU's kernels. A layer that would be no faster in its precision takes a wider one."""

    usual: str = "fp32"
    exceptions: Mapping[str, str] = field(default_factory=dict)  # By the layer's label.

    def of(self, label: str) -> str:
        return self.exceptions.get(label, self.usual)

    @property
    def forms(self) -> list[Precisions]:
        """Those that kernels are written for."""
        return list(map(Precisions, CPU_PRECISIONS)) if self == SWITCHABLE else [self]


FLOAT32, INT16 = Precisions(), Precisions("int16")
SWITCHABLE = Precisions("switchable")  # Every layer in every precision, for each run to choose from.


@dataclass(frozen=True)
class Target:
    """What a portable graph is specialised for."""

    device: Device
    instruction_set: str = ""  # Of our kernels, if it has any: a CPU's, or "cuda".
    precisions: Precisions = FLOAT32
    half: bool = False
    half_io: bool = False
    float32_ops: tuple[str, ...] = ()  # Paddle operators that `half` leaves alone.
    only_repairs: bool = False  # Of what CUDA's kernels get wrong. The graph is otherwise left as it is.

    @property
    def has_gpu_kernels(self) -> bool:
        return self.device == "gpu" and bool(self.instruction_set)

    def __str__(self) -> str:
        if self.only_repairs:
            return f"{self.device}, no rewrites"
        precision = "float16" if self.half else self.precisions.usual
        return (self.instruction_set or self.device) + ("" if precision == "fp32" else f", {precision}")


REPAIRED_FOR_CUDA = Target("gpu", only_repairs=True)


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
    rewrite: bool = True
    verify: bool = True
    samples: list[Feeds] = field(default_factory=list)
    free_sizes: bool = False  # Whether to ignore the sizes that the model declares for its inputs.
    lowerings: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # By operator name.
    ort_libraries: list[Path] = field(default_factory=list)
    paddle_libraries: list[Path] = field(default_factory=list)
    # The rest cannot change the result.
    use_cache: bool = True
    verbose: bool = False
    time_limit: float = 600.0
    interpreter: str | None = None
