"""Which environment variables belong to a machine, and so come and go with a snapshot."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from .. import _registry
from .._choice import OVERRIDE_VARIABLE
from .._launch import _mark

# OpenCL's settings name libraries to load. What they led to is replayed, and they are never set.
_SETTINGS_LOAD_CODE = ("opencl",)


def relevant(env: Mapping[str, str]) -> dict[str, str]:
    """The variables in `env` that an answer rests on."""
    backends = map(_registry.get, _registry.backends())
    names = (name for backend in backends for name in (*backend.masks, *backend.settings))
    return _only({OVERRIDE_VARIABLE, *names}, env)


def settable(env: Mapping[str, str]) -> dict[str, str]:
    """The variables in `env` that a stranger's file may set."""
    return _only(settable_names(), env)


def settable_names() -> list[str]:
    names = {OVERRIDE_VARIABLE}
    for name in _registry.backends():
        backend = _registry.get(name)
        names.update(backend.masks)
        # Nothing is known of what a plugin's settings do.
        if name in _registry.BUILT_IN and name not in _SETTINGS_LOAD_CODE:
            names.update(backend.settings)
    return sorted(names)


@contextmanager
def instead_of_the_hosts(values: Mapping[str, str]) -> Iterator[None]:
    """Unset the host's masks and set `values`. Afterwards undo that, and any pinning as well.

    Not the whole environment: a library imported meanwhile may need what it has put there.
    """
    before = dict(os.environ)
    touched = [*settable(before), _mark.VARIABLE, *values]
    try:
        _assign({name: values.get(name) for name in touched})
        yield
    finally:
        for mark in filter(None, map(_mark.in_force, _registry.backends())):
            touched += mark.masks
        _assign({name: before.get(name) for name in (*touched, *settable(os.environ))})


def _only(names: Iterable[str], env: Mapping[str, str]) -> dict[str, str]:
    # NAME_3 is the same setting for one device.
    pattern = re.compile(f"(?:{'|'.join(map(re.escape, names))})(?:_[0-9]{{1,4}})?")
    return {name: env[name] for name in sorted(env) if pattern.fullmatch(name)}


def _assign(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
