"""Other engines, in the form that predictor/timing/runner.py loads. Each is given its best documented settings."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

Feeds = dict[str, np.ndarray]


class OnnxRuntime:
    def __init__(
        self,
        model: str,
        threads: int,
        provider: str = "CPUExecutionProvider",
        provider_options: dict[str, Any] | None = None,
    ) -> None:
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        if provider != "CPUExecutionProvider":
            ort.preload_dlls()
        self._session = ort.InferenceSession(model, options, providers=[(provider, provider_options or {})])
        if provider not in self._session.get_providers():
            raise RuntimeError(f"{provider} is not available")
        self._names = [item.name for item in self._session.get_inputs()]

    def run(self, feeds: Feeds) -> list[np.ndarray]:
        return self._session.run(None, {name: feeds[name] for name in self._names})

    def clone(self) -> OnnxRuntime:
        return self


class OpenVino:
    def __init__(self, compiled: Any) -> None:
        self._compiled, self._request = compiled, compiled.create_infer_request()

    def run(self, feeds: Feeds) -> list[np.ndarray]:
        return list(self._request.infer(feeds, share_inputs=True).to_tuple())

    def clone(self) -> OpenVino:
        return OpenVino(self._compiled)


def import_openvino() -> Any:
    # Its converter package reports each import to Intel, and neither is needed to run a model.
    sys.modules["openvino.tools.ovc"] = sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino


def openvino(
    model: str, threads: int, shapes: dict[str, list[int]], streams: int = 1, precision: str = "f32"
) -> OpenVino:
    """`shapes` fixes the inputs' sizes, which lets it plan ahead."""
    core = import_openvino().Core()
    network = core.read_model(model)
    if shapes:
        network.reshape(shapes)
    streams = streams if threads == 1 else 1
    settings = {
        "INFERENCE_NUM_THREADS": threads * streams,
        "NUM_STREAMS": streams,
        "INFERENCE_PRECISION_HINT": precision,
    }
    return OpenVino(core.compile_model(network, "CPU", settings))
