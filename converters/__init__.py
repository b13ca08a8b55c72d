"""Turns Paddle inference models into verified ONNX.

Importing this package is cheap. The modules that need Paddle, paddle2onnx or onnx load only in the worker process.
"""

import os

# ONNX Runtime reads this once, when it loads, and reports usage to Microsoft without it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
