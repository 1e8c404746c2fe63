"""Knows which modules each thread is in the middle of importing, and tells when that changes."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

# Every first import passes through its _load_unlocked. Unlike a wrapped loader, a wrapper there
# changes nothing that a module can see.
_machinery: Any = sys.modules["_frozen_importlib"]
# lazyaccel imports these while it holds `no_fork`, which the listener may need.
_IGNORED = {*sys.stdlib_module_names, "lazyaccel", "lazyaccel_plugins"}

#: By thread, outermost first.
in_progress: dict[int, list[ModuleSpec]] = {}

_listener: Callable[[str | None], None] | None = None
_is_installed = False


def current() -> list[ModuleSpec]:
    """This thread's imports."""
    return in_progress.get(threading.get_ident(), [])


def listen(listener: Callable[[str | None], None] | None) -> None:
    """Call `listener(None)` just before each import joins `current()`, and `listener(name)` just
    before it leaves. No listener stops that."""
    global _listener, _is_installed
    _listener = listener
    if listener and not _is_installed:
        _machinery._load_unlocked, _is_installed = _wrapped(_machinery._load_unlocked), True
    elif not listener and hasattr(_machinery._load_unlocked, "lazyaccel_wraps"):
        _machinery._load_unlocked, _is_installed = _machinery._load_unlocked.lazyaccel_wraps, False


def _wrapped(load: Callable[[ModuleSpec], object]) -> Callable[[ModuleSpec], object]:
    def load_watched(spec: ModuleSpec) -> object:
        listener = _listener
        if listener is None or spec.name.partition(".")[0] in _IGNORED:
            return load(spec)
        listener(None)
        thread = threading.get_ident()
        specs = in_progress.setdefault(thread, [])
        specs.append(spec)
        try:
            return load(spec)
        finally:
            try:
                listener(spec.name)
            finally:
                specs.pop()
                if not specs:
                    del in_progress[thread]

    # Tracebacks and a warning's stacklevel skip the import machinery, which they know by its file.
    file = _machinery._find_and_load.__code__.co_filename
    load_watched.__code__ = load_watched.__code__.replace(co_filename=file)
    load_watched.lazyaccel_wraps = load  # type: ignore[attr-defined]
    return load_watched
