"""Records who starts each runtime.

A backend with a trap is caught inside the very call. The others are caught by their signs, which
are read around every import, so that they are known to the module.
"""

import sys
from collections.abc import Callable
from functools import partial
from traceback import StackSummary

from ..._backends import Backend
from ..._backends._tools import Trap
from ..._detect import registry
from ..._fork import stacks
from ..._fork.tracker import read_signs, tracker
from ..._host import no_fork
from ..._host.process import Process
from . import importing

#: Each runtime known to have started (True), or that may have (False).
seen: dict[str, bool] = {}
#: Called with the backend's name whenever `seen` changes, after its origin has been recorded.
listeners: list[Callable[[str], None]] = []
traps: dict[str, Trap] = {}

_by_signs: dict[str, None] = {}  # in priority order
_holders: set[object] = set()


def watch() -> None:
    """From now on, record the stack that starts a runtime, for `Hazard.origin` and for errors.

    It is a diagnostic. Call it before the imports that you suspect.
    """
    begin(watch)


def begin(holder: object, *, stand_in: bool = False) -> dict[str, str]:
    """Watch until every holder has called `end`. Returns why each trap that failed did so."""
    for name, sign in tracker.look().items():  # Nobody may be blamed for these later.
        seen[name] = seen.get(name, False) or sign.stage != "uncertain"
    failures = {}
    kinds = {name: backend.tools().trap for name, backend in backends().items()}
    with no_fork:
        for name, trap in kinds.items():
            if trap:
                if name not in traps:
                    traps[name] = trap(partial(_caught, name))
                try:
                    traps[name].stand_in() if stand_in else traps[name].arm()
                    continue
                except OSError as error:
                    failures[name] = str(error)
            _by_signs[name] = None
        _holders.add(holder)
        importing.listen(_around_import)
    return failures


def end(holder: object) -> None:
    with no_fork:
        _holders.discard(holder)
        if not _holders:
            importing.listen(None)
            _by_signs.clear()
            for trap in traps.values():
                trap.disarm()


def backends() -> dict[str, Backend]:
    found = {}
    for name in registry.backends():
        try:
            found[name] = registry.get(name)
        except Exception:  # A broken plugin harms nothing else.
            continue
    return found


def _caught(name: str, *, certain: bool) -> None:
    if not _is_news(name, certain):
        return
    # The call that might have started it may turn out to have done so.
    earlier = tracker.look(name).get(name) if name in seen else None
    is_late = earlier is not None and earlier.stage != "uncertain"
    _note(name, certain, None if is_late else stacks.capture())


def _around_import(finished: str | None) -> None:
    if finished:
        for trap in traps.values():
            trap.imported(finished)
    process = Process(fork_was_seen=True)  # What was inherited is known already.
    for name in tuple(_by_signs):
        if seen.get(name) or name in tracker.starting:
            continue
        try:
            sign = read_signs(name, process)
        except Exception:  # The tracker will say so; somebody's import must not fail for it.
            continue
        if name in tracker.origins and name not in seen:  # by init()
            _note(name, True, None)
        elif sign and _is_news(name, certain := sign.stage != "uncertain"):
            if name in seen:
                tracker.origins.pop(name, None)  # The earlier suspect was innocent.
            _note(name, certain, _module_being_imported())


def _module_being_imported() -> StackSummary | None:
    if not (specs := importing.current()):
        return None
    frame = sys._getframe()
    while frame.f_back and not (
        frame.f_code.co_name == "load_watched" and frame.f_locals["spec"] is specs[-1]
    ):
        frame = frame.f_back
    return stacks.somewhere_in(specs[-1].origin or specs[-1].name, stacks.capture(frame))


def _is_news(name: str, certain: bool) -> bool:
    return name not in seen or certain > seen[name]


def _note(name: str, certain: bool, origin: StackSummary | None) -> None:
    if origin is not None and (name in seen or name not in tracker.origins):
        tracker.origins[name] = origin
    seen[name] = certain
    for listener in tuple(listeners):
        listener(name)
