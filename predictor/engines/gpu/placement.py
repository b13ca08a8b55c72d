"""Which nodes run on the CPU although a GPU was asked for, and the copies that they cause."""

from __future__ import annotations

from typing import Any

from converters.runtime import CPU


def placement(events: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    """From a trace; the last of several runs counts."""
    nodes = {event["name"].removesuffix("_kernel_time"): event for event in events}
    found: dict[str, list[dict[str, Any]]] = {"cpu_nodes": [], "copies": []}
    for name, event in nodes.items():
        kernel, size = event["args"]["op_name"], int(event["args"].get("output_size", 0))
        if kernel.startswith("Memcpy") or event["args"]["provider"] == CPU:
            row = {"node": name, "kernel": kernel, "bytes": size, "microseconds": event["dur"]}
            found["copies" if kernel.startswith("Memcpy") else "cpu_nodes"].append(row)
    return found
