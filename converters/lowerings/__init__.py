"""Our own ONNX for the operators that paddle2onnx lacks or gets wrong: one module for each family."""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    if _family.name != "__main__":
        importlib.import_module(f"{__name__}.{_family.name}")
