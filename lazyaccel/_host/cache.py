"""Keeps what has been read of the machine, and the answers that follow from it.

What is read, such as the hardware or a build, lasts until `refresh()`. An answer also depends on
the masks, so it lasts only while the watched variables keep their values.
"""

import os
from _collections_abc import Callable, Hashable, Iterable
from _thread import RLock, get_ident

from .files import ROOT_VARIABLE, on_real_machine, root
from .forks import after_fork
from .guest import hints, on_shortage

_read: "dict[Hashable, hints.Any]" = {}
_locks: dict[Hashable, RLock] = {}
_answers: "dict[Hashable, _Answer]" = {}
_watched = {ROOT_VARIABLE}
#: Each is called when `refresh()` has emptied the cache.
on_refresh: list[Callable[[], object]] = []


def cached(function: "hints.Function") -> "hints.Function":
    """Keep what `function` reads, for each machine and set of arguments, until `refresh()`."""

    def lookup(*arguments: Hashable) -> object:
        # If refresh() runs meanwhile, the result goes into the dict that it has discarded.
        key, kept = (function, root(), arguments), _read
        return kept[key] if key in kept else kept.setdefault(key, function(*arguments))

    return lookup  # type: ignore[return-value]


def once(function: "hints.Function") -> "hints.Function":
    """Like `cached`, for what may start a child: other threads wait for the first one's result."""
    remembered = cached(function)

    def lookup(*arguments: Hashable) -> object:
        with _locks.setdefault((function, arguments), RLock()):
            return remembered(*arguments)

    return lookup  # type: ignore[return-value]


class UntilRefresh:
    """A dict that is filled in bit by bit. Each machine has its own, and `refresh()` empties it."""

    def entries(self) -> "dict[hints.Any, hints.Any]":
        entries: dict[hints.Any, hints.Any] = _read.setdefault((self, root()), {})
        return entries

    def add(self, entries: "dict[hints.Any, hints.Any]") -> None:
        """Add entries that may change answers which have already been given."""
        try:
            self.entries().update(entries)
        finally:
            forget_answers()


def cached_until_variables_change(function: "hints.Function") -> "hints.Function":
    """Keep an answer that depends on masks, for as long as no watched variable changes."""

    def lookup(*arguments: Hashable) -> object:
        try:
            kept = _answers[function, arguments]
            if os.environ is kept.environ and kept.lacks(kept.unset) and kept.then <= kept.now:
                return kept.value
        except KeyError:
            pass
        except TypeError:  # An argument cannot be hashed, for which it has the better error.
            return function(*arguments)
        if get_ident() in on_real_machine:
            return function(*arguments)
        # It is stored first, so that a call of forget_answers() meanwhile discards it.
        kept = _answers[function, arguments] = _Answer()
        return kept.work_out(lambda: function(*arguments))

    return lookup  # type: ignore[return-value]


class _Answer:
    """A value, with the watched variables as they were when it was worked out."""

    environ: object = None  # None until there is a value

    def work_out(self, function: Callable[[], object]) -> object:
        # os.environ raises and catches twice for each unset name, and a dozen of those would make
        # a repeated query slower than torch's own. So this keeps live views of the private dict
        # behind it, which only C code compares. Without that dict, the public mapping serves.
        environ = os.environ
        backing = getattr(environ, "_data", environ)
        keys = tuple(_watched) if backing is environ else map(environ.encodekey, tuple(_watched))
        values = {key: backing.get(key) for key in keys}
        self.unset = [key for key, value in values.items() if value is None]
        self.then = {key: value for key, value in values.items() if value is not None}.items()
        self.now, self.lacks = backing.items(), backing.keys().isdisjoint
        self.value = function()
        self.environ = environ
        return self.value


def watch_variables(names: Iterable[str]) -> None:
    """From now on, answers depend on these variables too."""
    _watched.update(names)
    _answers.clear()


def watched_values() -> frozenset[tuple[str, str | None, bytes | None]]:
    """Each variable that is set, as Python sees it and as C does, where `os.putenv` writes."""
    from .system import native_variable

    both = ((name, os.environ.get(name), native_variable(name)) for name in tuple(_watched))
    return frozenset(each for each in both if each[1:] != (None, None))


def forget_answers() -> None:
    """Keep no answer, not even one under way. Call it on meeting what may change by itself."""
    _answers.clear()


def clear_cache() -> None:
    global _read
    _read = {}
    _answers.clear()
    for callback in on_refresh:
        callback()


after_fork(_locks.clear)
on_shortage.append(forget_answers)
