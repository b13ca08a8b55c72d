"""What a conversion found."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Status = Literal["verified", "unverified", "mismatch", "skipped"]


@dataclass(frozen=True)
class Blocker:
    """An operator that stops the conversion."""

    operator: str
    location: str
    reason: str

    def __str__(self) -> str:
        return f"{self.operator} ({self.location}): {self.reason}"


@dataclass
class Verification:
    """How the final graph compared with native Paddle.

    `unverified` waits for real inputs that can show a fault; `skipped` will never be compared.
    """

    status: Status = "skipped"
    detail: str = ""
    compared: list[str] = field(default_factory=list)  # One line for each set of inputs.
    max_error: float = 0.0  # Relative to the largest value of the tensor.
    diverges_at: Blocker | None = None

    def __str__(self) -> str:
        lines = [f"{self.status}: {self.detail}", *(f"  compared {line}" for line in self.compared)]
        return "\n".join(lines + ([f"  first divergence: {self.diverges_at}"] if self.diverges_at else []))


@dataclass
class ConversionReport:
    """Truthy when the model converts and nothing showed it to differ from Paddle."""

    blockers: list[Blocker] = field(default_factory=list)
    failure: str = ""  # A cause that is no single operator's: a crash, a time limit.
    verification: Verification = field(default_factory=Verification)
    converted_by: dict[str, int] = field(default_factory=dict)  # Operators, for "paddle2onnx" and for "paddle-ort".
    rewrites: dict[str, int] = field(default_factory=dict)
    rewrite_failure: str = ""  # Why the graph has no rewrites, although they were wanted.
    int16_error: float | None = None  # Against float32, relative to the largest value of the tensor.
    float32_layers: list[str] = field(default_factory=list)  # Those that would break int16's bound.

    def drop_rewrites(self, reason: str) -> None:
        self.rewrite_failure = reason
        self.verification.detail += "; without rewrites, which did not pass"

    def about_int16(self) -> str:
        kept = f", with these layers in float32: {', '.join(self.float32_layers)}" if self.float32_layers else ""
        return f"is within {self.int16_error:.1e} of float32{kept}"

    def __bool__(self) -> bool:
        return not self.blockers and not self.failure and self.verification.status != "mismatch"

    def __str__(self) -> str:
        if self.failure:
            return f"The model does not convert to ONNX: {self.failure}"
        if not self.blockers:
            verdict = "converts to ONNX" if self else "converts to ONNX that gives a different answer from Paddle"
            shares = " and ".join(f"{count} by {converter}" for converter, count in self.converted_by.items())
            details = [f"operators converted: {shares}"] if shares else []
            details += [f"int16 {self.about_int16()}"] if self.int16_error is not None else []
            return "\n  ".join([f"The model {verdict}; {self.verification}", *details])
        places: dict[tuple[str, str], list[str]] = {}
        for blocker in self.blockers:
            places.setdefault((blocker.operator, blocker.reason), []).append(blocker.location)
        lines = [
            f"  {operator} ({where[0]}{f', and {len(where) - 1} more' if where[1:] else ''}): {reason}"
            for (operator, reason), where in places.items()
        ]
        return "\n".join(["The model does not convert to ONNX because of:", *lines])

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> ConversionReport:
        verification = Verification(**data["verification"])
        if divergence := data["verification"]["diverges_at"]:
            verification.diverges_at = Blocker(**divergence)
        parts: dict[str, Any] = {
            "blockers": [Blocker(**item) for item in data["blockers"]],
            "verification": verification,
        }
        return cls(**data | parts)
