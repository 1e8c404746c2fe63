"""Finds the line that starts a runtime in this process.

A backend with a trap is caught inside the very call. For the others, the signs are read before and
after every import, which names the module but not the line.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from traceback import FrameSummary, StackSummary

from ..._backends import registry
from ..._backends.base import Backend
from ..._defer import importing
from ..._errors import ForbiddenInitError
from ..._fork import stacks
from ..._fork.tracker import read_signs, tracker
from ..._host.forks import no_fork
from ..._host.guest import swallow
from ..._host.process import Process
from ..._records import Record, Sign
from ..vendors import Trap
from . import cures, gates

_PROGRESS = {"uncertain": 1, "failed": 2, "started": 3, "inherited": 3}


def watch() -> None:
    """From now on, record the stack that starts a runtime, for `Hazard.origin` and for errors.

    It is a diagnostic. Call it before the imports that you suspect.

    Example:
        >>> lazyaccel.watch()
        >>> import bitsandbytes
        >>> print("".join(lazyaccel.fork_hazards()[0].origin.format()))
    """
    watcher.begin(watch)


class Watcher:
    """Records the stack that starts each runtime, and tells its listeners."""

    def __init__(self) -> None:
        #: Each runtime known to have started (True), or that may have (False).
        self.seen: dict[str, bool] = {}
        #: Called with the backend's name when `seen` changes, after its origin has been recorded.
        self.listeners: list[Callable[[str], None]] = []
        #: Called with the backend's name inside each further call that starts it for certain.
        self.repeat_listeners: list[Callable[[str], None]] = []
        self.traps: dict[str, Trap] = {}
        #: The backends with no working trap, in priority order.
        self.by_signs: dict[str, None] = {}
        self._holders: set[object] = set()

    def begin(self, holder: object, *, stand_in: bool = False) -> dict[str, str]:
        """Watch until every holder has called `end`. Returns why each trap that failed did so."""
        for name, sign in tracker.look().items():  # No later line is to blame for these.
            self.seen[name] = self.seen.get(name, False) or sign.stage != "uncertain"
        failures = {}
        kinds = {name: backend.tools().trap for name, backend in backends().items()}
        with no_fork:
            for name, trap in kinds.items():
                if trap:
                    if name not in self.traps:
                        self.traps[name] = trap(partial(self._caught, name))
                    try:
                        self.traps[name].stand_in() if stand_in else self.traps[name].arm()
                        continue
                    except OSError as error:
                        swallow(error)
                        failures[name] = str(error)
                self.by_signs[name] = None
            self._holders.add(holder)
            importing.listen(self._around_import)
        return failures

    def end(self, holder: object) -> None:
        with no_fork:
            self._holders.discard(holder)
            if not self._holders:
                importing.stop_listening(self._around_import)
                self.by_signs.clear()
                for trap in self.traps.values():
                    trap.disarm()

    def _caught(self, name: str, stack: StackSummary | None = None, *, certain: bool) -> None:
        if tracker.is_copy:  # A start in a disposable copy harms nobody.
            return
        if self._is_news(name, certain):
            # If an earlier, uncertain call did start it, then this call is not the culprit.
            earlier = tracker.look(name).get(name) if name in self.seen else None
            is_late = earlier is not None and earlier.stage != "uncertain"
            origin = stacks.capture() if stack is None else stack
            self._note(name, certain, None if is_late else origin)
        elif certain:
            for listener in tuple(self.repeat_listeners):
                listener(name)

    def _around_import(self, finished: str | None) -> None:
        if tracker.is_copy:
            return
        if finished:
            for trap in self.traps.values():
                trap.imported(finished)
        process = Process(fork_was_seen=True)  # What was inherited is known already.
        for name in tuple(self.by_signs):
            if self.seen.get(name) or name in tracker.starting:
                continue
            try:
                sign = read_signs(name, process)
            except Exception as error:  # The tracker reports it later. The import must not fail.
                swallow(error)
                continue
            if name in tracker.origins and name not in self.seen:  # by init()
                self._note(name, True, None)
            elif sign and self._is_news(name, certain := sign.stage != "uncertain"):
                if name in self.seen:
                    tracker.origins.pop(name, None)  # The earlier suspect was innocent.
                self._note(name, certain, _module_being_imported())

    def _is_news(self, name: str, certain: bool) -> bool:
        return name not in self.seen or certain > self.seen[name]

    def _note(self, name: str, certain: bool, origin: StackSummary | None) -> None:
        if origin is not None and (name in self.seen or name not in tracker.origins):
            tracker.origins[name] = origin
        self.seen[name] = certain
        for listener in tuple(self.listeners):
            listener(name)


watcher = Watcher()
tracker.before_look.append(gates.catch_up)


def backends() -> dict[str, Backend]:
    found = {}
    for name in registry.backends():
        try:
            found[name] = registry.get(name)
        except Exception as error:  # A broken plugin must not keep the others from being watched.
            swallow(error)
    return found


def _module_being_imported() -> StackSummary | None:
    """A stack that ends in that module's top level, at a line that is not known: line 0."""
    if not (specs := importing.current()):
        return None
    path = specs[-1].origin or specs[-1].name
    top_level = (path, "<module>")
    importers = takewhile(lambda each: (each.filename, each.name) != top_level, stacks.capture())
    return StackSummary([*importers, FrameSummary(path, 0, "<module>", line="")])


