"""The limits and the error that HTTP and gRPC have in common."""

from __future__ import annotations

from dataclasses import dataclass

MAX_RANK = 8
MAX_STRINGS = 2**20  # Each becomes an object, at many times its size on the wire.
MAX_ENTRIES = 1024  # Of each list in a request: inputs, outputs and parameters.
IDLE_CONNECTION_SECONDS = 75
GREETING_SECONDS = 10  # For a new connection's handshake, and again for its first headers.
# Work on this much data takes a few milliseconds. More is done in pieces, so that health checks get their turn.
PIECE_BYTES = 2**18

Buffer = bytes | bytearray | memoryview


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 64 * 2**20
    tensor_bytes: int = 64 * 2**20
    response_bytes: int = 256 * 2**20
    held_bytes: int = 512 * 2**20  # Of all requests and responses, from their first byte to their last.
    queue: int = 64  # For each model.
    batch_rows: int = 8
    seconds: float = 60.0  # For each of: receiving a request, working on it, and sending its response.

    def check_body(self, size: int) -> None:
        if size > self.body_bytes:
            raise RequestError(f"The request is past the limit of {self.body_bytes} bytes.", 413)

    def check_response(self, size: int) -> None:
        if size > self.response_bytes:
            cure = "Send fewer rows, or ask for fewer outputs, in binary."
            raise RequestError(f"The response would be past the limit of {self.response_bytes} bytes. {cure}", 413)


class RequestError(Exception):
    """Its message goes to the client, so it names no path."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message[:1000].encode(errors="replace").decode())
        self.status = status
