"""The server under load from this machine, over loopback. Every phase ends after a fixed time or count.

python -m benchmarks.serving
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import psutil
import uvloop

from benchmarks import models, reporting
from predictor import AnalysisConfig, create_predictor
from predictor.settings.cores import available_cores
from predictor.timing.runner import runs_per_second

SECONDS, MAX_REQUESTS, CLIENTS, TURNS = 2.0, 100_000, 8, 3
Exchange = tuple[bytes, np.ndarray]  # A request, and the right answer.


@dataclass
class Tally:
    latencies: list[float] = field(default_factory=list)
    statuses: collections.Counter[int] = field(default_factory=collections.Counter)
    wrong: int = 0
    seconds: float = 0.0

    @property
    def rate(self) -> float:
        return self.statuses[200] / self.seconds

    def milliseconds(self, percentile: float) -> float:
        return float(np.percentile(self.latencies, percentile)) * 1000


def request_for(x: np.ndarray, binary: bool) -> bytes:
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape}
    tensor |= {"parameters": {"binary_data_size": x.nbytes}} if binary else {"data": x.ravel().tolist()}
    header = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": binary}}).encode()
    body = header + x.tobytes() * binary
    lines = ["POST /v2/models/m/infer HTTP/1.1", "Host: localhost", "Content-Type: application/json"]
    lines += [f"Content-Length: {len(body)}", f"Inference-Header-Content-Length: {len(header)}", "", ""]
    return "\r\n".join(lines).encode() + body


async def call(stream: tuple[asyncio.StreamReader, asyncio.StreamWriter], exchange: Exchange, tally: Tally) -> None:
    (reader, writer), (request, answer), start = stream, exchange, time.perf_counter()
    writer.write(request)
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    body = await reader.readexactly(int(re.findall(rb"\ncontent-length: (\d+)", head)[0]))
    tally.statuses[status := int(head[9:12])] += 1
    if status == 200:
        tally.latencies.append(time.perf_counter() - start)
        is_binary = b"inference-header" in head
        got = (
            np.frombuffer(body, "f", offset=len(body) - answer.nbytes)
            if is_binary
            else json.loads(body)["outputs"][0]["data"]
        )
        step = 1 if answer.size < 100 else 53  # Checking it all would take the server's cores.
        tally.wrong += bool(np.abs(got[::step] - answer.ravel()[::step]).max() > 1e-4)


async def closed_loop(port: int, exchanges: list[Exchange], tally: Tally) -> None:
    """Each client sends its next request when it has the answer to the last."""
    start = time.perf_counter()

    async def client(exchange: Exchange) -> None:
        stream = await asyncio.open_connection("127.0.0.1", port, limit=2**22)
        while time.perf_counter() - start < SECONDS and tally.statuses.total() < MAX_REQUESTS:
            await call(stream, exchange, tally)
        stream[1].close()

    await asyncio.gather(*map(client, exchanges))
    tally.seconds += time.perf_counter() - start


async def open_loop(port: int, exchanges: list[Exchange], rate: float, tally: Tally) -> None:
    """Requests arrive at a fixed rate, however the server fares."""
    idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []
    start = time.perf_counter()

    async def one(exchange: Exchange) -> None:
        await call(
            stream := idle.pop() if idle else await asyncio.open_connection("127.0.0.1", port, limit=2**22),
            exchange,
            tally,
        )
        idle.append(stream)

    async with asyncio.TaskGroup() as group:
        for index in range(min(int(rate * 2 * SECONDS), MAX_REQUESTS)):
            await asyncio.sleep(max(0.0, start + index / rate - time.perf_counter()))
            group.create_task(one(exchanges[index % len(exchanges)]))
    tally.seconds = time.perf_counter() - start
    for _, writer in idle:
        writer.close()


@contextlib.contextmanager
def serving(kind: str, model: Path, exchange: Exchange) -> Iterator[tuple[int, psutil.Popen]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ours = ["predictor", "serve", f"m={model}", "--grpc-port", "0", "--port"]
    command = [
        sys.executable,
        "-m",
        *(ours if kind == "ours" else ["benchmarks.peer_servers", kind, str(model)]),
        str(port),
    ]
    server = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        tally, deadline = Tally(), time.monotonic() + 120
        while not tally.statuses[200] and time.monotonic() < deadline:
            time.sleep(0.3)
            with contextlib.suppress(ExceptionGroup):  # It is not listening yet.
                uvloop.run(open_loop(port, [exchange], 0.5 / SECONDS, tally))
        yield port, server
    finally:
        for member in [*server.children(recursive=True), server]:
            member.kill()


def duel(peer: str, model: Path, inputs: list[np.ndarray], binary: bool) -> tuple[list[Exchange], Tally, Tally, float]:
    """Ours, the peer's and the in-process rate, in alternating turns. The server not being timed is suspended."""
    config = AnalysisConfig(model)
    config.set_cpu_math_library_num_threads(1)
    local = create_predictor(config)
    exchanges = [(request_for(x, binary), local.run([x])[0]) for x in inputs]
    tallies, rates = (Tally(), Tally()), []
    with serving("ours", model, exchanges[0]) as ours, serving(peer, model, exchanges[0]) as theirs:
        families = [[server, *server.children(recursive=True)] for _, server in (ours, theirs)]
        for member in families[0] + families[1]:
            member.suspend()
        for _ in range(TURNS):
            for (port, _), family, tally in zip((ours, theirs), families, tallies):
                for member in family:
                    member.resume()
                uvloop.run(closed_loop(port, exchanges, tally))
                for member in family:
                    member.suspend()
            rates.append(
                runs_per_second([local.clone() for _ in range(available_cores())], [{"x": inputs[0]}], SECONDS / 2)
            )
    return exchanges, *tallies, float(np.median(rates))


