"""Ways to call a server: by hand, and through tritonclient."""

import http.client
import importlib
import json

import numpy as np


def call(server, path, body=None, headers=None, connection=None):
    connection = connection or http.client.HTTPConnection(server.http, timeout=60)
    data = json.dumps(body) if isinstance(body, dict | list) else body
    connection.request("GET" if body is None else "POST", path, data, headers or {})
    response = connection.getresponse()
    text = response.read()
    connection.close()
    return response.status, json.loads(text) if text[:1] in (b"{", b"[") else text.decode()


def request(**inputs):
    names = {"float32": "FP32", "int64": "INT64"}
    return {
        "inputs": [
            {"name": k, "datatype": names[x.dtype.name], "shape": x.shape, "data": x.ravel().tolist()}
            for k, x in inputs.items()
        ]
    }


def infer(server, model, **inputs):
    status, reply = call(server, f"/v2/models/{model}/infer", request(**inputs))
    return np.reshape(reply["outputs"][0]["data"], reply["outputs"][0]["shape"]) if status == 200 else status


class Client:
    def __init__(self, server, protocol, **options):
        self.api = importlib.import_module(f"tritonclient.{protocol}")
        self.raw = self.api.InferenceServerClient(getattr(server, protocol), **options)

    def infer(self, model, inputs, **options):
        from tritonclient.utils import np_to_triton_dtype

        tensors = [
            self.api.InferInput(k, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
            for k, x in inputs.items()
        ]
        return self.raw.infer(model, tensors, **options)

    def ask(self, method, *args):
        return getattr(self.raw, method)(*args, **({"as_json": True} if "grpc" in self.api.__name__ else {}))


def metric(server, name):
    return float(next(line for line in call(server, "/metrics")[1].splitlines() if line.startswith(name)).split()[-1])
