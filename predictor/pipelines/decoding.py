"""From a request or a file's bytes to pixels. PaddleX gets only arrays, so nothing can make it open a path or URL."""

from __future__ import annotations

import base64
import contextlib
import io
import os
import re
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from predictor.errors import InputError

PIXELS_VARIABLE = "PADDLE_ORT_MAX_MEGAPIXELS"
_DEFAULT_MEGAPIXELS = 64
# Many models scale the short side up to a fixed length, which would make a thin strip enormous.
_MAX_ASPECT_RATIO = 200
# Pillow knows more, some of which it reads by starting other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM")
_DATA_URL = re.compile(r"\Adata:[\w/+.-]*;base64,")
_HOW_TO_SEND = 'Send an image file\'s bytes, or JSON such as {"image": "<the bytes in base64>"}.'


def pixel_limit() -> int:
    text = os.environ.get(PIXELS_VARIABLE) or str(_DEFAULT_MEGAPIXELS)
    with contextlib.suppress(ValueError, OverflowError):
        if (limit := int(float(text) * 1e6)) > 0:
            return limit
    raise ValueError(f"{PIXELS_VARIABLE} must be a positive number, not {text!r}.")


def image_bytes(request: Any) -> bytes:
    """The image in a request. `file` and `fileType` are what PaddleX's own clients send."""
    if isinstance(request, bytes | bytearray | memoryview):
        return bytes(request)
    if isinstance(request, dict):
        if unknown := sorted(request.keys() - {"image", "file", "fileType"}):
            raise InputError(f"The request has the unknown field {unknown[0][:40]!r}. {_HOW_TO_SEND}")
        request = request.get("image", request.get("file"))
    if not isinstance(request, str):
        raise InputError(f"The request holds no image. {_HOW_TO_SEND}")
    try:
        return base64.b64decode(_DATA_URL.sub("", request).replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        raise InputError(f"The image is not base64, and paths and URLs are never opened. {_HOW_TO_SEND}") from None


def decode(data: bytes, max_pixels: int) -> np.ndarray:
    """Upright, as a viewer shows it on white: height x width x 3 bytes, blue first, as PaddleX expects."""
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            _check_header(image, max_pixels)
            image.load()
            with contextlib.suppress(Exception):  # Cameras and editors write damaged EXIF beside sound pixels.
                ImageOps.exif_transpose(image, in_place=True)
            rgb = _as_rgb(image)
            return np.frombuffer(bytearray(rgb.tobytes("raw", "BGR")), np.uint8).reshape(rgb.height, rgb.width, 3)
    except (InputError, MemoryError):
        raise
    except UnidentifiedImageError:
        what = f"not a {', '.join(_FORMATS[:-1])} or {_FORMATS[-1]} file" if data else "empty"
        raise InputError(f"The image is {what}. Save it as JPEG or PNG.") from None
    except Image.DecompressionBombError as error:
        raise InputError(f"The image is too large: {error} Scale it down.") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise InputError(f"The image is cut short or damaged ({error}). Copy or save it again.") from None


def _check_header(image: Image.Image, max_pixels: int) -> None:
    width, height = image.size
    if width * height > max_pixels:
        raise InputError(
            f"The image is {width} x {height}, and the limit is {max_pixels / 1e6:g} megapixels. "
            f"Scale it down, or raise {PIXELS_VARIABLE}."
        )
    if max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
        raise InputError(
            f"The image is {width} x {height}: one side is over {_MAX_ASPECT_RATIO} times the other. Cut it into parts."
        )
    if image.format == "TIFF" and getattr(image, "is_animated", False):
        raise InputError("The TIFF file has several pages. Save each as an image of its own.")


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))  # Pillow would clip it to white.
    elif image.mode in ("I", "F"):
        raise InputError("The image has signed or 32-bit samples, with no agreed white. Save it with 8 or 16 bits.")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
