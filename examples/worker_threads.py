"""A clone for each worker thread. Clones share the weights, so each costs a few kilobytes.

python examples/worker_threads.py MODEL
"""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from predictor import AnalysisConfig, create_predictor

config = AnalysisConfig(sys.argv[1])
config.set_cpu_math_library_num_threads(1)  # The workers fill the cores.
model = create_predictor(config)
worker = threading.local()


def start_worker() -> None:
    worker.model = model.clone()


def infer(request: int) -> list[int]:
    for name, shape in worker.model.get_input_tensor_shape().items():
        handle = worker.model.get_input_handle(name)
        handle.reshape([request, *(64 if size < 0 else size for size in shape[1:])])
        handle.numpy()[...] = np.random.random(handle.shape())
    worker.model.zero_copy_run()
    return worker.model.get_output_handle(model.get_output_names()[0]).shape()


with ThreadPoolExecutor(4, initializer=start_worker) as pool:
    print(*pool.map(infer, range(1, 9)), sep="\n")
