"""Puts another machine in the real one's place."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..._backends import CATALOGUE
from ..._backends._model import Model
from ..._detect import builds, choice, registry
from ..._host import ROOT_VARIABLE, clear_cache
from . import _format, _recorder, _variables

_MOST_DEVICES = 1024

Snapshot = str | os.PathLike[str] | Mapping[str, Any]
Built = Iterable[str] | Mapping[str, Iterable[str] | Mapping[str, str | None]]


@contextmanager
def simulate(
    snapshot: Snapshot | None = None,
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

    Raises:
        ValueError: The snapshot is malformed, or an argument makes no sense.
    """
    with (
        simulated_environment(snapshot, built, env or {}, counts) as changes,
        _variables.applied(changes),
    ):
        try:
            yield
        finally:
            clear_cache()


@contextmanager
def simulated_environment(
    snapshot: Snapshot | None,
    built: Built | None,
    env: Mapping[str, str],
    counts: Mapping[str, int],
) -> Iterator[dict[str, str | None]]:
    """The changes to its environment that would show a process that machine. None is made."""
    for name, value in env.items():
        if not isinstance(value, str):
            raise ValueError(f"in env, {name} must be text, not {value!r}")
    machine = _machine(snapshot, counts)
    if built is not None:
        _install(machine, built)
    with _recorder.root_holding(machine) as root:
        variables = {**_variables.settable(machine["env"]), **env, ROOT_VARIABLE: root}
        yield _variables.instead_of_the_hosts(variables)


def _machine(snapshot: Snapshot | None, counts: Mapping[str, int]) -> dict[str, Any]:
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
    found = {name: registry.get(name).tools().model for name in registry.backends()}
    models = {name: lay_out for name, lay_out in found.items() if lay_out}
    for name, count in counts.items():
        if name not in models:
            raise ValueError(f"cannot simulate {name!r}: choose from {', '.join(models)}")
        if type(count) is not int or not 0 <= count <= _MOST_DEVICES:
            raise ValueError(f"{name} must be a count from 0 to {_MOST_DEVICES}, not {count!r}")
    model = Model(_format.blank())
    for name, lay_out in models.items():  # in one order, so that addresses are repeatable
        if counts.get(name):
            lay_out(model, counts[name])
    return model.snapshot


def _install(machine: dict[str, Any], built: Built) -> None:
    """Replace the installed packages."""
    wanted = _by_package(built)
    for package in builds.PACKAGES:
        machine["builds"][package] = wanted.get(package, {})
        # A recorded child's answer is reached only through the binding that gave it.
        module = builds.module_of(package)
        is_needed = package in builds.BINDINGS and machine["modules"].get(module, False)
        machine["modules"][module] = package in wanted or is_needed
    for vendor in CATALOGUE.values():
        for add_ons in vendor.add_ons.values():
            machine["modules"].update(dict.fromkeys(add_ons, False))
    for name in registry.backends():
        for package, module in registry.get(name).packages.items():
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
        if package not in (known := choice.known_packages()):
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
    known = (name for name in builds.PACKAGES if backend in builds.possible_backends(name))
    return [*known, *registry.get(backend).packages]
