"""Remembers what the machine said until `clear()`, or until the environment changes."""

from __future__ import annotations

import os
from _thread import RLock

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Hashable, Iterable
    from typing import Any, TypeVar

    Function = TypeVar("Function", bound=Callable[..., Any])

ROOT_VARIABLE = "LAZYACCEL_ROOT"

_values: dict[Hashable, Any] = {}
_locks: dict[Hashable, RLock] = {}

# Conclusions drawn from the cached values and from variables; see Watch.
conclusions: dict[Hashable, Watch] = {}


def cached(function: Function) -> Function:
    """Run `function` once for each machine root and set of arguments, even across threads."""

    def lookup(*arguments: Hashable) -> Any:
        key = (function, os.environ.get(ROOT_VARIABLE), arguments)
        with _locks.setdefault(key, RLock()):
            values = _values  # A clear() meanwhile must not keep what was read before it.
            if key not in values:
                values[key] = function(*arguments)
            return values[key]

    lookup.__doc__ = function.__doc__
    return lookup  # type: ignore[return-value]


def clear() -> None:
    """Forget everything."""
    global _values
    _values = {}
    conclusions.clear()


class Watch:
    """A conclusion, with the variables that it rests on."""

    __slots__ = ("_backing", "_environ", "_seen", "settled", "value")

    def __init__(self) -> None:
        self.settled = False
        self.value: Any = None
        # A miss in os.environ raises and catches twice, which costs more than all the rest of a
        # warm query. Its backing dict is read instead, where there is one.
        self._environ = os.environ
        self._backing = getattr(os.environ, "_data", os.environ)
        self._seen: list[tuple[Any, Any]] = []
        self.add([ROOT_VARIABLE])

    def add(self, variables: Iterable[str]) -> None:
        """Note the present values. Call it before reading them, so that no change is missed."""
        for name in variables:
            key = name if self._backing is self._environ else self._environ.encodekey(name)
            self._seen.append((key, self._backing.get(key)))

    def holds(self) -> bool:
        """Whether the value is there and every variable is as it was."""
        backing = self._backing
        for key, value in self._seen:
            if backing.get(key) != value:
                return False
        return self.settled and os.environ is self._environ


if hasattr(os, "register_at_fork"):
    # The threads that held these locks do not exist in the child.
    os.register_at_fork(after_in_child=_locks.clear)
