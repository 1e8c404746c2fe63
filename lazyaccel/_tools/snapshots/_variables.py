"""Which environment variables belong to a machine, and so come and go with a snapshot."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from ..._detect import registry
from ..._detect.choice import OVERRIDE_VARIABLE
from ..._host import no_fork
from ..._workers.launch import pinned_variables

# For each simulation under way, oldest first, the environment before it and what it changed.
_undo: dict[object, tuple[dict[str, str], set[str]]] = {}


def relevant(env: Mapping[str, str]) -> dict[str, str]:
    """The variables in `env` that an answer rests on."""
    backends = map(registry.get, registry.backends())
    names = (name for backend in backends for name in (*backend.masks, *backend.settings))
    return _only({OVERRIDE_VARIABLE, *names}, env)


def settable(env: Mapping[str, str]) -> dict[str, str]:
    """The variables in `env` that a stranger's file may set."""
    return _only(settable_names(), env)


def settable_names() -> list[str]:
    names = {OVERRIDE_VARIABLE}
    for name in registry.backends():
        backend = registry.get(name)
        names.update(backend.masks, backend.tools().inert_settings)
    return sorted(names)


def instead_of_the_hosts(values: Mapping[str, str]) -> dict[str, str | None]:
    """The changes that unset the host's masks and pinning, and set `values`."""
    return {**dict.fromkeys([*settable(os.environ), *pinned_variables()]), **values}


@contextmanager
def applied(changes: Mapping[str, str | None]) -> Iterator[None]:
    """Make the changes. Afterwards undo them, and any masking or pinning done meanwhile.

    Not the whole environment: a library imported meanwhile may need what it has put there.
    """
    block = object()
    with no_fork:
        _undo[block] = (dict(os.environ), set(changes))
    try:
        _assign(changes)
        yield
    finally:
        touched = {*settable(os.environ), *pinned_variables()}
        with no_fork:
            later = list(_undo)[list(_undo).index(block) + 1 :]
            before, changed = _undo.pop(block)
            if later:  # Blocks overlap, so it is the next one that goes back to this one's start.
                _undo[later[0]] = (before, changed | _undo[later[0]][1])
            else:
                _assign({name: before.get(name) for name in changed | touched})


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
