"""Turns measurements into Markdown tables and a chart."""

from __future__ import annotations

import contextlib
import importlib.metadata
import platform
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from predictor.settings.cores import available_cores

Row = dict[str, Any]
_RATIOS = {"paddle": "vs Paddle", "peer": "vs best peer", "int16": "int16 vs best peer"}
_COLOURS = {"paddle-ort": "#1f6feb", "OpenVINO": "#8b949e", "ORT": "#c9d1d9"}


def machine() -> dict[str, Any]:
    processor = platform.processor()
    with contextlib.suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    wanted = {"paddlepaddle", "paddle2onnx", "onnxruntime", "onnxruntime-gpu", "openvino", "llvmlite"}
    versions = {item.name: item.version for item in importlib.metadata.distributions() if item.name in wanted}
    return {"processor": processor, "cores": available_cores(), "python": platform.python_version(), **versions}


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def tables(suites: dict[str, list[Row]]) -> str:
    parts = [f"{suite}: median ms\n\n{_latencies(rows)}" for suite, rows in suites.items() if rows]
    if rows := [row for row in suites.get("seven", []) if row["engines"][0]["throughput"]]:
        parts.append(f"Start-up, memory, and runs per second with a clone on each core\n\n{_resources(rows)}")
    return "\n".join(parts)


def _best(row: Row, prefix: str) -> Row | None:
    counted = [e for e in row["engines"] if e["name"].startswith(prefix) and not e["failure"] and not e["difference"]]
    return min(counted, key=lambda engine: engine["latency_ms"]["p50"], default=None)


def _cell(row: Row, prefix: str) -> str:
    if engine := _best(row, prefix):
        return f"{engine['latency_ms']['p50']:.3g}"
    failures = [engine["failure"] for engine in row["engines"] if engine["name"].startswith(prefix)]
    return "-" if not failures else "fails" if all(failures) else "differs"


def _latencies(rows: list[Row]) -> str:
    engines = ("paddle-ort", "Paddle", "ORT", "OpenVINO")
    lines = [
        [
            row["case"],
            *(_cell(row, name) for name in engines),
            *(_ratio(row["ratios"].get(k)) for k in _RATIOS),
        ]
        for row in rows
    ]
    for title, summarize in (("Geometric mean", statistics.geometric_mean), ("Worst", min)):
        ratios = [[row["ratios"][key] for row in rows if key in row["ratios"]] for key in _RATIOS]
        lines.append([f"**{title}**", *[""] * len(engines), *(f"**{_ratio(r and summarize(r))}**" for r in ratios)])
    return markdown(["Model and input", "paddle-ort", "Paddle's best", *engines[2:], *_RATIOS.values()], lines)


def _resources(rows: list[Row]) -> str:
    lines = []
    for row in rows:
        pair = [row["engines"][0], _best(row, "Paddle") or {}]
        rates = [max(engine["throughput"].items(), default=(1, 0)) for engine in row["engines"]]
        (workers, ours), rivals = (
            rates[0],
            [r for (_, r), e in zip(rates[2:], row["engines"][2:]) if not e["difference"]],
        )
        lines.append(
            [
                row["case"],
                " / ".join(f"{engine.get('startup_s', 0):.2f}" for engine in pair),
                " / ".join(f"{engine.get('peak_mb', 0):.0f}" for engine in pair),
                f"{ours:.0f} / {max(rivals):.0f}",
                f"{ours / workers / pair[0]['throughput'][1]:.0%}",
            ]
        )
    header = ["Model", "Start-up s, ours / Paddle", "Peak MB, ours / Paddle", "Runs/s, ours / best peer", "Of linear"]
    return markdown(header, lines)


def _ratio(value: Any) -> str:
    return f"{value:.2f}x" if value else "-"


def draw_chart(rows: list[Row], path: Path) -> None:
    """Each engine's speed as a multiple of Paddle's best."""
    import matplotlib

    matplotlib.use("svg")
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "paddle-ort", "font.size": 9}
    figure, axes = pyplot.subplots(figsize=(7.5, 0.62 * len(rows) + 0.9), layout="constrained")
    for offset, (name, colour) in enumerate(_COLOURS.items()):
        pairs = [(_best(row, "Paddle"), _best(row, name)) for row in rows]
        ratios = [a["latency_ms"]["p50"] / b["latency_ms"]["p50"] if a and b else 0 for a, b in pairs]
        bars = axes.barh(
            [index + 0.27 * (offset - 1) for index in range(len(rows))], ratios, 0.26, color=colour, label=name
        )
        axes.bar_label(bars, [f"{ratio:.1f}x" if ratio else "fails" for ratio in ratios], padding=3, fontsize=8)
    axes.axvline(1, color="#57606a", linewidth=0.8, linestyle=":")
    axes.set_yticks(range(len(rows)), ["\n".join(row["case"].rsplit(" ", 1)) for row in rows])
    axes.set_xlabel("Speed, as a multiple of Paddle Inference's best setting")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(_COLOURS), frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
