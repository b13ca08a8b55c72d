"""Draws pages of text, for OCR benchmarks, tests and calibration."""

from __future__ import annotations

import random

from PIL import Image, ImageDraw, ImageFont

WORDS = [
    "invoice",
    "total",
    "amount",
    "harbour",
    "winter",
    "quality",
    "market",
    "number",
    "delivery",
    "address",
    "payment",
    "window",
    "garden",
    "silver",
    "journey",
    "weather",
    "kitchen",
    "library",
    "monday",
    "station",
    "product",
    "service",
    "balance",
    "receipt",
    "customer",
    "morning",
]


def draw_page(width: int, height: int, seed: int) -> Image.Image:
    """Lines of words and numbers, of varying size and length."""
    rng = random.Random(seed)
    page = Image.new("RGB", (width, height), (250, 248, 240))
    pen = ImageDraw.Draw(page)
    top = 24
    while top + (size := rng.randint(20, 34)) < height - 24:
        words = [rng.choice(WORDS).capitalize(), *rng.sample(WORDS, rng.randint(0, 5)), str(rng.randint(10, 99999))]
        font, left = ImageFont.load_default(size), rng.randint(20, 80)
        while len(words) > 1 and left + pen.textlength(" ".join(words), font) > width - 20:
            words.pop()
        pen.text((left, top), " ".join(words), (20, 20, 30), font)
        top += size + rng.randint(22, 40)
    return page
