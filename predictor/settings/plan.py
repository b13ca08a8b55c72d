"""The result of tuning, as a file."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from converters.atomic_files import writing
from converters.errors import ModelError
from converters.options import FLOAT32, Precisions
from converters.sources.files import PathLike

FORMAT = 2
PROVIDERS = ("cpu", "cuda", "tensorrt")
PRECISIONS = ("fp32", "fp16", "int16", "int8")
_IN_FORMAT_2 = {"openvino": "cpu", "bf16": "int16", "int8-dynamic": "int8"}


@dataclass(frozen=True)
class Plan:
    """A JSON file. In int16 and int8, the layers that it does not list are in int16.

    An int8 plan that began in format 1 has a quantised `graph` beside it instead, which runs as it is.
    """

    model_digest: str
    provider: str
    precision: str
    threads: int
    workers: int = 1
    conv_search: str = "auto"
    float_layers: list[str] = field(default_factory=list)
    measurements: list[dict[str, Any]] = field(default_factory=list, repr=False)
    graph: bytes = field(default=b"", repr=False)
    int8_layers: list[str] = field(default_factory=list, repr=False)

    @property
    def cpu_precisions(self) -> Precisions:
        if self.graph or self.precision not in ("int16", "int8"):
            return FLOAT32
        return Precisions("int16", dict.fromkeys(self.int8_layers, "int8") | dict.fromkeys(self.float_layers, "fp32"))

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
            if (version := fields.pop("format")) > FORMAT:
                raise ModelError(f"{path} was written by a newer paddle-ort. Upgrade, or tune again.")
            if version == 1:
                fields |= {name: _IN_FORMAT_2.get(fields[name], fields[name]) for name in ("provider", "precision")}
            for name in ("float_layers", "int8_layers"):
                _require_names(name, fields.get(name, []))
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


def _require_names(name: str, value: Any) -> None:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise ValueError(f"{name} must be a list of layers' names")


def _count(name: str, value: Any) -> int:
    if not isinstance(value, int | float) or value < 1 or value % 1:
        raise ValueError(f"{name} must be a whole number above 0, not {value!r}")
    return int(value)
