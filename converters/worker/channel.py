"""Messages between a process and its own worker."""

from __future__ import annotations

import io
import pickle
import re
from pathlib import Path
from typing import IO, Any, NoReturn

from converters.converted import aligned_buffer
from converters.worker.isolation import outcome_of


class Channel:
    """Each side sends only while the other waits, so a forked job can take over its parent's end."""

    def __init__(self, reader: IO[bytes], writer: IO[bytes]) -> None:
        self._reader, self._writer = reader, writer

    def send(self, *message: Any) -> None:
        """Arrays and weights follow the rest, so that they can be read to where ONNX Runtime uses them in place."""
        buffers: list[pickle.PickleBuffer] = []
        _Pickler(pickled := io.BytesIO(), protocol=5, buffer_callback=buffers.append).dump(message)
        views = [buffer.raw() for buffer in buffers]
        pickle.dump((pickled.getvalue(), list(map(len, views))), self._writer)
        self._writer.writelines(views)
        self._writer.flush()

    def report_progress(self, step: str) -> None:
        self.send("progress", step)

    def serve(self, server: object, first_answer: Any = None) -> NoReturn:
        """Answers each (method, *args) with that call on `server`, until the parent stops the worker."""
        self.send("reply", (True, first_answer))
        while True:
            method, *args = self.receive()
            self.send("reply", outcome_of(getattr(server, method), *args))

    def receive(self) -> tuple[Any, ...]:
        """Raises EOFError when the other side is gone."""
        try:
            pickled, sizes = pickle.load(self._reader)
        except pickle.UnpicklingError as error:
            raise EOFError from error
        buffers = list(map(aligned_buffer, sizes))
        if [self._reader.readinto(buffer) for buffer in buffers] != sizes:  # type: ignore[attr-defined]
            raise EOFError
        return Unpickler(io.BytesIO(pickled), buffers=buffers).load()


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Under `paddle-ort exec` the parent has this package inside a private one, and the worker does not.
        prefix = __name__.removesuffix("converters.worker.channel")
        return super().find_class(re.sub(r"^(?:_paddle_ort\.)?(?=converters\.)", prefix, module), name)


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        # Python 3.13 moved Path to a module that an older worker interpreter lacks.
        return (_path, (str(item),)) if isinstance(item, Path) else NotImplemented


def _path(text: str) -> Path:
    return Path(text)
