"""Runs a program in this process, and tells as they happen its starts and what came too late."""

import atexit
import os
import sys
from collections.abc import Callable
from traceback import StackSummary
from typing import Any, Literal

from ..._fork import stacks
from ..._fork.tracker import tracker
from ..._records import Record
from ..watch import Line, watcher
from . import _program


class Event(Record):
    """One thing that a traced program did."""

    event: Literal["start", "fork", "mask"]
    backend: str
    certain: bool  # whether the runtime is known to have started
    at: Line | None
    reached_from: Line | None  # the program's own line, where `at` is in a library
    variable: str | None  # the mask
    pid: int


def trace(
    target: str,
    arguments: list[str],
    *,
    is_module: bool,
    on_event: Callable[[Event], None],
    on_exit: Callable[[bool], None],
) -> int:
    """Return the program's exit code. `on_exit` learns, last of all, whether anything started."""
    tracer, pid = _Tracer(on_event), os.getpid()
    watcher.listeners.append(tracer.started)
    watcher.watch()
    sys.addaudithook(tracer.audit)

    def finish() -> None:
        if os.getpid() == pid:
            on_exit(bool(tracer.catch_up() or any(watcher.seen.values())))

    atexit.register(finish)
    try:
        return _program.run(target, arguments, is_module=is_module)
    except ValueError:  # It never ran.
        atexit.unregister(finish)
        raise


class _Tracer:
    def __init__(self, on_event: Callable[[Event], None]) -> None:
        self._on_event = on_event
        self._told: set[tuple[object, ...]] = set()

    def started(self, name: str) -> None:
        # A call that may have started it waits for `catch_up`: the next often settles the doubt.
        if watcher.seen[name]:
            self._tell("start", name, True, tracker.origins.get(name))

    def catch_up(self) -> dict[str, bool]:
        """Tell of the starts that only left signs. Returns whether each start is certain."""
        found = {hazard.backend: hazard.certain for hazard in tracker.hazards()}
        for name, certain in found.items():
            is_sure = certain or watcher.seen.get(name, False)
            self._tell("start", name, is_sure, tracker.origins.get(name))
        return found

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("os.fork", "os.forkpty"):
            for name, certain in self.catch_up().items():
                self._tell("fork", name, certain, stacks.capture())
        elif event in ("os.putenv", "os.unsetenv"):
            self._changing(*map(os.fsdecode, arguments))

    def _changing(self, variable: str, value: str | None = None) -> None:
        readers = [
            name for name, backend in watcher.backends().items() if variable in backend.masks
        ]
        if readers and os.environ.get(variable) != value:
            for name, certain in self.catch_up().items():
                if name in readers:
                    self._tell("mask", name, certain, stacks.capture(), variable)

    def _tell(
        self,
        kind: Any,
        name: str,
        certain: bool,
        stack: StackSummary | None,
        variable: str | None = None,
    ) -> None:
        stack = stack or StackSummary()
        frames = (stacks.culprit(stack), stacks.users_caller(stack))
        at, reached_from = (None if frame is None else Line.of(frame) for frame in frames)
        key = (kind, name, certain, at, reached_from, variable)
        if key not in self._told:  # A pool forks many times from one line.
            self._told.add(key)
            self._on_event(Event(kind, name, certain, at, reached_from, variable, os.getpid()))
