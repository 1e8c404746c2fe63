"""Snapshots of machines, and the simulation that puts one in the real machine's place."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from .. import _builds, _registry
from .._host import ROOT_VARIABLE, clear_cache, replay
from . import _format, _variables
from ._models import MODELS, Model
from ._variables import settable, settable_names

__all__ = ["settable", "settable_names", "simulate"]

_MOST_DEVICES = 1024

Built = Iterable[str] | Mapping[str, Iterable[str] | Mapping[str, str | None]]


@contextmanager
def simulate(
    snapshot: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    *,
    built: Built | None = None,
    env: Mapping[str, str] | None = None,
    **counts: int,
) -> Iterator[None]:
    """Make this process and its children see another machine, until the block ends.

    The machine is a `snapshot` (a file, or its parsed JSON), or has so many devices of each
    backend, as in `simulate(cuda=8)`; `simulate()` has none. `built` replaces the installed
    packages: `["rocm"]` is a torch built for ROCm, and `{"jax": ["cuda"]}` names the package.
    The host's masks are unset meanwhile, and `env` sets variables of your own.
    """
    for name, value in (env or {}).items():
        if not isinstance(value, str):
            raise ValueError(f"in env, {name} must be text, not {value!r}")
    machine = _machine(snapshot, counts)
    if built is not None:
        _install(machine, built)
    variables = {**settable(machine["env"]), **(env or {})}
    with (
        replay.root_holding(machine) as root,
        _variables.instead_of_the_hosts({**variables, ROOT_VARIABLE: root}),
    ):
        try:
            yield
        finally:
            clear_cache()


def _machine(
    snapshot: str | os.PathLike[str] | Mapping[str, Any] | None, counts: Mapping[str, int]
) -> dict[str, Any]:
    if snapshot is None:
        return _model(counts)
    if not isinstance(snapshot, str | os.PathLike | Mapping):
        raise ValueError(
            f"a snapshot is a path or parsed JSON, not {snapshot!r}. "
            "A count needs its backend, as in simulate(cuda=8)."
        )
    if counts:
        raise ValueError("simulate() takes a snapshot or counts of devices, not both")
    return _format.check(snapshot) if isinstance(snapshot, Mapping) else _format.load(snapshot)


def _model(counts: Mapping[str, int]) -> dict[str, Any]:
    for name, count in counts.items():
        if name not in MODELS:
            raise ValueError(f"cannot simulate {name!r}: choose from {', '.join(MODELS)}")
        if type(count) is not int or not 0 <= count <= _MOST_DEVICES:
            raise ValueError(f"{name} must be a count from 0 to {_MOST_DEVICES}, not {count!r}")
    model = Model(_format.blank())
    for name, lay_out in MODELS.items():  # in one order, so that addresses are repeatable
        if counts.get(name):
            lay_out(model, counts[name])
    return model.snapshot


def _install(machine: dict[str, Any], built: Built) -> None:
    """Replace the installed packages."""
    wanted = _by_package(built)
    for package in _builds.PACKAGES:
        machine["builds"][package] = wanted.get(package, {})
        # A recorded child's answer is reached only through the binding that gave it.
        module = _builds.module_of(package)
        is_needed = package in _builds.BINDINGS and machine["modules"].get(module, False)
        machine["modules"][module] = package in wanted or is_needed
    for add_ons in _builds.ADD_ONS.values():
        machine["modules"].update(dict.fromkeys(add_ons, False))
    for name in _registry.backends():
        for package, module in _registry.get(name).packages.items():
            machine["modules"][module] = name in wanted.get(package, ())


def _by_package(built: Built) -> dict[str, dict[str, str | None]]:
    """Any spelling of `built` as {package: {backend: toolkit version}}."""
    wanted: dict[str, dict[str, str | None]] = {}
    if not isinstance(built, Mapping):
        for backend in _with_versions(built):
            if not (builders := _builders(backend)):
                raise ValueError(f"no package can be built for {backend}: it names none")
            wanted.setdefault(builders[0], {})[backend] = None
        return wanted
    for package, backends in built.items():
        if package not in (known := _registry.known_packages()):
            raise ValueError(f"unknown package {package!r}: choose from {', '.join(known)}")
        wanted[package] = _with_versions(backends)
        for backend in wanted[package]:
            if package not in (builders := _builders(backend)):
                raise ValueError(
                    f"{package} has no build for {backend}: choose from {', '.join(builders)}"
                )
    return wanted


def _with_versions(backends: Iterable[str] | Mapping[str, str | None]) -> dict[str, str | None]:
    if isinstance(backends, str):
        raise ValueError(f"built takes lists of backends: write [{backends!r}]")
    versions = dict(backends) if isinstance(backends, Mapping) else dict.fromkeys(backends)
    for version in versions.values():
        if not isinstance(version, str | None):
            raise ValueError(f"a toolkit's version is text, such as '13.0', not {version!r}")
    return versions


def _builders(backend: str) -> list[str]:
    """The packages that can be built for a backend, torch first."""
    known = (name for name in _builds.PACKAGES if backend in _builds.possible_backends(name))
    return [*known, *_registry.get(backend).packages]
