"""Model inputs and outputs as .npy and .npz files, and made-up inputs for timing."""

from __future__ import annotations

import tempfile
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from converters.options import Feeds
from predictor import specs
from predictor.errors import InputError
from predictor.specs import TensorSpec

_IMAGE_SIZE = 320
_LENGTH = 128


def read_inputs(arguments: Sequence[str], inputs: Sequence[TensorSpec]) -> Feeds:
    """Each argument is NAME=FILE.npy, a .npy file for the next input, or an .npz file with the inputs' names."""
    named: list[tuple[str, np.ndarray]] = []
    unnamed: list[np.ndarray] = []
    for argument in arguments:
        name, _, rest = argument.partition("=")
        name, path = (name, rest) if rest and not Path(argument).exists() else ("", argument)
        arrays = _read(Path(path).expanduser())
        if name and len(arrays) != 1:
            raise InputError(f"{path} holds {len(arrays)} arrays, so it cannot be the one input {name!r}.")
        for key, array in arrays.items():
            key = name or key
            is_positional = key.rstrip("0123456789") in ("", "arr_") and all(spec.name != key for spec in inputs)
            if is_positional:
                unnamed.append(array)
            else:
                named.append((key, array))
    if len(dict(named)) < len(named):
        raise InputError(f"An input is given twice among {[name for name, _ in named]}.")
    waiting = [spec.name for spec in inputs if spec.required and spec.name not in dict(named)]
    feeds = {
        name: _cast(array, inputs[specs.find(inputs, name, "input")])
        for name, array in [*named, *zip(waiting, unnamed)]
    }
    if len(unnamed) != len(waiting):
        given = len(named) + len(unnamed)
        raise InputError(f"The model's inputs are {[spec.name for spec in inputs]}, but the files hold {given} arrays.")
    return feeds


def save_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Like np.savez, but atomic, and for any names."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".paddle-ort-") as folder:
        with zipfile.ZipFile(Path(folder, "arrays"), "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array.astype(str) if array.dtype == object else array, allow_pickle=False)
        Path(folder, "arrays").replace(path)


def made_up_inputs(inputs: Sequence[TensorSpec], shapes: Mapping[str, Sequence[int]], seed: int = 0) -> Feeds:
    """Random floats and ones for integers. A free size not in `shapes` is 1 for a batch, else of a usual magnitude."""
    rng = np.random.default_rng(seed)
    for name, shape in shapes.items():
        inputs[specs.find(inputs, name, "input")].check_shape(shape)
    batch = next((shape[0] for shape in shapes.values() if len(shape)), 1)
    sizes = {spec.name: shapes.get(spec.name) or _usual_shape(spec, batch) for spec in inputs if spec.required}
    image = next((shape[2:] for shape in sizes.values() if len(shape) == 4), None)
    feeds = {}
    for spec in (spec for spec in inputs if spec.required):
        if spec.dtype is None or spec.dtype.kind == "O":
            raise InputError(f"Cannot make up a value for {spec.name!r}, which is {spec}. Give input files.")
        if spec.name == "im_shape" and image:
            values = np.broadcast_to(image, sizes[spec.name])
        elif spec.dtype.kind in "biu" or spec.name == "scale_factor":
            values = np.ones(sizes[spec.name])
        else:
            values = rng.uniform(-1, 1, sizes[spec.name])
        feeds[spec.name] = np.array(values, spec.dtype)
    return feeds


def _usual_shape(spec: TensorSpec, batch: int) -> list[int]:
    rank = len(spec.paddle_shape)
    usual = [batch, 3, _IMAGE_SIZE, _IMAGE_SIZE] if rank == 4 else [batch, *[_LENGTH] * rank]
    return [guess if size < 0 else size for size, guess in zip(spec.paddle_shape, usual)]


def _read(path: Path) -> dict[str, np.ndarray]:
    try:
        # Mapped, so that a header which claims more than the file holds is refused rather than allocated.
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"": np.array(loaded)}
        with loaded:
            return {key: array for key, array in loaded.items() if isinstance(array, np.ndarray)}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error):
        raise InputError(
            f"{path} is not a whole .npy or .npz file of plain arrays. Write it with numpy.save."
        ) from None


def _cast(array: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """NumPy's default float64 and int64 are how most files get saved. Integers for floats may be a raw image."""
    if spec.dtype is not None and array.dtype != spec.dtype:
        both_floats = array.dtype.kind == spec.dtype.kind == "f"
        both_whole = array.dtype.kind in "biu" and spec.dtype.kind in "biu"
        if both_floats or (both_whole and np.array_equal(array.astype(spec.dtype), array)):
            array = array.astype(spec.dtype)
    return spec.accept(array)
