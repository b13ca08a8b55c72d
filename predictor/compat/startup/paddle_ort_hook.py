"""Makes `paddle.inference` ours, and loads the rest of Paddle only when a program reaches for it.

This runs before the user's script, so it imports only what the import system has loaded anyway.
"""

from __future__ import annotations

import _thread
import builtins
import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
_PACKAGES = ("predictor", "converters")
# Scripts have modules of their own by those names, so under `exec` ours load inside this package.
_PRIVATE = "_paddle_ort"


def environment(base: Mapping[str, str]) -> dict[str, str]:
    """What makes a new Python process install the hook."""
    path = [entry for entry in base.get("PYTHONPATH", "").split(os.pathsep) if entry and entry != _HERE]
    return {"PADDLE_ORT_EXEC": sys.prefix, "PYTHONPATH": os.pathsep.join([_HERE, *path])}


def install() -> None:
    """Makes `paddle.inference` ours, here and in the Python processes that this one starts."""
    if any(type(finder).__name__ == _Finder.__name__ for finder in sys.meta_path):
        return
    os.environ.update(environment(os.environ))
    sys.meta_path.insert(0, _Finder())
    if "paddle" in sys.modules:
        sys.modules["paddle.inference"] = _ours("predictor")
        _take_over(sys.modules["paddle"])


def paddle_version() -> str:
    import importlib.metadata

    for name in ("paddlepaddle", "paddlepaddle-gpu"):
        for distribution in importlib.metadata.distributions(name=name):
            return distribution.version
    return "3.3.1"  # The version whose API this is.


def _ours(name: str) -> Any:
    prefix = __name__.partition("predictor.")[0] if "predictor." in __name__ else f"{_PRIVATE}."
    return importlib.import_module(prefix + name)


def _gpus() -> int:
    return _ours("predictor.engines.gpu.driver").usable_devices()


# Clients ask Paddle whether there is a GPU to infer on, and a CPU build of Paddle would say no.
_CUDA_ANSWERS: dict[str, Callable[[], object]] = {
    "is_compiled_with_cuda": lambda: _gpus() > 0,
    "is_compiled_with_rocm": lambda: False,
    "get_device": lambda: "gpu:0" if _gpus() else "cpu",
}


class _Finder:
    def __init__(self) -> None:
        self._paddle: _LazyPaddle | None = None

    def find_spec(self, name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        top, _, rest = name.partition(".")
        if top == _PRIVATE:
            return _private_spec(name, path) if rest else _Existing(_private_package).spec(name)
        if top in _PACKAGES and "predictor." not in __name__:
            found = next(filter(None, (f.find_spec(name, path) for f in sys.meta_path if f is not self)), None)
            is_ours = found and found.origin and found.origin.startswith(os.path.join(_ROOT, top, ""))
            return _Existing(lambda: _ours(name)).spec(name, found) if is_ours else found
        if name == "paddle.inference":
            return _Existing(lambda: _ours("predictor")).spec(name)
        if name == "paddle":
            self._paddle = self._paddle if "paddle" in sys.modules else _LazyPaddle(PathFinder.find_spec(name))
            return self._paddle.spec if self._paddle else None
        if top == "paddle" and self._paddle and self._paddle.load() and name in sys.modules:
            module = sys.modules.pop(name)  # Loading Paddle loaded it; left there, it would be run a second time.
            return _Existing(lambda: module).spec(name)
        return None


class OtherEnvironment:
    """For an interpreter that `exec` reached but cannot serve: says so if it imports Paddle, and finds nothing."""

    _has_spoken = False

    def find_spec(self, name: str, path: Any = None, target: object = None) -> None:
        if name == "paddle" and not self._has_spoken:
            self._has_spoken = True
            sys.stderr.write(
                f"warning: paddle-ort is not active in {sys.executable}, since `exec` was run from "
                f"{os.environ.get('PADDLE_ORT_EXEC')}. Install it in the program's environment and run it there.\n"
            )


class _Existing:
    """A loader that hands out a module which was loaded some other way."""

    def __init__(self, get: Callable[[], ModuleType]) -> None:
        self._get = get

    def spec(self, name: str, like: ModuleSpec | None = None) -> ModuleSpec:
        spec = ModuleSpec(name, self, origin=like and like.origin)  # type: ignore[arg-type]
        spec.submodule_search_locations = like.submodule_search_locations if like else None
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = self._get()


def _private_package() -> ModuleType:
    package = importlib.util.module_from_spec(ModuleSpec(_PRIVATE, None, is_package=True))
    package.__path__.append(_ROOT)
    return package


def _private_spec(name: str, path: Any) -> ModuleSpec | None:
    spec = PathFinder.find_spec(name, path)
    if spec and spec.origin:
        spec.loader = _PrivateLoader(name, spec.origin)
    return spec


class _PrivateLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _private_import}
        super().exec_module(module)


