"""Knows which modules each thread is in the middle of importing, and tells when that changes."""

import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

from .._host.forks import may_import

# Every first import passes through its private _load_unlocked. Unlike a finder or a wrapped loader,
# a wrapper there changes nothing that a module or another import hook can see.
_machinery: Any = sys.modules["_frozen_importlib"]


#: It gets None just before an import joins `current()`, and the name just before it leaves.
Listener = Callable[[str | None], None]


class _Imports(threading.local):
    def __init__(self) -> None:
        self.specs: list[ModuleSpec] = []
        self.is_telling = False  # The listener may itself import.


_thread = _Imports()
_listeners: list[Listener] = []
_is_installed = False


def current() -> list[ModuleSpec]:
    """This thread's imports, outermost first. The list stays up to date."""
    return _thread.specs


def listen(listener: Listener) -> None:
    global _is_installed
    if listener not in _listeners:
        _listeners.append(listener)
    if not _is_installed:
        _machinery._load_unlocked, _is_installed = _wrapped(_machinery._load_unlocked), True


def stop_listening(listener: Listener) -> None:
    global _is_installed
    if listener in _listeners:
        _listeners.remove(listener)
    if not _listeners and getattr(_machinery._load_unlocked, "lazyaccel_tells", None) is _tell:
        _machinery._load_unlocked, _is_installed = _machinery._load_unlocked.lazyaccel_wraps, False


def _wrapped(load: Callable[[ModuleSpec], object]) -> Callable[[ModuleSpec], object]:
    def load_watched(spec: ModuleSpec) -> object:
        # The listener itself needs what lazyaccel imports.
        if _thread.is_telling or may_import(spec.name):
            return load(spec)
        _tell(None)
        _thread.specs.append(spec)
        try:
            return load(spec)
        finally:
            try:
                _tell(spec.name)
            finally:
                _thread.specs.pop()

    # Tracebacks and a warning's stacklevel skip the import machinery, which they know by its file.
    file = _machinery._find_and_load.__code__.co_filename
    load_watched.__code__ = load_watched.__code__.replace(co_filename=file)
    vars(load_watched).update(lazyaccel_wraps=load, lazyaccel_tells=_tell)
    return load_watched


def _tell(finished: str | None) -> None:
    for listener in tuple(_listeners):
        try:
            _thread.is_telling = True
            listener(finished)
        finally:
            _thread.is_telling = False
