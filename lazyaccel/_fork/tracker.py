"""Keeps what is known of each runtime in this process, and hands it down through forks."""

import os
from _collections_abc import Callable
from _thread import get_ident

from .._backends import registry
from .._errors import LazyAccelError
from .._host import forks
from .._host.files import on_real_machine
from .._host.forks import after_fork, blind_forks
from .._host.guest import hints, swallow
from .._host.process import Process
from .._records import Hazard, Sign


class _Unread(Sign):
    """Signs that could not be read. They count as a hazard, since a false "safe" is worse."""


_STARTING = Sign("uncertain", "lazyaccel.init() is starting it.")
_NOT_LOOKED_AT = _Unread("uncertain", "Its signs could not be read before the fork.")
_ADDED = "lazyaccel.testing.simulate_hazard() says so."
_STRENGTH = ("uncertain", "failed", "started")


def read_signs(name: str, process: Process) -> Sign | None:
    """What a backend sees in a process. Whatever is simulated, it reads the real machine."""
    if not registry.may_have_started(name, process):
        return None
    backend, thread = registry.get(name), get_ident()
    is_nested = thread in on_real_machine
    try:
        on_real_machine.add(thread)
        return backend.signs(process)
    finally:
        if not is_nested:
            on_real_machine.discard(thread)


class Tracker:
    def __init__(self) -> None:
        #: The stack that started each runtime, where somebody saw it.
        self.origins: dict[str, hints.StackSummary] = {}
        #: The runtimes that `init()` is starting at this moment.
        self.starting: set[str] = set()
        #: The hazards from `simulate_hazard`: each one's backend, stage and process.
        self.added: list[tuple[str, hints.Stage, int]] = []
        #: Whether this process is a disposable copy, made by `ask()` or `defer()`.
        self.is_copy = False
        #: Called before each look, so that a start that was only noted gets its origin.
        self.before_look: list[Callable[[], None]] = []
        # A sign can disappear, but a runtime never becomes unstarted, so certain signs are kept.
        self._recorded: dict[str, Sign] = {}
        self._uncertain: dict[str, Sign] = {}  # as of the last look
        self._inherited: dict[str, Hazard] = {}
        self._provisional: set[str] = set()  # inherited only because the parent could not be read
        # The process that this state describes. If this module failed to load before a fork, that
        # is the ancestor which forked, and the first look then inherits its unread signs.
        self._pid = min(blind_forks - {os.getpid()}, default=os.getpid())

    def look(self, backend: str | None = None, *, added: bool = True) -> dict[str, Sign]:
        """Read the process, and return the signs of one backend or of all, in priority order."""
        for catch_up in self.before_look:
            catch_up()
        if self._pid != os.getpid():  # Native code forked, and ran no hook.
            self.inherit()
        names = registry.backends() if backend is None else (registry.check_name(backend),)
        process = Process(fork_was_seen=forks.last_child == self._pid)
        signs = {name: self._update(name, process) for name in names}
        for name, stage, pid in tuple(self.added) if added else ():
            if name in signs and not ((sign := signs[name]) and sign.stage == "inherited"):
                signs[name] = Sign(stage if pid == os.getpid() else "inherited", _ADDED)
        return {name: sign for name, sign in signs.items() if sign is not None}

    def hazards(self, backend: str | None = None) -> tuple[Hazard, ...]:
        return tuple(self._as_hazard(name, sign) for name, sign in self.look(backend).items())

    def has_inherited(self, name: str | None = None) -> bool:
        """Whether this hazard, or else any, was inherited, as of the last look or fork."""
        return bool(self._inherited) if name is None else name in self._inherited

    def record(self, name: str, sign: Sign) -> None:
        """Remember a sign for good. Only a stronger one replaces it."""
        if _STRENGTH.index(sign.stage) > _STRENGTH.index(
            self._recorded.setdefault(name, sign).stage
        ):
            self._recorded[name] = sign

    def _update(self, name: str, process: Process) -> Sign | None:
        if name in self._provisional:
            self._reconsider(name, process)
        if hazard := self._inherited.get(name):
            return Sign("inherited", hazard.evidence)
        if name in self._recorded and self._recorded[name].stage == "started":
            return self._recorded[name]
        sign = self._read(name, process)
        if sign is None and name in self.starting:
            sign = _STARTING
        if sign is None:
            self._uncertain.pop(name, None)
        elif sign.stage == "inherited":
            self._inherited[name] = self._as_hazard(name, sign)
            return sign
        elif sign.stage == "uncertain":
            self._uncertain[name] = sign
        else:
            self.record(name, sign)
        return self._recorded.get(name, sign)

    def _read(self, name: str, process: Process) -> Sign | None:
        try:
            return read_signs(name, process)
        # AttributeError is ctypes's word for a library that lacks a function.
        except (OSError, ImportError, AttributeError, LazyAccelError) as error:
            swallow(error, strict=True)
            evidence = f"Its signs could not be read ({type(error).__name__}: {error})."
            return _Unread("uncertain", evidence)

    def _reconsider(self, name: str, process: Process) -> None:
        """Drop a hazard that was only assumed, if this child has not even loaded the runtime."""
        found_before = process.libraries_found
        sign = self._read(name, process)
        is_loaded = process.libraries_found > found_before
        if sign is None and not is_loaded:
            self._inherited.pop(name, None)
        if is_loaded or not isinstance(sign, _Unread):
            self._provisional.discard(name)

    def _as_hazard(self, name: str, sign: Sign) -> Hazard:
        is_certain = sign.stage != "uncertain"
        return self._inherited.get(name) or Hazard(
            name, sign.evidence, is_certain, self.origins.get(name)
        )

    def inherit(self) -> None:
        unread = dict.fromkeys(
            registry.backends() if self._pid in blind_forks else (), _NOT_LOOKED_AT
        )
        signs = {
            **unread,
            **self._uncertain,
            **dict.fromkeys(self.starting, _STARTING),
            **self._recorded,
        }
        for name, sign in signs.items():
            if isinstance(sign, _Unread) and name not in self._inherited:
                self._provisional.add(name)
            evidence = f"Inherited from process {self._pid}: {sign.evidence}"
            self._inherited.setdefault(name, self._as_hazard(name, sign.replace(evidence=evidence)))
        for state in (self.starting, self._uncertain, self._recorded):
            state.clear()
        self._pid = os.getpid()


tracker = Tracker()
after_fork(tracker.inherit)
