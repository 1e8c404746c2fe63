"""Notices in a worker that its template imported a package too early.

    os.environ["KERAS_BACKEND"] = "torch"
    import keras                            # The template's keras never saw that variable.

The worker stops at such a line. Its parent starts another, from a template that lacks it.
"""

import builtins
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

#: What the template has imported, and this worker's code has not yet asked for.
ahead: set[str] = set()
_began_with: list[object] = []


class _Stop(BaseException):
    pass


def begin() -> None:
    _began_with[:] = _configuration()


@contextmanager
def watching() -> Iterator[list[str]]:
    """If the block has to be stopped, this gives what it was about to import."""
    too_early: list[str] = []
    real, is_watching = builtins.__import__, bool(ahead)

    def __import__(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if is_watching and not level and (asked := _asked_for(name, fromlist or ())):
            if _configuration() != _began_with:
                too_early.extend(asked)
                raise _Stop
            ahead.difference_update(asked)
        return real(name, globals, locals, fromlist, level)

    if is_watching:
        builtins.__import__ = __import__
    try:
        with suppress(_Stop):
            yield too_early
    finally:
        is_watching = False  # Somebody may have wrapped it in turn.
        if builtins.__import__ is __import__:
            builtins.__import__ = real


def with_packages(module: str) -> list[str]:
    """For "a.b.c", these are "a", "a.b" and "a.b.c"."""
    parts = module.split(".")
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


def _asked_for(module: str, names: Sequence[str]) -> set[str]:
    return ahead.intersection([*with_packages(module), *(f"{module}.{name}" for name in names)])


def _configuration() -> list[object]:
    """What an import may depend on. gevent and eventlet show in the class of a socket."""
    return [dict(os.environ), set(map(str, sys.path)), os.stat(".").st_ino, socket.socket]
