"""JPEG pages to text with 8 clients, against `paddlex --serve` on Paddle's best setting. Both run on loopback.

python -m benchmarks.ocr_serving [--pages 16] [--turns 3] [--batch 6]
"""

from __future__ import annotations

import argparse
import base64
import contextlib
import http.client
import io
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks import models, reporting
from benchmarks.paddlex_folders import ocr_pipeline
from benchmarks.pages import draw_page
from predictor.settings.cores import default_threads

CLIENTS, PAGE_SIZE, WAIT_SECONDS = 8, (960, 1280), 300
_PLAIN, _ONEDNN = {"run_mode": "paddle"}, {"run_mode": "mkldnn"}
_ONEDNN_OLD_IR = _ONEDNN | {"enable_new_ir": False}
# For the detector and the recogniser. The first gives the reference text.
PADDLE_SETTINGS = {
    "plain": (_PLAIN, _PLAIN),
    "oneDNN": (_ONEDNN, _ONEDNN),
    "oneDNN for the recogniser": (_PLAIN, _ONEDNN),
    "oneDNN, old IR": (_ONEDNN_OLD_IR, _ONEDNN_OLD_IR),
}
Reader = Callable[[bytes], list[str]]  # From a page to its lines.


class ServerFailed(Exception):
    pass


def ask(port: int, path: str, body: bytes | None = None, kind: str = "application/json") -> bytes:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=WAIT_SECONDS)) as connection:
        connection.request("POST" if body else "GET", path, body, {"Content-Type": kind})
        response = connection.getresponse()
        if response.status != 200:
            raise ServerFailed(f"status {response.status}: {response.read()[:200]!r}")
        return response.read()


def is_ready(port: int, health: str) -> bool:
    try:
        ask(port, health)
    except (ServerFailed, OSError):
        return False
    return True


@contextlib.contextmanager
def serving(health: str, *arguments: str) -> Iterator[int]:
    """Runs `python -m ARGUMENTS` on a free port, and waits until the path `health` answers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = psutil.Popen(
        [sys.executable, "-m", *arguments, "--host", "127.0.0.1", "--port", str(port)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK": "True"},
    )
    try:
        deadline = time.monotonic() + WAIT_SECONDS
        while not is_ready(port, health):
            time.sleep(0.3)
            if server.poll() is not None or time.monotonic() > deadline:
                raise ServerFailed(f"{' '.join(arguments)} did not start")
        yield port
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in [*server.children(recursive=True), server]:
                member.kill()
        server.wait()


@contextlib.contextmanager
def our_server(pipeline: Path) -> Iterator[Reader]:
    with serving("/v2/health/ready", "predictor", "serve", f"ocr={pipeline}", "--grpc-port", "0") as port:
        yield lambda page: json.loads(ask(port, "/v2/models/ocr/infer", page, "image/jpeg"))["rec_texts"]


@contextlib.contextmanager
def paddlex_server(pipeline: Path, setting: str) -> Iterator[Reader]:
    """With a thread for each core, and without the drawings that it returns by default."""
    description = json.loads(pipeline.read_text("utf-8"))
    for module, options in zip(description["SubModules"].values(), PADDLE_SETTINGS[setting]):
        module["engine_config"] = options | {"cpu_threads": default_threads()}
    (file := pipeline.with_name("paddle.yaml")).write_text(json.dumps(description), "utf-8")
    with serving("/health", "paddlex", "--serve", "--pipeline", str(file), "--device", "cpu") as port:

        def read(page: bytes) -> list[str]:
            body = json.dumps({"file": base64.b64encode(page).decode(), "fileType": 1, "visualize": False}).encode()
            return json.loads(ask(port, "/ocr", body))["result"]["ocrResults"][0]["prunedResult"]["rec_texts"]

        yield read


def one_pass(read: Reader, pages: Sequence[bytes]) -> tuple[float, list[list[str]]]:
    """Pages per second, and their text. Each client sends its next page when it has the answer to the last."""
    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        texts = list(clients.map(read, pages))
    return len(pages) / (time.perf_counter() - start), texts


def try_settings(pipeline: Path, pages: Sequence[bytes]) -> dict[str, float]:
    """Pages per second, for each of Paddle's settings that works and gives the reference text."""
    rates, reference = {}, None
    for setting in PADDLE_SETTINGS:
        try:
            with paddlex_server(pipeline, setting) as read:
                read(pages[-1])
                rate, texts = one_pass(read, pages)
        except (ServerFailed, OSError) as error:
            print(f"Paddle, {setting}: fails ({error})")
            continue
        reference = reference or texts
        print(f"Paddle, {setting}: {rate:.2f} pages/s{'' if texts == reference else ', but other text'}")
        if texts == reference:
            rates[setting] = rate
    return rates


def jpeg(seed: int) -> bytes:
    draw_page(*PAGE_SIZE, seed).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", type=int, default=16, help="in each turn")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--batch", type=int, default=6, help="lines in each run of the recogniser, for both servers")
    options = parser.parse_args()
    pages = list(map(jpeg, range(options.pages)))
    with tempfile.TemporaryDirectory() as folder:
        pipeline = ocr_pipeline(Path(folder), models.folder_of("det"), models.folder_of("rec"), options.batch)
        rates = try_settings(pipeline, pages[:CLIENTS])
        best = max(rates, key=rates.__getitem__)
        with our_server(pipeline) as ours, paddlex_server(pipeline, best) as theirs:
            for read in (ours, theirs):
                one_pass(read, pages[-CLIENTS:])
            turns = [(one_pass(ours, pages), one_pass(theirs, pages)) for _ in range(options.turns)]
    our_rate, their_rate = (statistics.median(turn[side][0] for turn in turns) for side in (0, 1))
    same = [mine == other for (_, texts), (_, others) in turns for mine, other in zip(texts, others)]
    lines = sum(map(len, turns[0][0][1])) / len(pages)
    rows = [
        ("Pages", f"{PAGE_SIZE[0]} x {PAGE_SIZE[1]} JPEG, {lines:.0f} lines each, {CLIENTS} clients, PP-OCRv4 mobile"),
        (
            f"Against paddlex --serve ({best})",
            f"{our_rate / their_rate:.2f}x ({our_rate:.2f} against {their_rate:.2f} pages/s)",
        ),
        ("The same text", f"{sum(same)} of {len(same)} pages"),
    ]
    print(reporting.machine())
    print(reporting.markdown(["Measure", "Result"], rows))


if __name__ == "__main__":
    main()
