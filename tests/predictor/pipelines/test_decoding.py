import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from predictor import InputError
from predictor.pipelines.decoding import PIXELS_VARIABLE, decode, image_bytes, pixel_limit

LIMIT = 10**6
# Flat blocks, which JPEG keeps well. Each row has its own colours, so any turn or mirror shows.
RGB = np.kron(
    np.uint8([[[250, 0, 0], [0, 250, 0], [0, 0, 250]], [[9, 9, 9], [200, 200, 0], [99, 99, 99]]]),
    np.ones((16, 16, 1), "B"),
)
GREY = RGB[..., 1]


def saved(image, kind, **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), kind, **({"quality": 98, "subsampling": 0} if kind == "JPEG" else {}), **options)
    return file.getvalue()


def assert_shows(data, rgb):
    pixels = decode(data, LIMIT)
    assert (pixels.dtype, pixels.flags.c_contiguous, pixels.flags.writeable) == (np.uint8, True, True)
    np.testing.assert_allclose(pixels[..., ::-1].astype(int), rgb, atol=3)


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        ("RGB", "JPEG", {}),
        ("RGB", "JPEG", {"progressive": True}),
        ("RGB", "JPEG", {"exif": b"Exif\0\0damaged"}),
        ("RGB", "PNG", {"exif": b"Exif\0\0damaged"}),
        ("RGB", "WEBP", {"lossless": True}),
        ("RGB", "BMP", {}),
        ("RGB", "GIF", {}),
        ("RGBA", "PNG", {}),
        ("CMYK", "JPEG", {}),
        ("CMYK", "TIFF", {}),
    ],
)
def test_colours_survive(mode, kind, options):
    assert_shows(saved(Image.fromarray(RGB).convert(mode), kind, **options), RGB)


def test_a_phone_jpeg_with_a_second_picture_gives_its_first():
    assert_shows(
        saved(RGB, "MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))], quality=98, subsampling=0), RGB
    )


@pytest.mark.parametrize(
    ("dtype", "kind"), [("u1", "JPEG"), ("u1", "PNG"), ("<u2", "PNG"), ("<u2", "TIFF"), (">u2", "TIFF"), ("<u2", "PPM")]
)
def test_grey_keeps_its_shades(dtype, kind):
    levels = GREY if dtype == "u1" else (GREY.astype(int) * 257).astype(dtype)
    assert_shows(saved(levels, kind), np.dstack([GREY] * 3))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, RGB[:, ::-1]), (3, RGB[::-1, ::-1]), (6, np.rot90(RGB)), (8, np.rot90(RGB, -1))],
    ids="2368",
)
def test_a_turned_photo_comes_upright(orientation, stored, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert_shows(saved(stored, kind, exif=exif), RGB)


def test_what_is_transparent_is_white():
    """Black text on nothing is black all over but for its alpha."""
    ink = np.where(GREY > 150, 255, 0).astype("B")
    on_white = np.dstack([255 - ink] * 3)
    assert_shows(saved(np.dstack([0 * RGB, ink]), "PNG"), on_white)
    assert_shows(saved(np.dstack([0 * ink, ink]), "PNG"), on_white)
    indexed = Image.fromarray(ink // 255)
    indexed.putpalette([0] * 6)
    assert_shows(saved(indexed, "PNG", transparency=0), on_white)


def claiming(width, height):
    """A PNG file with a header of that size."""
    data = saved(GREY, "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


NOISE = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
BAD = {
    "empty": (b"", "is empty"),
    "url": (b"http://127.0.0.1/photo.jpg", "not a JPEG"),
    "postscript": (saved(RGB, "EPS"), "not a JPEG"),
    "pdf": (b"%PDF-1.7\n", "not a JPEG"),
    **{f"half a {kind}": (saved(NOISE, kind)[:4000], "cut short") for kind in ("JPEG", "PNG", "BMP")},
    "large": (claiming(1001, 1000), "1001 x 1000, and the limit is 1 megapixels"),
    "enormous": (claiming(60000, 60000), "too large"),
    "thin": (claiming(1, 60000), "over 200 times"),
    "pages": (saved(RGB, "TIFF", save_all=True, append_images=[Image.fromarray(RGB)]), "several pages"),
    "floats": (saved(GREY.astype("f"), "TIFF"), "no agreed white"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_image_gets_its_cause(case):
    data, cause = BAD[case]
    with pytest.raises(InputError, match=cause):
        decode(data, LIMIT)


def test_the_pixel_limit_can_be_set(monkeypatch):
    monkeypatch.setenv(PIXELS_VARIABLE, "0.5")
    assert pixel_limit() == 500_000
    for text in ("many", "0", "inf", "nan"):
        monkeypatch.setenv(PIXELS_VARIABLE, text)
        with pytest.raises(ValueError, match="positive number"):
            pixel_limit()


def test_requests_hold_an_image_and_never_name_one(tmp_path):
    (tmp_path / "photo.png").write_bytes(data := saved(NOISE, "PNG"))
    text, wrapped = base64.b64encode(data).decode(), base64.encodebytes(data).decode()
    good = [data, text, {"image": wrapped}, {"file": text, "fileType": 1}, {"image": f"data:image/png;base64,{text}"}]
    assert [image_bytes(request) for request in good] == [data] * 5
    for request in (str(tmp_path / "photo.png"), {"file": "http://127.0.0.1/photo.png"}, {"image": "é"}):
        with pytest.raises(InputError, match="never opened"):
            image_bytes(request)
    for request in (None, 3, [text], {}, {"image": 3}):
        with pytest.raises(InputError, match="holds no image"):
            image_bytes(request)
    with pytest.raises(InputError, match="unknown field 'threshold'"):
        image_bytes({"image": text, "threshold": 0.5})