def against(ours: Tally, theirs: Tally) -> str:
    return (
        f"{ours.rate / theirs.rate:.2f}x ({ours.rate:.0f} against {theirs.rate:.0f} requests/s); p99 "
        f"{ours.milliseconds(99):.3g} against {theirs.milliseconds(99):.3g} ms; {ours.wrong} wrong answers"
    )


def overload(model: Path, exchanges: list[Exchange], capacity: float) -> str:
    flood, after = Tally(), Tally()
    with serving("ours", model, exchanges[0]) as (port, server):
        uvloop.run(closed_loop(port, exchanges, Tally()))
        before = server.memory_info().rss / 2**20
        uvloop.run(open_loop(port, exchanges, 10 * capacity, flood))
        uvloop.run(closed_loop(port, exchanges, after))
        peak = int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[0]) / 1024
    return (
        f"{flood.statuses.total() / flood.seconds / capacity:.1f}x offered: "
        f"{flood.statuses[200]} answered, {flood.wrong} wrong, "
        f"{flood.statuses[503]} refused; memory {before:.0f} MB before, {peak:.0f} MB at peak; "
        f"then at once {after.rate / capacity:.0%} of the usual rate, with {after.statuses[503]} refusals"
    )


def main() -> None:
    rng, rec = np.random.default_rng(0), models.folder_of("rec")
    exchanges, ours, fastapi, in_process = duel("fastapi", rec, list(rng.random((CLIENTS, 1, 3, 48, 320), "f")), True)
    rows = [
        (
            "PP-OCRv4 rec 1x3x48x320, 8 clients, binary",
            f"{ours.rate / in_process:.0%} of in-process ({ours.rate:.0f} of {in_process:.0f} runs/s)",
        ),
        ("Against FastAPI around paddle.inference", against(ours, fastapi)),
        ("Ten times the load", overload(rec, exchanges, ours.rate)),
    ]
    with tempfile.TemporaryDirectory() as folder:
        text = '<ir_version: 9, opset_import: ["" : 20]> tiny (float[n, 8] x) => (float[n, 8] y) { y = Softmax(x) }'
        onnx.save(onnx.parser.parse_model(text), tiny := Path(folder, "tiny.onnx"))
        rows.append(
            (
                "A tiny model, JSON, against LitServe",
                against(*duel("litserve", tiny, list(rng.random((CLIENTS, 1, 8), "f")), False)[1:3]),
            )
        )
    print(reporting.machine())
    print(reporting.markdown(["Measure", "Result"], rows))


if __name__ == "__main__":
    main()
