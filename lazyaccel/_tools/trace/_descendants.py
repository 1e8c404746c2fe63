"""Finds the program's descendants from outside, however they were started. Linux only."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..._host.process import parse_stat


class Descendants:
    def __init__(self) -> None:
        self._living: set[int] = set()
        self._commands: dict[int, str] = {}  # of the descendants, as last seen

    def new_commands(self) -> Iterator[tuple[list[str], dict[str, str]]]:
        """The words and the variables of each program that has started since the last call."""
        self._look()
        for pid, last in self._commands.items():
            with suppress(OSError):  # It has ended, or is another user's.
                if (command := _read(pid, "cmdline")) in ("", last):
                    continue
                pairs = [entry.partition("=")[::2] for entry in _read(pid, "environ").split("\0")]
                if command == _read(pid, "cmdline"):  # It ran no exec in between.
                    self._commands[pid] = command
                    yield command.removesuffix("\0").split("\0"), dict(pairs)

    def _look(self) -> None:
        before, parents = self._living, {}
        with suppress(OSError):
            names = os.listdir("/proc") if sys.platform == "linux" else []
            self._living = {int(name) for name in names if name.isdigit()}
        for pid in self._living - before:
            with suppress(OSError):
                parents[pid] = parse_stat(_read(pid, "stat"))[1]
        ours = {os.getpid(), *self._commands}
        while children := {pid for pid, parent in parents.items() if parent in ours} - ours:
            ours |= children
        ours.remove(os.getpid())
        self._commands = {pid: self._commands.get(pid, "") for pid in ours & self._living}


def _read(pid: int, name: str) -> str:
    return os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes())
