"""Keeps what is known of each runtime in this process, and hands it down through forks."""

from __future__ import annotations

import os

from . import _registry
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
_certain: dict[str, Sign] = {}
_uncertain: dict[str, Sign] = {}  # as of the last look
_inherited: dict[str, Hazard] = {}
_pid = os.getpid()
_fork_was_seen = False  # whether the parent was looked at just before it made this process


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
    """Remember a certain sign. Nothing replaces "started"."""
    if name not in _certain or _certain[name].stage != "started":
        _certain[name] = sign


def _update(name: str, process: Process) -> Sign | None:
    if name in _inherited:
        return Sign("inherited", _inherited[name].evidence)
    if name in _certain and _certain[name].stage == "started":
        return _certain[name]
    try:
        sign = _registry.get(name).signs(process)
    except Exception as error:  # A false "safe" is the worst answer.
        sign = Sign("uncertain", f"Its signs could not be read ({type(error).__name__}: {error}).")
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
    return _certain.get(name, sign)


_STARTING = Sign("uncertain", "lazyaccel.init() is starting it.")


def _as_hazard(name: str, sign: Sign) -> Hazard:
    if name in _inherited:
        return _inherited[name]
    return Hazard(name, sign.evidence, sign.stage != "uncertain", origins.get(name))


def _inherit(seen: bool = True) -> None:
    global _pid, _fork_was_seen
    for name, sign in {**dict.fromkeys(starting, _STARTING), **_uncertain, **_certain}.items():
        evidence = f"Inherited from process {_pid}: {sign.evidence}"
        _inherited.setdefault(name, _as_hazard(name, sign.replace(evidence=evidence)))
    for state in (starting, _uncertain, _certain):
        state.clear()
    _pid, _fork_was_seen = os.getpid(), seen


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_inherit)
