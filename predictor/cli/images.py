"""`run` on images."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from converters.atomic_files import writing
from predictor import InputError, RunError, pipelines
from predictor.cli.output import complain, counted, json_text, print_json, progress, say
from predictor.pipelines import results
from predictor.pipelines.image_files import find_images

if TYPE_CHECKING:
    from PIL.Image import Image


def run_on_images(
    model: str,
    arguments: Sequence[str],
    configure: pipelines.Configure,
    output: Path | None,
    drawing_folder: Path | None,
    as_json: bool,
) -> None:
    """A bad image is reported, and the rest still run."""
    if not arguments:
        raise InputError(f"Give the images, as in: paddle-ort run {model} photo.jpg more/")
    files = find_images(arguments, leave_out=drawing_folder)
    drawings = drawing_folder and _DrawingFolder(drawing_folder, files)
    with progress() as show:
        show("loading PaddleX")
        pipelines.require_extra(*["matplotlib"] if drawings else [])  # It finds the fonts.
        pipeline = pipelines.open_pipeline(model, configure)
    entries, status = [], 0
    for file in counted(files):
        entry: dict[str, Any] = {"file": file}
        try:
            result = pipeline.predict(file.read_bytes())
            entry["result"] = results.as_json(result)
            if not as_json:
                say("\n  ".join([str(file), *results.as_lines(entry["result"])]))
            if drawings:
                entry["drawings"] = drawings.save(file, result)
        except (InputError, RunError, OSError) as error:
            entry["error"] = str(error)
            complain("error", f"{file}: {error}")
            status = max(status, 1 if isinstance(error, RunError) else 2)
        if as_json or output:
            entries.append(entry)
    if output:
        with writing(output) as partial:
            partial.write_text(json_text({"images": entries}), "utf-8")
    if as_json:
        print_json({"images": entries})
    elif written := [str(path) for path in (output, drawing_folder) if path]:
        say(f"Wrote {' and '.join(written)}")
    raise typer.Exit(status)


class _DrawingFolder:
    """Mirrors the images' own folders and keeps their suffixes, so that no two drawings have one name."""

    def __init__(self, folder: Path, files: Sequence[Path]) -> None:
        if folder.exists() and not folder.is_dir():
            raise InputError(f"--draw takes a folder, and {folder} is a file.")
        self._folder = folder
        self._inputs = {file.resolve() for file in files}
        self._root = os.path.commonpath([file.parent.resolve() for file in files])

    def save(self, file: Path, result: results.Result) -> list[Path]:
        from predictor.pipelines.drawings import draw

        drawings: Mapping[str, Image] = draw(result)
        folder = self._folder / file.parent.resolve().relative_to(self._root)
        folder.mkdir(parents=True, exist_ok=True)
        paths = [folder / (f"{file.name}.{name}.png" if len(drawings) > 1 else f"{file.name}.png") for name in drawings]
        for path, drawing in zip(paths, drawings.values()):
            if path.resolve() in self._inputs:
                raise InputError(f"Its drawing would overwrite {path}, which is being read. Draw in another folder.")
            with writing(path) as partial:
                drawing.save(partial, compress_level=1)
        return paths
