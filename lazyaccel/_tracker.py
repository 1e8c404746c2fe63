"""Keeps what is known of each runtime in this process, and hands it down through forks."""

from __future__ import annotations

import os

from . import _registry
from ._host import blind_forks
from ._host.process import Process
from ._records import Hazard, Sign

TYPE_CHECKING = False
if TYPE_CHECKING:
    from traceback import StackSummary

#: The stack that started each runtime, where somebody saw it.
origins: dict[str, StackSummary] = {}
#: The runtimes that `init()` is starting at this moment.
starting: set[str] = set()

# Signs can fade, as a thread does while it is busy, but a runtime never becomes unstarted.
_recorded: dict[str, Sign] = {}
_uncertain: dict[str, Sign] = {}  # as of the last look
_inherited: dict[str, Hazard] = {}
_provisional: set[str] = set()  # inherited only because the parent could not be read
# Whose state this is: an ancestor's, if this module could not be loaded before that one forked.
_pid = min(blind_forks - {os.getpid()}, default=os.getpid())
_fork_was_seen = False  # whether the parent was looked at just before it made this process


class _Unread(Sign):
    """It stands in for signs that could not be read: a false "safe" is the worst answer."""


_STARTING = Sign("uncertain", "lazyaccel.init() is starting it.")
_NOT_LOOKED_AT = _Unread("uncertain", "Its signs could not be read before the fork.")
_STRENGTH = ("uncertain", "failed", "started")


def look(backend: str | None = None) -> dict[str, Sign]:
    """Read the process, and return the signs of one backend or of all, in priority order."""
    if _pid != os.getpid():  # Native code forked, and ran no hook.
        _inherit(seen=False)
    names = _registry.backends() if backend is None else (_registry.check_name(backend),)
    process = Process(fork_was_seen=_fork_was_seen)
    signs = {name: _update(name, process) for name in names}
    return {name: sign for name, sign in signs.items() if sign is not None}


def hazards(backend: str | None = None) -> tuple[Hazard, ...]:
    return tuple(_as_hazard(name, sign) for name, sign in look(backend).items())


def record(name: str, sign: Sign) -> None:
    """Remember a sign for good. Only a stronger one replaces it."""
    if _STRENGTH.index(sign.stage) > _STRENGTH.index(_recorded.setdefault(name, sign).stage):
        _recorded[name] = sign


def _update(name: str, process: Process) -> Sign | None:
    if name in _provisional:
        _reconsider(name, process)
    if hazard := _inherited.get(name):
        return Sign("inherited", hazard.evidence)
    if name in _recorded and _recorded[name].stage == "started":
        return _recorded[name]
    sign = _read(name, process)
    if sign is None and name in starting:
        sign = _STARTING
    if sign is None:
        _uncertain.pop(name, None)
    elif sign.stage == "inherited":
        _inherited[name] = _as_hazard(name, sign)
        return sign
    elif sign.stage == "uncertain":
        _uncertain[name] = sign
    else:
        record(name, sign)
    return _recorded.get(name, sign)


def _read(name: str, process: Process) -> Sign | None:
    try:
        return _registry.get(name).signs(process)
    except Exception as error:
        evidence = f"Its signs could not be read ({type(error).__name__}: {error})."
        return _Unread("uncertain", evidence)


def _reconsider(name: str, process: Process) -> None:
    """A poisoned child can look clean, but not so clean that the runtime is not even loaded."""
    found_before = process._libraries_found
    sign = _read(name, process)
    is_loaded = process._libraries_found > found_before
    if sign is None and not is_loaded:
        _inherited.pop(name, None)
    if is_loaded or not isinstance(sign, _Unread):
        _provisional.discard(name)


def _as_hazard(name: str, sign: Sign) -> Hazard:
    is_certain = sign.stage != "uncertain"
    return _inherited.get(name) or Hazard(name, sign.evidence, is_certain, origins.get(name))


def _inherit(seen: bool = True) -> None:
    global _pid, _fork_was_seen
    unread = dict.fromkeys(_registry.backends() if _pid in blind_forks else (), _NOT_LOOKED_AT)
    signs = {**unread, **_uncertain, **dict.fromkeys(starting, _STARTING), **_recorded}
    for name, sign in signs.items():
        if isinstance(sign, _Unread) and name not in _inherited:
            _provisional.add(name)
        evidence = f"Inherited from process {_pid}: {sign.evidence}"
        _inherited.setdefault(name, _as_hazard(name, sign.replace(evidence=evidence)))
    for state in (starting, _uncertain, _recorded):
        state.clear()
    _pid, _fork_was_seen = os.getpid(), seen


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_inherit)
