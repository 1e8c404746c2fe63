"""Knows which backends there are, and puts questions to them so that none can raise."""

from __future__ import annotations

import os
import sys

from . import _builds
from ._backends import Backend
from ._host import cache, no_fork, packages
from ._records import Inventory

# By priority. Each is a module of _backends with a BACKEND, imported when a question reaches it.
BUILT_IN = ("cuda", "rocm", "opencl")

_registered: dict[str, Backend] = {}


def backends() -> tuple[str, ...]:
    """The names of all backends, in priority order."""
    return (*_registered, *BUILT_IN)


def check_name(name: str, source: str = "backend") -> str:
    if name not in backends():
        raise ValueError(f"unknown {source} {name!r}: choose from {', '.join(backends())}")
    return name


def get(name: str) -> Backend:
    if check_name(name) in _registered:
        return _registered[name]
    module = f"{__package__}._backends.{name}"
    with no_fork:
        __import__(module)
    backend: Backend = sys.modules[module].BACKEND
    return backend


def known_packages() -> tuple[str, ...]:
    """Every package whose build can be read."""
    extra = (package for backend in _registered.values() for package in backend.packages)
    return tuple(dict.fromkeys((*_builds.PACKAGES, *extra)))


def is_built(name: str, package: str) -> bool:
    try:
        if name in _registered:
            module = _registered[name].packages.get(package)
            return module is not None and packages.is_installed(module)
        return package in _builds.PACKAGES and _builds.is_built(name, package)
    except OSError:
        cache.conclusions.clear()
        return False


def built_by(name: str) -> tuple[str, ...]:
    """The installed packages that were built for a backend."""
    return tuple(package for package in known_packages() if is_built(name, package))


def inventory(name: str, *, details: bool = False, masked: bool = True) -> Inventory:
    """A backend's devices, numbered under the present masks unless `masked` is false."""
    check_name(name)
    try:
        backend = get(name)
        found = _scan(backend, details, tuple(map(os.environ.get, backend.settings)))
        return backend.select(found) if masked and found.state == "available" else found
    except Exception as error:
        cache.conclusions.clear()  # It may pass, so nothing may be remembered on its account.
        if isinstance(error, OSError):
            return Inventory("unknown", f"the machine could not be read: {error}")
        return Inventory("broken", f"looking for it raised {type(error).__name__}: {error}")


@cache.cached
def _scan(backend: Backend, details: bool, settings: tuple[str | None, ...]) -> Inventory:
    return backend.scan(details)
