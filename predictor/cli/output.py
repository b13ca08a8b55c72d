"""What commands print. Results go to standard output; progress and complaints to standard error."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from converters.worker.jobs import reporting_progress

T = TypeVar("T")


def print_json(data: Any) -> None:
    print(json_text(data))


def json_text(data: Any) -> str:
    return json.dumps(data, indent=2, default=str)


def say(text: str = "") -> None:
    print(_printable(text))


def complain(kind: str, message: str, as_json: bool = False) -> None:
    print(f"{kind}: {_printable(message)}", file=sys.stderr)
    if as_json:
        print_json({kind: message})


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.box import SIMPLE_HEAD
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(title, overflow="fold") for title in header), box=SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(_printable(str(cell))) for cell in row))  # Text, so that brackets are not markup.
    Console(width=None if sys.stdout.isatty() else 200).print(table)


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal and plain lines elsewhere. Conversions report their own stages to it."""
    with contextlib.ExitStack() as stack:
        if sys.stderr.isatty():
            from rich.console import Console
            from rich.text import Text

            status = stack.enter_context(Console(stderr=True).status("", refresh_per_second=4))

        def show(stage: str) -> None:
            if sys.stderr.isatty():
                status.update(Text(stage))
            else:
                print(f"{stage}...", file=sys.stderr)

        stack.enter_context(reporting_progress(show))
        yield show


def counted(items: Sequence[T]) -> Iterator[T]:
    """The items, with a progress bar on a terminal. What is printed meanwhile goes above it."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True, soft_wrap=True),
        disable=not sys.stderr.isatty(),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # Else results that were sent to a file would go to the terminal.
    ) as bar:
        yield from bar.track(items, description="")


def _printable(text: str) -> str:
    """Names come from model files, and must not be able to drive the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)
