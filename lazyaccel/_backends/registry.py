"""Knows which backends there are, and puts questions to them so that none can raise.

scan() -> kept until refresh() -> "available": select() applies the masks
                               -> "unknown":   a framework is asked in a child
"""

import os
import sys

from .._host import packages
from .._host.cache import UntilRefresh, cached, forget_answers, once, watch_variables
from .._host.guest import PLUGINS, VariableError, load, swallow
from .._records import Inventory
from .base import Backend, Cpu
from .catalogue import ADDED, CATALOGUE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .._host.process import Process

CPU = "cpu"  # Queries take it as a backend, but it has no runtime and is not one of `backends()`.
_CPU = Cpu()
# What a machine's files could provoke in a backend that does not expect them.
_BUGS = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)
_RESERVED = (*CATALOGUE, CPU)

_loaded: dict[str, Backend] = {}  # the built-in ones that a question has reached
_registered: dict[str, tuple[Backend, Backend]] = {}  # each as it was given, and its Guarded

_from_torch = UntilRefresh()  # by name: the backends that only torch's add-ons know
_corrections = UntilRefresh()  # the detailed scans that showed a quick one to be wrong


def backends() -> tuple[str, ...]:
    """Return the names of all backends, in priority order, whether or not they are here.

    Example:
        >>> "rocm" in lazyaccel.backends()
        True
    """
    return (*third_parties(), *CATALOGUE)


def register(backend: Backend) -> None:
    """Add a backend to this process, ahead of plugins and of the built-in ones.

    Raises:
        TypeError, ValueError: It is malformed, or its name is taken.

    Example:
        >>> class Acme(lazyaccel.Backend):
        ...     name = "acme"
        ...     def scan(self, details):
        ...         return lazyaccel.Inventory("absent", "no Acme card was found")
        >>> lazyaccel.register(Acme())
        >>> lazyaccel.probe("acme").state
        'absent'
    """
    from .plugins import Guarded

    guarded = Guarded(backend)
    name = guarded.name
    if name in _RESERVED or _registered.setdefault(name, (backend, guarded))[0] is not backend:
        raise ValueError(f"the name {name!r} is taken: give the backend another")
    # Not clear_cache(): what has been read is still true, and may have taken a child.
    forget_answers()


def check_name(name: str, source: str = "backend") -> str:
    if not isinstance(name, str) or not (
        name in CATALOGUE or name in third_parties() or name in learn()
    ):
        raise ValueError(f"unknown {source} {name!r}: choose from {', '.join(backends())}")
    return name


def get(name: str) -> Backend:
    if name == CPU:
        return _CPU
    if check_name(name) not in CATALOGUE:
        from . import plugins

        known = _registered[name][1] if name in _registered else _from_torch.entries().get(name)
        backend: Backend = known or plugins.load(name)
        ADDED[name] = plugins.row_of(backend)
        return backend
    if name not in _loaded:
        backend = load(f"_backends.{name}").BACKEND
        watch_variables((*backend.masks, *backend.settings))
        _loaded[name] = backend
    return _loaded[name]


def may_have_started(name: str, process: "Process") -> bool:
    """Whether a backend's signs are worth reading."""
    if name not in CATALOGUE:
        get(name)
    row = CATALOGUE.get(name) or ADDED[name]
    return bool(
        not (row.libraries or row.modules)
        or process.libraries(*row.libraries)
        or any(module in sys.modules for module in row.modules)
        or (row.renamed_by and row.renamed_by in os.environ)
    )


def third_parties() -> tuple[str, ...]:
    try:
        plugins = _plugin_names()
    except OSError as error:
        swallow(error, strict=True)
        plugins = ()
    return tuple(dict.fromkeys((*_registered, *plugins, *_from_torch.entries())))


def learn() -> tuple[str, ...]:
    """Ask torch for the backends of add-ons that lazyaccel does not know. Return their names."""
    from . import builds

    try:
        add_ons = set(builds.torch_add_ons())
        if add_ons and not _from_torch.entries():
            known = (module for name in third_parties() for module in get(name).packages.values())
            if add_ons - {*builds.add_on_modules(), *known}:
                from .framework import unknown_backends

                if found := {each.name: each for each in unknown_backends((*backends(), CPU))}:
                    _from_torch.add(found)
    except OSError as error:
        swallow(error, strict=True)
    return tuple(_from_torch.entries())


@cached
def _plugin_names() -> tuple[str, ...]:
    if not packages.folders(PLUGINS):
        return ()
    from .plugins import discover

    return discover(_RESERVED)


def inventory(name: str, *, details: bool = False, masked: bool = True) -> Inventory:
    """A backend's devices, numbered under the present masks unless `masked` is false."""
    found = _inventory(name, details, masked)
    if details and found.state in ("broken", "unknown") and not found.devices:
        return _inventory(name, False, masked)  # Failing to learn details must not lose devices.
    return found


def _inventory(name: str, details: bool, masked: bool) -> Inventory:
    backend = get(name)
    try:
        settings, corrections = tuple(map(os.environ.get, backend.settings)), _corrections.entries()
        found: Inventory = corrections.get((name, settings)) or _scan(backend, details, settings)
        if found.lost and (name, settings) not in corrections:
            _corrections.add({(name, settings): found})
        if not found.lasting:
            forget_answers()
            found = backend.scan(details)
        if found.state == "available":
            return backend.select(found) if masked else found
        from . import builds

        if builds.may_know_better(name, found.state):
            from .framework import ask_frameworks

            return ask_frameworks(backend, found, masked)
        return found
    except VariableError:  # It says nothing about the machine.
        raise
    except (OSError, *_BUGS) as error:
        swallow(error, strict=True)
        forget_answers()  # It may pass, so no answer that rests on it may be kept.
        if isinstance(error, OSError):
            return Inventory("unknown", f"the machine could not be read: {error}")
        return Inventory("broken", f"looking for it raised {type(error).__name__}: {error}")


@once
def _scan(backend: Backend, details: bool, settings: tuple[str | None, ...]) -> Inventory:
    return backend.scan(details)
