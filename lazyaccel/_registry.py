"""Knows which backends there are, and puts questions to them so that none can raise."""

import os
import sys

from . import _builds
from ._host import VariableError, cached, conclusions, no_fork, packages

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._backends import Backend
    from ._plugins import Guarded
    from ._records import Inventory

# By priority. Each is a module of _backends with a BACKEND, imported when a question reaches it.
BUILT_IN = ("mtia", "cuda", "rocm", "xpu", "hpu", "npu", "neuron", "tpu", "mps", "opencl")
_RESERVED = (*BUILT_IN, "cpu")
_NAMESPACE = "lazyaccel_plugins"

_imported: "dict[str, Backend]" = {}
_registered: "dict[str, Guarded]" = {}


def backends() -> tuple[str, ...]:
    """The names of all backends, in priority order."""
    return (*_third_parties(), *BUILT_IN)


def register(backend: "Backend") -> None:
    """Add a backend to this process, ahead of plugins and of the built-in ones."""
    with no_fork:
        from ._plugins import Guarded
    guarded = Guarded(backend)
    name = guarded.name
    if name in _RESERVED or _registered.setdefault(name, guarded).backend is not backend:
        raise ValueError(f"the name {name!r} is taken: give the backend another")
    # Nothing else rests on which backends there are, and a probe's child must not run again.
    conclusions.clear()


def check_name(name: str, source: str = "backend") -> str:
    if name not in BUILT_IN and name not in _third_parties():
        raise ValueError(f"unknown {source} {name!r}: choose from {', '.join(backends())}")
    return name


def get(name: str) -> "Backend":
    if check_name(name) not in BUILT_IN:
        with no_fork:
            from ._plugins import load
        return _registered.get(name) or load(_NAMESPACE, name)
    if name not in _imported:
        module = f"{__package__}._backends.{name}"
        with no_fork:
            __import__(module)
        _imported[name] = sys.modules[module].BACKEND
    return _imported[name]


def is_last_resort(name: str) -> bool:
    try:
        return get(name)._last_resort
    except OSError:  # Its module cannot be loaded, which inventory() will say.
        return False


def _third_parties() -> tuple[str, ...]:
    try:
        plugins = _plugin_names()
    except OSError:
        conclusions.clear()
        plugins = ()
    return tuple(dict.fromkeys((*_registered, *plugins))) if _registered else plugins


@cached
def _plugin_names() -> tuple[str, ...]:
    if not packages.folders(_NAMESPACE):
        return ()
    with no_fork:
        from ._plugins import discover
    return discover(_NAMESPACE, _RESERVED)


def known_packages() -> tuple[str, ...]:
    """Every package whose build can be read."""
    extra = [package for name in _third_parties() for package in get(name).packages]
    return tuple(dict.fromkeys((*_builds.PACKAGES, *extra))) if extra else _builds.PACKAGES


def is_built(name: str, package: str) -> bool:
    try:
        if name in BUILT_IN:
            return package in _builds.PACKAGES and _builds.is_built(name, package)
        module = get(name).packages.get(package)
        return module is not None and (not module or packages.is_installed(module))
    except OSError:
        conclusions.clear()
        return False


def built_by(name: str) -> tuple[str, ...]:
    """The installed packages that were built for a backend."""
    return tuple(package for package in known_packages() if is_built(name, package))


def inventory(name: str, *, details: bool = False, masked: bool = True) -> "Inventory":
    """A backend's devices, numbered under the present masks unless `masked` is false."""
    check_name(name)
    with no_fork:
        from ._records import Inventory
    try:
        backend = get(name)
        if backend._changes_on_start:
            found = backend.scan(details)
        else:
            found = _scan(backend, details, tuple(map(os.environ.get, backend.settings)))
        return backend.select(found) if masked and found.state == "available" else found
    except VariableError:
        raise
    except Exception as error:
        conclusions.clear()  # It may pass, so nothing may be remembered on its account.
        if isinstance(error, OSError):
            return Inventory("unknown", f"the machine could not be read: {error}")
        return Inventory("broken", f"looking for it raised {type(error).__name__}: {error}")


@cached
def _scan(backend: "Backend", details: bool, settings: tuple[str | None, ...]) -> "Inventory":
    return backend.scan(details)
