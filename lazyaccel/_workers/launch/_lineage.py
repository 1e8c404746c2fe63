"""What this process and its ancestors were started with. Linux only: elsewhere, nothing."""

import os
from collections.abc import Iterator

from ..._host.process import parse_stat
from ..._records import Record

_MOST_GENERATIONS = 64  # Process ids are reused, so a walk over living processes could loop.


class Start(Record):
    """A program's name, cut to 15 bytes by the kernel, and the variables that it was given."""

    program: str
    variables: dict[str, str] | None  # None for another user's process


def starts() -> Iterator[Start]:
    """This process's start, then its parent's, and so on for as far as they can be read."""
    process = "self"
    for _ in range(_MOST_GENERATIONS):
        try:
            program, parent, _ = parse_stat(_read(process, "stat") or "")
        except OSError:
            return
        yield Start(program, _variables(process))
        process = str(parent)


def own_variables() -> dict[str, str] | None:
    """This process's variables as they were before Python or anyone else changed them."""
    return _variables("self")


def reads_a_terminal(pid: int | None) -> bool | None:
    """Whether a process's standard input is a pseudo-terminal, or None if that cannot be seen."""
    try:
        return os.readlink(f"/proc/{pid}/fd/0").startswith("/dev/pts/") if pid else None
    except OSError:
        return None


def _variables(process: str) -> dict[str, str] | None:
    text = _read(process, "environ")
    if text is None:
        return None
    entries = (entry.partition("=") for entry in text.split("\0"))
    return {name: value for name, equals, value in entries if equals}


def _read(process: str, name: str) -> str | None:
    try:
        with open(f"/proc/{process}/{name}", "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return None