@contextmanager
def forbid_init() -> Iterator[None]:
    """Return a context manager, or decorator, that checks that no thread starts a runtime.

    It does not stop the start. A runtime that had started before the block does not count.

    Raises:
        ForbiddenInitError: At the end of the block, if a runtime started or may have.

    Example:
        >>> with lazyaccel.forbid_init():
        ...     import json
    """
    block, holder = stacks.capture(), object()
    watcher.begin(holder)
    try:
        before = tracker.look()
        origins = dict(tracker.origins)
        try:
            yield
        except Exception:  # Check even so, since the caller may catch this error and go on to fork.
            _refuse_new_starts(before, origins, block)
            raise
        _refuse_new_starts(before, origins, block)
    finally:
        watcher.end(holder)


def _refuse_new_starts(
    before: dict[str, Sign], origins: dict[str, StackSummary], block: StackSummary
) -> None:
    lines, is_certain = [], False
    for name, sign in tracker.look().items():
        earlier = before.get(name)
        if earlier and (
            sign.stage == "inherited" or _PROGRESS[sign.stage] <= _PROGRESS[earlier.stage]
        ):
            continue
        origin = tracker.origins.get(name)
        lines.append(f"  {name}: {sign.evidence}")
        if origin is None or origin is origins.get(name):
            lines.append(f"    started somewhere in the block at {stacks.blame(block)}")
        else:
            lines += stacks.account(origin)
        is_certain = is_certain or sign.stage != "uncertain"
    if lines:
        verb = "was" if is_certain else "may have been"
        raise ForbiddenInitError(
            f"a device runtime {verb} started inside forbid_init(), so forking is no longer "
            "safe:\n" + "\n".join(lines) + "\nMove that call to where the device is first "
            "needed, or ask lazyaccel instead, which starts nothing."
        )


class Line(Record):
    """A place in the source. The number is None when only the module is known."""

    path: str
    line: int | None = None
    source: str | None = None

    @classmethod
    def of(cls, frame: FrameSummary) -> "Line":
        return cls(frame.filename, frame.lineno or None, frame.line or None)

    def __str__(self) -> str:
        return f"{self.path}:{self.line}" if self.line else self.path


def replacement(backend: str, stack: StackSummary) -> str | None:
    """A call that answers the culprit's very question, and starts nothing."""
    known = watcher.traps[backend].advice if backend in watcher.traps else {}
    return next((known[name] for name in cures.called(stack) if name in known), None)
