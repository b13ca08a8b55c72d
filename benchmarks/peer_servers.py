"""python -m benchmarks.peer_servers fastapi|litserve MODEL PORT: the servers that users would otherwise write."""

from __future__ import annotations

import json
import sys
import threading
from typing import Any

import litserve
import numpy as np
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool

PATH = "/v2/models/m/infer"


def around_paddle(folder: str, port: int) -> None:
    """The same binary wire format as ours, on Paddle's fastest setting, with the lock that it needs."""
    from predictor.timing import runner

    model = runner.paddle(f"{folder}/inference.pdmodel", 2, f"{folder}/inference.pdiparams", onednn=True)
    app, lock = FastAPI(), threading.Lock()

    def run(feeds: dict[str, np.ndarray]) -> np.ndarray:
        with lock:
            return model.run(feeds)[0]

    @app.post(PATH)
    async def infer(request: Request) -> Response:
        body, length = await request.body(), int(request.headers["inference-header-content-length"])
        (tensor,) = json.loads(body[:length])["inputs"]
        result = await run_in_threadpool(
            run, {tensor["name"]: np.frombuffer(body[length:], "f").reshape(tensor["shape"])}
        )
        output = {
            "name": "y",
            "datatype": "FP32",
            "shape": result.shape,
            "parameters": {"binary_data_size": result.nbytes},
        }
        header = json.dumps({"model_name": "m", "outputs": [output]}).encode()
        return Response(header + result.tobytes(), headers={"inference-header-content-length": str(len(header))})

    uvicorn.run(app, host="127.0.0.1", port=port, log_level="error")


class OnnxApi(litserve.LitAPI):
    def __init__(self, model: str) -> None:
        super().__init__(api_path=PATH)
        self._model = model

    def setup(self, device: str) -> None:
        from benchmarks.peers import OnnxRuntime

        self._session = OnnxRuntime(self._model, 1)

    def predict(self, request: dict[str, Any]) -> dict[str, Any]:
        feeds = {item["name"]: np.float32(item["data"]).reshape(item["shape"]) for item in request["inputs"]}
        (result,) = self._session.run(feeds)
        return {"outputs": [{"name": "y", "datatype": "FP32", "shape": result.shape, "data": result.ravel().tolist()}]}


if __name__ == "__main__":
    kind, path, number = sys.argv[1:]
    if kind == "fastapi":
        around_paddle(path, int(number))
    else:
        server = litserve.LitServer(OnnxApi(path), accelerator="cpu")
        server.run("127.0.0.1", int(number), log_level="error", generate_client_file=False)
