"""Prints text that may have come from a driver, a variable or a stranger's file."""

import argparse
import json
import re
import shutil
import sys
import textwrap
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import TextIO

from .._words import plain

Command = Callable[[argparse.Namespace], int]
#: Adds a subcommand by name, and returns its parser.
AddCommand = Callable[[str, Command], argparse.ArgumentParser]

_WIDEST_TEXT, _NARROWEST_COLUMN = 100, 16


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
    print(json.dumps(value, indent=2, default=vars))


def paragraph(text: str, indent: str = "") -> str:
    """Text that is wrapped to the terminal. A long path is left whole, so that it can be copied."""
    lines = _wrap(plain(text), min(_width(), _WIDEST_TEXT) - 2, break_long_words=False)
    return indent + "\n  ".join(lines)


def table(
    rows: Sequence[Sequence[object]], wrapped: int = -1, dispensable: Sequence[str] = ()
) -> str:
    """Rows in columns that fit the terminal. None shows as a dash.

    To make room, it drops the columns with `dispensable` headings, and then wraps one column.
    """
    cells = (["-" if cell is None else plain(str(cell)) for cell in row] for row in rows)
    columns = list(zip(*cells, strict=True))
    flexible = columns[wrapped]

    def excess() -> int:
        return sum(max(map(len, column)) + 2 for column in columns) - 2 - _width()

    columns = [each for each in columns if each[0] not in dispensable or set(each[1:]) != {"-"}]
    for heading in dispensable:
        if excess() > 0:
            columns = [column for column in columns if column[0] != heading]
    widths = [max(map(len, column)) for column in columns]
    at = columns.index(flexible)
    widths[at] = min(widths[at], max(widths[at] - excess(), _NARROWEST_COLUMN))
    lines = []
    for row in zip(*columns, strict=True):
        pieces = ([cell] if n != at else _wrap(cell, widths[at]) for n, cell in enumerate(row))
        for line in zip_longest(*pieces, fillvalue=""):
            lines.append("  ".join(map(str.ljust, line, widths)).rstrip())
    return "\n".join(lines)


def _width() -> int:
    return max(shutil.get_terminal_size().columns, 2 * _NARROWEST_COLUMN)


def _wrap(text: str, width: int, break_long_words: bool = True) -> list[str]:
    # A command in backticks stays on one line if it can. plain() has left no NUL in the text.
    for command in re.findall("`[^`]*`", text):
        if len(command) < width or not break_long_words:
            text = text.replace(command, command.replace(" ", "\0"))
    lines = textwrap.wrap(text, width, break_long_words=break_long_words, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in lines]
