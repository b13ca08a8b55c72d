"""The result of tuning, as a file."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from converters.atomic_files import writing
from converters.errors import ModelError
from converters.sources.files import PathLike

FORMAT = 1
PROVIDERS = ("cpu", "openvino", "cuda", "tensorrt")
PRECISIONS = ("fp32", "bf16", "fp16", "int8", "int8-dynamic")


@dataclass(frozen=True)
class Plan:
    """A JSON file. An int8 plan has its quantised graph beside it, so that no later release must remake it."""

    model_digest: str
    provider: str
    precision: str
    threads: int
    workers: int = 1
    conv_search: str = "auto"
    float_layers: list[str] = field(default_factory=list)
    measurements: list[dict[str, Any]] = field(default_factory=list, repr=False)
    graph: bytes = field(default=b"", repr=False)

    def save(self, path: PathLike) -> None:
        fields = {name: value for name, value in asdict(self).items() if name != "graph"}
        fields = {
            "format": FORMAT,
            "graph_sha256": (self.graph and hashlib.sha256(self.graph).hexdigest()) or None,
        } | fields
        with writing(Path(path)) as partial:
            partial.write_text(json.dumps(fields, indent=1))
            if self.graph:
                graph_path(partial).write_bytes(self.graph)

    @classmethod
    def load(cls, path: PathLike) -> Plan:
        try:
            fields = json.loads(Path(path).read_bytes())
            if fields.pop("format") > FORMAT:
                raise ModelError(f"{path} was written by a newer paddle-ort. Upgrade, or tune again.")
            expected = fields.pop("graph_sha256")
            fields |= {name: _count(name, fields[name]) for name in ("threads", "workers")}
            plan = cls(**fields, graph=graph_path(Path(path)).read_bytes() if expected else b"")
            if plan.provider not in PROVIDERS or plan.precision not in PRECISIONS:
                raise ValueError(f"there is no {plan.precision!r} on {plan.provider!r}")
        except ModelError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise ModelError(f"{path} is not a tuning plan: {cause}. Make one with `paddle-ort tune`.") from None
        if expected and hashlib.sha256(plan.graph).hexdigest() != expected:
            raise ModelError(f"{graph_path(Path(path))} is damaged, or is not this plan's graph. Tune again.")
        return plan


def graph_path(plan: Path) -> Path:
    return plan.with_name(f"{plan.name}.onnx")


def _count(name: str, value: Any) -> int:
    if not isinstance(value, int | float) or value < 1 or value % 1:
        raise ValueError(f"{name} must be a whole number above 0, not {value!r}")
    return int(value)
