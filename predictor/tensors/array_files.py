"""Model inputs and outputs as .npy and .npz files."""

from __future__ import annotations

import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from converters.atomic_files import writing
from converters.lod import lod_of, with_lod
from converters.options import Feeds
from converters.sources.files import PathLike, Source
from predictor.errors import InputError
from predictor.tensors import specs
from predictor.tensors.recordings import recordings_in
from predictor.tensors.specs import TensorSpec

_LOD_LEVEL = re.compile(r"(.+)\.lod(\d+)")  # In an .npz file, beside the array that it belongs to.


def read_samples(paths: Sequence[PathLike], source: Source, inputs: Sequence[TensorSpec]) -> list[Feeds]:
    """One set of inputs for each of the `sample_files`."""
    return [read_inputs([file], inputs) for file in sample_files(paths, source)]


def sample_files(paths: Sequence[PathLike], source: Source) -> list[str]:
    """Each path is a file, a folder of .npz or .npy files, or a recorded folder, which gives those of `source`."""
    files: list[str] = []
    for path in paths:
        folder = Path(path).expanduser()
        files += map(str, _files_in(folder, source)) if folder.is_dir() else [str(path)]
    return files


def read_inputs(arguments: Sequence[str], inputs: Sequence[TensorSpec]) -> Feeds:
    """Each argument is NAME=FILE.npy, a .npy file for the next input, or an .npz file with the inputs' names."""
    named: list[tuple[str, np.ndarray]] = []
    unnamed: list[np.ndarray] = []
    for argument in arguments:
        name, _, rest = argument.partition("=")
        name, path = (name, rest) if rest and not Path(argument).exists() else ("", argument)
        arrays = _with_their_lod(_read(Path(path).expanduser()), path, inputs)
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
    """Like np.savez, but atomic, and for any names and for LoD."""
    with writing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, array in plain_arrays(arrays).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def plain_arrays(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """As a file holds them."""
    plain = {}
    for name, array in arrays.items():
        plain[name] = np.asarray(array, str if array.dtype == object else None)
        plain |= {f"{name}.lod{index}": np.array(level, np.int64) for index, level in enumerate(lod_of(array))}
    return plain


def _files_in(folder: Path, source: Source) -> list[Path]:
    if files := sorted(path for path in folder.iterdir() if path.match("[!.]*.[nN][pP][yzYZ]")):
        return files
    if not (recordings := recordings_in(folder)):
        raise InputError(f"{folder} holds no .npz or .npy files. `paddle-ort exec --record` makes them.")
    digest = source.digest()
    if own := [item.folder for item in recordings if item.digest == digest]:
        return _files_in(own[0], source)
    listing = "".join(f"\n  {item.folder}" for item in recordings)
    raise InputError(f"{folder} has no inputs of {source.name}. Record it, or give one of these folders:{listing}")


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


def _with_their_lod(arrays: Feeds, path: str, inputs: Sequence[TensorSpec]) -> Feeds:
    joined, levels = {}, {}
    for key, array in arrays.items():
        if (level := _LOD_LEVEL.fullmatch(key)) and all(spec.name != key for spec in inputs):
            levels[level[1], int(level[2])] = array
        else:
            joined[key] = array
    for (name, index), offsets in sorted(levels.items()):
        if name not in joined:
            raise InputError(f"{path} has {name}.lod{index}, but no array {name!r} for that LoD.")
        if index != len(lod := lod_of(joined[name])):
            raise InputError(f"{path} has {name}.lod{index}, but no {name}.lod{len(lod)}.")
        if offsets.ndim != 1 or offsets.dtype.kind not in "iu":
            raise InputError(f"{name}.lod{index} in {path} must be a list of whole numbers, such as [0, 2, 5].")
        joined[name] = with_lod(joined[name], [*lod, offsets.tolist()])
    return joined


def _cast(array: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """NumPy's default float64 and int64 are how most files get saved. Integers for floats may be a raw image."""
    lod, array = lod_of(array), np.asarray(array)
    if array.dtype.kind == "S" and spec.dtype == np.object_:
        array = np.strings.decode(array, "utf-8")
    elif array.dtype == "V2" and spec.dtype is not None and spec.dtype.name == "bfloat16":  # As NumPy saves it.
        array = array.view(spec.dtype)
    elif spec.dtype is not None and array.dtype != spec.dtype:
        both_floats = array.dtype.kind == spec.dtype.kind == "f"
        both_whole = array.dtype.kind in "biu" and spec.dtype.kind in "biu"
        if both_floats or (both_whole and np.array_equal(array.astype(spec.dtype), array)):
            array = array.astype(spec.dtype)
    return with_lod(spec.accept(array), lod)