def _private_import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
    is_ours = not level and name.partition(".")[0] in _PACKAGES
    return builtins.__import__(f"{_PRIVATE}.{name}" if is_ours else name, globals, locals, fromlist, level)


class _LazyPaddle:
    """The loader of a `paddle` module that answers a few questions itself, and becomes the real one for the rest."""

    def __init__(self, real: ModuleSpec | None) -> None:
        self._real = real
        self._lock = _thread.RLock()
        self._module: ModuleType | None = None
        self._wants_static = False
        self.spec = ModuleSpec("paddle", self, origin=real and real.origin, is_package=True)  # type: ignore[arg-type]
        if real:
            self.spec.submodule_search_locations, self.spec.has_location = real.submodule_search_locations, True

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        self._module = module
        cuda = _Part(self, "paddle.device.cuda", device_count=_gpus)
        self._stand_ins: dict[str, object] | None = _CUDA_ANSWERS | {
            "device": _Part(self, "paddle.device", cuda=cuda, **_CUDA_ANSWERS),
            "enable_static": self._enable_static,
        }
        vars(module)["__getattr__"] = self._attribute

    def load(self) -> bool:
        """True if this call, or one that it waited for, did the loading."""
        module = self._module
        if module is None:
            return False
        with self._lock:
            if vars(module).get("__getattr__") != self._attribute or self._stand_ins is None:
                return self._module is None
            if not self._real or not self._real.loader:
                raise ModuleNotFoundError("This program uses more of Paddle than its predictor. Install paddlepaddle.")
            stand_ins, self._stand_ins = self._stand_ins, None
            try:
                self._real.loader.exec_module(module)
            except BaseException:
                self._stand_ins = stand_ins
                raise
            module.__spec__, module.__loader__ = self._real, self._real.loader
            _take_over(module)
            if self._wants_static:
                module.enable_static()
            self._module = None
            return True

    def _enable_static(self) -> None:
        self._wants_static = True
        if self._module is None:
            sys.modules["paddle"].enable_static()

    def _attribute(self, name: str) -> Any:
        stand_ins = self._stand_ins or {}
        if name == "inference":
            return importlib.import_module("paddle.inference")
        if name == "__version__":
            return paddle_version()
        if name in stand_ins:
            return stand_ins[name]
        # Tools that inspect every module ask for dunder names, and must not load Paddle by that.
        if (name == "__all__" or not name.startswith("__")) and self.load():
            return getattr(sys.modules["paddle"], name)
        raise AttributeError(f"module 'paddle' has no attribute {name!r}")


class _Part:
    """Stands in for a submodule of Paddle until something other than its given attributes is needed."""

    def __init__(self, paddle: _LazyPaddle, name: str, **attributes: Any) -> None:
        vars(self).update(attributes, _paddle=paddle, _name=name)

    def __getattr__(self, name: str) -> Any:
        self._paddle.load()
        return getattr(sys.modules[self._name], name)


def _take_over(paddle: Any) -> None:
    paddle.inference = importlib.import_module("paddle.inference")
    answers = [(owner, *item) for owner in (paddle, paddle.device) for item in _CUDA_ANSWERS.items()]
    for owner, name, answer in [*answers, (paddle.device.cuda, "device_count", _gpus)]:
        setattr(owner, name, _for_clients(answer, getattr(owner, name)))


def _for_clients(answer: Callable[[], object], real: Callable[..., object]) -> Callable[..., object]:
    """Paddle's own code must go on hearing the truth about its own build."""

    def ask(*args: object) -> object:
        is_paddle = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] == "paddle"
        return real(*args) if is_paddle or args else answer()

    return ask
