"""What runs in each Python of a traced program. It writes what it sees to the trace's journal."""

import atexit
import json
import os
import sys
from traceback import StackSummary
from typing import Any, Literal, NoReturn

from ..._fork import stacks
from ..._fork.advice import remedy
from ..._fork.policy import is_lasting_fork
from ..._fork.tracker import tracker
from ..._host.forks import after_fork
from ..._host.guest import swallow
from ..._records import Record
from ..run import launch
from . import cures, gates
from .watch import Line, backends, replacement, watch, watcher

# Where the arguments and the variables are, in each audit event that starts a program.
_STARTS_A_PROGRAM = {"subprocess.Popen": (1, 3), "os.exec": (1, 2), "os.posix_spawn": (1, 2)}


class Event(Record):
    """One thing that a traced program did."""

    event: Literal["start", "fork", "mask"]
    backend: str
    certain: bool  # whether the runtime is known to have started
    at: Line | None
    reached_from: Line | None  # the program's own line, where `at` is in a library
    variable: str | None  # the mask
    pid: int
    advice: str | None = None


def begin(journal: str) -> None:
    tracer, exit_at_once = _Tracer(journal), os._exit
    watcher.listeners.append(tracer.started)
    watch()
    tracer.begin()
    after_fork(tracer.begin)
    sys.addaudithook(tracer.audit)
    atexit.register(tracer.end)

    def _exit(status: int) -> NoReturn:  # how forked workers end
        try:
            tracer.end()
        finally:
            exit_at_once(status)

    _exit.__module__, _exit.__qualname__ = "os", "_exit"  # for pickle
    os._exit = _exit


class _Tracer:
    def __init__(self, journal: str) -> None:
        self._journal = journal
        self._told: set[tuple[object, ...]] = set()

    def begin(self) -> None:
        if not tracker.is_copy:
            self._write(by_signs=list(watcher.by_signs))

    def end(self) -> None:
        self._catch_up()
        self._write(by_signs=[])

    def started(self, name: str) -> None:
        if watcher.seen[name]:
            self._tell("start", name, True, tracker.origins.get(name))
        else:  # Leave an uncertain start to `_catch_up`, since the next call often settles it.
            self._write(by_signs=[*watcher.by_signs, name])

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        gates.catch_up()  # The main thread may be waiting for something that never comes.
        if is_lasting_fork(event):
            for name, certain in self._catch_up().items():
                self._tell("fork", name, certain, stacks.capture())
        elif event in ("os.putenv", "os.unsetenv"):
            self._changing(*map(os.fsdecode, arguments))
        elif event in _STARTS_A_PROGRAM:
            if event == "os.exec":
                self._catch_up()
            self._starting(*(arguments[position] for position in _STARTS_A_PROGRAM[event]))

    def _write(self, **entry: object) -> None:
        """Open the journal each time, since the program may close descriptors that are not its."""
        line = json.dumps({**entry, "pid": os.getpid()}, default=vars) + "\n"
        try:
            with open(os.open(self._journal, os.O_WRONLY | os.O_APPEND), "wb", buffering=0) as file:
                file.write(line.encode())
        except OSError as error:  # The trace is over, or the program has changed its root.
            swallow(error)

    def _catch_up(self) -> dict[str, bool]:
        """Tell of the starts that only left signs. Returns whether each start is certain."""
        found = {hazard.backend: hazard.certain for hazard in tracker.hazards()}
        for name, certain in found.items():
            is_sure = certain or watcher.seen.get(name, False)
            self._tell("start", name, is_sure, tracker.origins.get(name))
        return found

    def _changing(self, variable: str, value: str | None = None) -> None:
        readers = [name for name, backend in backends().items() if variable in backend.masks]
        if readers and os.environ.get(variable) != value:
            for name, certain in self._catch_up().items():
                if name in readers:
                    self._tell("mask", name, certain, stacks.capture(), variable)

    def _starting(self, words: Any, env: Any) -> None:
        try:
            words = words.split() if isinstance(words, str) else list(map(os.fsdecode, words))
            given = (os.environ if env is None else env).items()
            if launch.escapes(words, {os.fsdecode(k): os.fsdecode(v) for k, v in given}):
                self._write(escaped=" ".join(words))
        except (AttributeError, TypeError, ValueError):
            pass  # Python will raise its own error for bad arguments.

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
            advice = remedy() if kind == "fork" else None
            if kind == "start" and at:
                advice = _on_start(name, at.path, stack)
            self._write(**vars(Event(*key, os.getpid(), advice)))


def _on_start(name: str, path: str, stack: StackSummary) -> str | None:
    """What to do about a start, or None if it is just the program using its device."""
    instead = replacement(name, stack)
    on_defer, is_cure = cures.guess(stack)
    is_at_import = any(
        frame.name == "<module>" for frame in stack[1:] if stacks.is_installed(frame.filename)
    )
    if not (instead or is_cure or is_at_import):
        return None
    advice = cures.advise(path, instead, on_defer, is_cure=is_cure)
    return f"{advice} Then trace it again, since only the first start can be seen."
