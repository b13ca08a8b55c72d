"""Models on the Hugging Face Hub: hf://OWNER/NAME[@REVISION][/PATH]."""

from __future__ import annotations

import re
from pathlib import Path, PurePosixPath

from converters.errors import ModelError, ModelNotFoundError

_PADDLE_FILES = ("*.json", "*.pdmodel", "*.pdiparams", "__model__", "__params__")


def download(address: str) -> Path:
    """Fetches only the files of the model that the address names; returns its local path."""
    try:
        from huggingface_hub import parse_hf_uri, snapshot_download
    except ImportError:
        raise ModelError(f"{address} needs a recent huggingface_hub. Install paddle-ort's `hub` extra.") from None
    misread = ModelNotFoundError(f"{address} is not a hub address. Write hf://OWNER/NAME[@REVISION][/PATH].")
    try:
        # pathlib collapses the two slashes, and on Windows turns them round.
        uri = parse_hf_uri(re.sub("^hf:/+", "hf://", address.replace("\\", "/")))
    except ValueError:
        raise misread from None
    inner = PurePosixPath(uri.path_in_repo)
    if ".." in inner.parts:
        raise misread

    def fetch(*patterns: str) -> Path:
        try:
            return Path(
                snapshot_download(uri.id, repo_type=uri.type, revision=uri.revision, allow_patterns=[*patterns])
            )
        except Exception as error:  # Its errors come from three libraries and share no base class.
            raise ModelNotFoundError(f"Cannot download {address}: {' '.join(str(error).split())}") from None

    if inner.suffix in (".onnx", ".json", ".pdmodel", ".pdiparams"):
        return fetch(f"{inner}*" if inner.suffix == ".onnx" else f"{inner.with_suffix('')}.*") / inner
    folder = fetch(*(str(inner / pattern) for pattern in _PADDLE_FILES)) / inner
    if any(folder.rglob("*.pdiparams")) or any(folder.rglob("__model__")):
        return folder
    # Repositories hold one ONNX model in many precisions; by convention, this is the original.
    usual = [inner / "model.onnx", inner / "onnx" / "model.onnx", inner / "inference.onnx"]
    root = fetch(*(f"{path}*" for path in usual))
    return (
        next((root / path for path in usual if (root / path).exists()), None) or fetch(str(inner / "*.onnx*")) / inner
    )
