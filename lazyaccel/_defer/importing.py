"""Knows which modules each thread is in the middle of importing, and tells when that changes."""

import sys
from _collections_abc import Callable
from _thread import _local

from .._host.forks import is_being_imported, may_import
from .._host.guest import hints

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

# Every first import passes through its private _load_unlocked. Unlike a finder or a wrapped loader,
# a wrapper there changes nothing that a module or another import hook can see.
_machinery: "hints.Any" = sys.modules["_frozen_importlib"]


#: It gets None just before an import joins `current()`, and the name just before it leaves.
Listener = Callable[[str | None], None]


class _Imports(_local):
    def __init__(self) -> None:
        self.specs: list[ModuleSpec] = []
        self.is_telling = False  # The listener may itself import.


_thread = _Imports()
_listeners: list[Listener] = []
_awaited: dict[str, list[Callable[[], object]]] = {}
_expected: dict[str, list[Callable[[], object]]] = {}
_is_installed = False


def current() -> "list[ModuleSpec]":
    """This thread's imports, outermost first. The list stays up to date."""
    return _thread.specs


def listen(listener: Listener) -> None:
    if listener not in _listeners:
        _listeners.append(listener)
    _install()


def before_import(module: str, callback: Callable[[], object]) -> None:
    """Call this just before the module's code runs, each time that it is imported."""
    _install()
    _expected.setdefault(module, []).append(callback)


def after_import(module: str, callback: Callable[[], object]) -> None:
    """Call this once, as soon as the module has been imported, or now if it has been."""
    _install()
    _awaited.setdefault(module, []).append(callback)
    if sys.modules.get(module) is not None:
        if is_being_imported(module):
            __import__(module)  # That waits if it is another thread that imports it.
        _announce(module)


def _announce(module: str) -> None:
    for callback in _awaited.pop(module, ()):
        callback()


def _install() -> None:
    global _is_installed
    if not _is_installed:
        _machinery._load_unlocked, _is_installed = _wrapped(_machinery._load_unlocked), True


def stop_listening(listener: Listener) -> None:
    global _is_installed
    if listener in _listeners:
        _listeners.remove(listener)
    is_outermost = getattr(_machinery._load_unlocked, "lazyaccel_tells", None) is _tell
    if is_outermost and not (_listeners or _awaited or _expected):
        _machinery._load_unlocked, _is_installed = _machinery._load_unlocked.lazyaccel_wraps, False


def _wrapped(load: "Callable[[ModuleSpec], object]") -> "Callable[[ModuleSpec], object]":
    def load_watched(spec: "ModuleSpec") -> object:
        for callback in _expected.get(spec.name, ()):
            callback()
        # The listener itself needs what lazyaccel imports.
        if _thread.is_telling or may_import(spec.name):
            module = load(spec)
        else:
            _tell(None)
            _thread.specs.append(spec)
            try:
                module = load(spec)
            finally:
                try:
                    _tell(spec.name)
                finally:
                    _thread.specs.pop()
        _announce(spec.name)
        return module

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
