"""A handler for the tests' server."""

import os
import sys
import threading
import time
from pathlib import Path

import numpy as np

from predictor import AnalysisConfig, InputError, create_predictor


class Sums:
    def __init__(self):
        config = AnalysisConfig(os.environ["DENSE"])
        config.set_cpu_math_library_num_threads(10)
        self.dense, self.counter = create_predictor(config), create_predictor(AnalysisConfig(os.environ["COUNTER"]))
        self.thread = threading.get_ident()

    def __call__(self, request):
        assert threading.get_ident() == self.thread
        if isinstance(request, bytes):
            if len(request) != 4:
                raise InputError("Send four bytes.")
            request = {"row": list(request)}
        if "row" in request:
            return {"sum": self.dense.run([np.float32([request["row"]])])[0].sum()}
        while "until" in request and not Path(request["until"]).exists():
            time.sleep(0.01)
        if "count" in request:
            self.counter.run([np.zeros((2, 4), "f"), np.array(request["count"])])
        if "exit" in request:
            sys.exit(f"a secret in {__file__}")
        session, threads = id(self.dense.engine.session), self.dense.settings.threads
        return {"handler": id(self), "session": session, "threads": threads, "nan": float("nan")}
