"""The only code that touches the outside: files, this process and child processes.

Here is the state that all of it shares, and that a fork must leave in order: the cache of what
the machine said, and the `no_fork` lock. They share a file because each module on the
import path costs about 0.2 ms.
"""

import os
from _thread import RLock, get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Hashable, Iterable
    from typing import Any, TypeVar

    Function = TypeVar("Function", bound=Callable[..., Any])

ROOT_VARIABLE = "LAZYACCEL_ROOT"

_values: "dict[Hashable, Any]" = {}
_locks: "dict[Hashable, RLock]" = {}

# Conclusions drawn from the cached values and from variables; see Watch.
conclusions: "dict[Hashable, Watch]" = {}
# The processes, of this one and its ancestors, that could not be looked at before their last fork.
blind_forks: set[int] = set()


class VariableError(ValueError):
    """One of lazyaccel's own variables makes no sense. No backend is to blame for that."""


def cached(function: "Function") -> "Function":
    """Run `function` once for each machine root and set of arguments, even across threads."""

    def lookup(*arguments: "Hashable") -> "Any":
        key = (function, os.environ.get(ROOT_VARIABLE), arguments)
        with RLock() if no_fork.is_forking() else _locks.setdefault(key, RLock()):
            values = _values  # A clear_cache() meanwhile must not keep what was read before it.
            if key not in values:
                values[key] = function(*arguments)
            return values[key]

    lookup.__doc__ = function.__doc__
    return lookup  # type: ignore[return-value]


def clear_cache() -> None:
    """Forget everything."""
    global _values
    _values = {}
    conclusions.clear()


class Watch:
    """A conclusion, with the variables that it rests on."""

    value: "Any" = None

    def __init__(self) -> None:
        # A miss in os.environ raises and catches twice, which costs more than all the rest of a
        # warm query. Its backing dict is read instead, where there is one.
        self._environ = os.environ
        self._backing = backing = getattr(os.environ, "_data", os.environ)
        self._unset: list[Any] = []
        self._set: dict[Any, Any] = {}
        self._settled_in: object = None
        # Live views, so that checking runs no Python loop.
        self._lacks = backing.keys().isdisjoint
        self._now, self._then = backing.items(), self._set.items()
        self.add([ROOT_VARIABLE])

    def add(self, variables: "Iterable[str]") -> None:
        """Note the present values. Call it before reading them, so that no change is missed."""
        for name in variables:
            key = name if self._backing is self._environ else self._environ.encodekey(name)
            if (value := self._backing.get(key)) is None:
                self._unset.append(key)
            else:
                self._set.setdefault(key, value)

    def settle(self, value: "Any") -> None:
        self.value = value
        self._settled_in = self._environ

    def holds(self) -> bool:
        """Whether the value is there and every variable is as it was."""
        return (
            os.environ is self._settled_in and self._lacks(self._unset) and self._then <= self._now
        )


class _ForkLock:
    """Held around work that a forked child must not inherit half done.

    That is above all a late import: a child that inherits a module's import lock from another
    thread waits for it for ever. Never hold it around a user's code, or while waiting.

    A thread that is about to fork waits for nothing without bound. Other libraries' fork hooks
    have by then taken their locks, such as logging's, and the holder of this one may need those.
    """

    PATIENCE = 5.0  # seconds

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = RLock()
        self._patience: dict[int, float] = {}  # of each thread that is about to fork

    # `with` gets the lock's own methods: Ctrl-C could strike in ours, and leave it held for ever.
    @property
    def __enter__(self) -> "Callable[[], object]":
        return self._acquire_in_time if self.is_forking() else self._lock.__enter__

    @property
    def __exit__(self) -> "Callable[..., None]":
        return self._lock.__exit__

    def is_forking(self) -> bool:
        return get_ident() in self._patience

    def begin_fork(self) -> None:
        self._patience[get_ident()] = self.PATIENCE

    def hold(self) -> None:
        self._lock.acquire(timeout=self._patience.pop(get_ident(), self.PATIENCE))

    def _acquire_in_time(self) -> None:
        if not self._lock.acquire(timeout=self._patience[get_ident()]):
            self._patience[get_ident()] = 0
            raise TimeoutError("another thread is stuck in an import")

    def let_go(self) -> None:
        try:
            self._lock.release()
        except RuntimeError:  # hold() gave up
            pass


no_fork = _ForkLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=no_fork.hold, after_in_parent=no_fork.let_go, after_in_child=no_fork.reset
    )
    # The threads that held these locks do not exist in the child.
    os.register_at_fork(after_in_child=_locks.clear)
