"""What each operator asks of its operands at run time, whichever route converts it: one module for each family.

A check belongs here where Paddle raises, crashes or reads outside its buffers, and ONNX Runtime might answer or crash.
Every provider works out shapes on the host, so sizes that an ONNX operator itself rejects need none. An index always
needs one: CUDA's kernels cannot raise.
"""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
