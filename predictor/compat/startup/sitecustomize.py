"""Runs as Python starts under `paddle-ort exec`, in the script's process and in those that it starts."""

import importlib.machinery
import importlib.util
import os
import sys

# Another environment's interpreter may have no ONNX Runtime, and the conversion worker needs the real Paddle.
if os.environ.get("PADDLE_ORT_EXEC") == sys.prefix:
    importlib.import_module("paddle_ort_hook").install()
elif "PADDLE_ORT_EXEC" in os.environ:
    sys.meta_path.insert(0, importlib.import_module("paddle_ort_hook").OtherEnvironment())

sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
_hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
if _hidden and _hidden.loader:
    sys.modules["sitecustomize"] = importlib.util.module_from_spec(_hidden)
    _hidden.loader.exec_module(sys.modules["sitecustomize"])
