"""RapidOCR in the Dockerfile's image against the same in this full install: text, speed, load times and size.

python -m benchmarks.container    (as root, on Linux)
"""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import reporting
from benchmarks.dockerfile import Image, log_lines
from benchmarks.pages import draw_page
from benchmarks.rapidocr import CLIENT, SIZES

ROUNDS = 5


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        image = Image(folder)
        (pages := folder / "pages").mkdir()
        for seed, size in enumerate(SIZES):
            draw_page(*size, seed).save(pages / f"{seed}.png")
        arguments = ["exec", "--log", "-c", CLIENT, "", *sorted(pages.iterdir())]
        full, shipped = [], []
        for _ in range(1 + ROUNDS):  # The first round fills the full install's cache.
            full.append(subprocess.run([sys.executable, "-m", "predictor", *arguments], capture_output=True, text=True))
            shipped.append(image.run([image.entrypoint[0], *arguments], {pages: pages}))
    if failed := [run.stderr for run in full + shipped if run.returncode]:
        sys.exit(failed[0])
    texts = json.loads(full[0].stdout)["texts"]

    def row(title: str, runs: list[subprocess.CompletedProcess[str]]) -> list[str]:
        results, logs = [json.loads(run.stdout) for run in runs], [log_lines(run.stderr) for run in runs]
        loads = [statistics.median(float(line["seconds"]) for line in model) for model in zip(*logs)]
        return [
            title,
            "the same" if all(result["texts"] == texts for result in results) else "DIFFERENT",
            f"{statistics.median(result['seconds'] for result in results):.2f}",
            ", ".join(f"{seconds:.2f}" for seconds in loads),
            ", ".join(sorted({f"{line['cache']} for {line['kernels']}" for log in logs for line in log})),
        ]

    rows = [row("Full", full[1:]), row("Runtime-only, another user, read-only", shipped[1:])]
    print(reporting.machine())
    print(reporting.markdown(["Install", "Text", f"{len(SIZES)} pages, s", "Loading each model, s", "Cache"], rows))
    print(f"The runtime-only install takes {image.runtime_bytes / 1e6:.0f} MB.")


if __name__ == "__main__":
    main()
