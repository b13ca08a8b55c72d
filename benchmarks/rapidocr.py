"""rapidocr-paddle, unmodified, on Paddle and under `paddle-ort exec`, on pages of varying sizes with two threads.

python -m benchmarks.rapidocr
"""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import reporting
from benchmarks.pages import draw_page

SIZES = [(960, 720), (640, 480), (1240, 900), (800, 1100), (1024, 400), (720, 960), (1400, 1000), (560, 760)]
ROUNDS = 3
CLIENT = """
import json, re, sys, time
from rapidocr_paddle import RapidOCR
from paddle import inference

if sys.argv[1] == "no shrink":
    inference.Predictor.try_shrink_memory = lambda self: 0
engine = RapidOCR(cpu_math_library_num_threads=2)
start = time.perf_counter()
texts = [[line[1] for line in engine(page)[0]] for page in sys.argv[2:]]
seconds = time.perf_counter() - start
peak = int(re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0]) / 1024
print(json.dumps({"seconds": seconds, "peak": peak, "texts": texts}))
"""


def main() -> None:
    ours = ["-m", "predictor", "exec"]
    launchers = {"Paddle": [], "paddle-ort": ours, "int16": [*ours, "--precision", "int16"], "no shrink": ours}
    runs: dict[str, list[dict]] = {name: [] for name in launchers}
    with tempfile.TemporaryDirectory() as folder:
        pages = [Path(folder, f"{index}.png") for index in range(len(SIZES))]
        for seed, (page, size) in enumerate(zip(pages, SIZES)):
            draw_page(*size, seed).save(page)
        for _ in range(1 + ROUNDS):  # The first round fills the cache.
            for name, launcher in launchers.items():
                command = [sys.executable, *launcher, "-c", CLIENT, name, *map(str, pages)]
                runs[name].append(json.loads(subprocess.run(command, capture_output=True, check=True).stdout))
    seconds, peak = ({n: statistics.median(r[key] for r in runs[n][1:]) for n in runs} for key in ("seconds", "peak"))
    texts = runs["Paddle"][0]["texts"]

    def outcome(name: str) -> str:
        text = "the same" if all(run["texts"] == texts for run in runs[name]) else "DIFFERENT"
        return f"{seconds['Paddle'] / seconds[name]:.2f}x ({seconds[name]:.2f} s), with {text} text"

    rows = [
        ("Paddle", f"{seconds['Paddle']:.2f} s for {sum(map(len, texts))} lines on {len(SIZES)} pages"),
        ("float32", outcome("paddle-ort")),
        ("int16", outcome("int16")),
        (
            "Peak memory",
            f"{peak['paddle-ort'] / peak['Paddle']:.0%} ({peak['paddle-ort']:.0f} against {peak['Paddle']:.0f} MB)",
        ),
        ("Cost of its shrink after every call", f"{seconds['paddle-ort'] / seconds['no shrink'] - 1:.0%}"),
    ]
    print(reporting.machine())
    print(reporting.markdown(["Measure", "Result"], rows))


if __name__ == "__main__":
    main()
