"""Prints the text on pages. It is written for Paddle, and knows nothing of paddle-ort; the Dockerfile ships it.

paddle-ort exec examples/read_text.py page.png ...
"""

import sys

from rapidocr_paddle import RapidOCR

engine = RapidOCR()
for page in sys.argv[1:]:
    lines, _ = engine(page)
    for _, text, _ in lines or ():
        print(text)
