"""Prints text that may have come from a driver, a variable or a stranger's file."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import TextIO

from .._records import Record
from .._words import plain


def add_json_option(parser: argparse.ArgumentParser) -> None:
    # With no default, a subcommand's parser leaves `lazyaccel --json COMMAND` alone.
    parser.add_argument(
        "--json", action="store_true", default=argparse.SUPPRESS, help="print JSON instead"
    )


def say(text: str = "", file: TextIO | None = None) -> None:
    """Print lines as text, whatever they hold and whatever the terminal can encode."""
    file = file or sys.stdout
    encoding = getattr(file, "encoding", None) or "ascii"
    safe = "\n".join(map(plain, text.split("\n")))
    print(safe.encode(encoding, "backslashreplace").decode(encoding), file=file)


def complain(text: str) -> None:
    say(f"lazyaccel: {text}", sys.stderr)


def say_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=_fields))


def table(rows: Sequence[Sequence[object]]) -> str:
    """Rows in aligned columns. None shows as a dash."""
    cells = [["-" if cell is None else plain(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _fields(value: object) -> dict[str, object]:
    if not isinstance(value, Record):
        raise TypeError(f"cannot print a {type(value).__name__} as JSON")
    return vars(value)
