"""Which environment variables belong to a machine, and so come and go with a snapshot."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from .. import _registry
from .._detect import OVERRIDE_VARIABLE

# OpenCL's settings name libraries to load. What they led to is replayed, and they are never set.
_SETTINGS_LOAD_CODE = ("opencl",)


def recorded() -> list[str]:
    """Every variable that an answer rests on."""
    backends = map(_registry.get, _registry.backends())
    names = (name for backend in backends for name in (*backend.masks, *backend.settings))
    return sorted({OVERRIDE_VARIABLE, *names})


def settable() -> list[str]:
    """Those that a stranger's file may set. Nothing is known of what a plugin's settings do."""
    names = {OVERRIDE_VARIABLE}
    for name in _registry.backends():
        backend = _registry.get(name)
        names.update(backend.masks)
        if name in _registry.BUILT_IN and name not in _SETTINGS_LOAD_CODE:
            names.update(backend.settings)
    return sorted(names)


@contextmanager
def changed(values: Mapping[str, str | None]) -> Iterator[None]:
    """Set variables, or unset those given None, and put all of them back afterwards."""
    before = {name: os.environ.get(name) for name in values}
    try:
        _assign(values)
        yield
    finally:
        _assign(before)


def _assign(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
