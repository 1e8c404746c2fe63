"""Finds the program's descendants from outside, however they were started. Linux only."""

import os
import sys
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path

from ..._host.process import parse_stat


class Descendants:
    def __init__(self) -> None:
        self._is_ours: dict[int, bool] = {}  # for each process that lived at the last look

    def commands(self, known: Container[int]) -> Iterator[tuple[list[str], dict[str, str]]]:
        """The words and the variables with which each was started, unless its id is `known`."""
        self._look()
        for pid in (pid for pid, is_ours in self._is_ours.items() if is_ours and pid not in known):
            with suppress(OSError):  # It has ended, or is another user's.
                words, entries = _read(pid, "cmdline"), _read(pid, "environ")
                if words and words == _read(pid, "cmdline"):  # It ran no exec in between.
                    pairs = (entry.partition("=")[::2] for entry in entries.split("\0"))
                    yield words.removesuffix("\0").split("\0"), dict(pairs)

    def _look(self) -> None:
        parents = {}
        living = set()
        with suppress(OSError):
            if sys.platform == "linux":
                living = {int(name) for name in os.listdir("/proc") if name.isdigit()}
        for pid in living - self._is_ours.keys():
            with suppress(OSError):
                parents[pid] = parse_stat(_read(pid, "stat"))[1]
        self._is_ours = {pid: self._is_ours.get(pid, False) for pid in living}
        while children := [
            pid
            for pid, parent in parents.items()
            if not self._is_ours[pid] and (parent == os.getpid() or self._is_ours.get(parent))
        ]:
            self._is_ours.update(dict.fromkeys(children, True))


def _read(pid: int, name: str) -> str:
    return os.fsdecode(Path(f"/proc/{pid}/{name}").read_bytes())
