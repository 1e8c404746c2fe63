"""Puts another machine in the real one's place."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from ..._backends import CATALOGUE
from ..._backends._model import Model
from ..._detect import builds, choice, registry
from ..._host import ROOT_VARIABLE, clear_cache
from ..._records import Build
from . import _format, _recorder, _variables

_MOST_DEVICES = 1024

Item = TypeVar("Item")
Snapshot = str | os.PathLike[str] | Mapping[str, Any]
Built = Iterable[str | Build] | Mapping[str, Iterable[str] | Mapping[str, str | None]]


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
    A list of `Build` records gives architectures too, for any package.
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
    machine["packages"] = {
        f"code:{package}": {
            name: {"toolkit": each.toolkit, "archs": each.archs} for name, each in backends.items()
        }
        for package, backends in wanted.items()
    }
    machine["packages"]["extensions"] = sorted({*wanted} - {*choice.known_packages()})
    for package in builds.PACKAGES:
        backends = wanted.get(package, {})
        machine["builds"][package] = {name: each.toolkit for name, each in backends.items()}
        # A recorded child's answer is reached only through the binding that gave it.
        module = builds.module_of(package)
        is_needed = package in builds.BINDINGS and machine["modules"].get(module, False)
        machine["modules"][module] = package in wanted or is_needed
    machine["modules"].update(dict.fromkeys(builds.add_on_modules(), False))
    for name in registry.backends():
        for package, module in registry.get(name).packages.items():
            machine["modules"][module] = name in wanted.get(package, ())


def _by_package(built: Built) -> dict[str, dict[str, Build]]:
    """Any spelling of `built` as {package: {backend: build}}."""
    wanted: dict[str, dict[str, Build]] = {}
    if isinstance(built, Mapping):
        for package in built:
            if package not in (known := choice.known_packages()):
                raise ValueError(f"unknown package {package!r}: choose from {', '.join(known)}")
            wanted[package] = {}
        listed = [Build(p, *pair) for p in built for pair in _with_versions(built[p]).items()]
    else:
        listed = [each if isinstance(each, Build) else _first_for(each) for each in _listed(built)]
    for build in listed:
        wanted.setdefault(_checked(build).package, {})[build.backend] = build
    return wanted


def _listed(items: Iterable[Item]) -> Iterable[Item]:
    if isinstance(items, str | Build):
        raise ValueError(f"built takes lists of backends: write [{items!r}]")
    return items


def _with_versions(backends: Iterable[str] | Mapping[str, str | None]) -> dict[str, str | None]:
    return dict(backends) if isinstance(backends, Mapping) else dict.fromkeys(_listed(backends))


def _first_for(backend: str) -> Build:
    if not (builders := _builders(backend)):
        raise ValueError(f"no package can be built for {backend}: it names none")
    return Build(builders[0], backend)


def _checked(build: Build) -> Build:
    package, builders = build.package, _builders(build.backend)
    if package in choice.known_packages():
        if package not in builders:
            raise ValueError(
                f"{package} has no build for {build.backend}: choose from {', '.join(builders)}"
            )
    elif not str(package).isidentifier() or build.backend not in CATALOGUE:
        raise ValueError(f"{build!r} needs a name that can be imported, and a built-in backend")
    if not isinstance(build.toolkit, str | None):
        raise ValueError(f"a toolkit's version is text, such as '13.0', not {build.toolkit!r}")
    archs = () if build.archs is None else build.archs
    if not isinstance(archs, tuple | list) or not all(isinstance(each, str) for each in archs):
        raise ValueError(f"archs is a tuple such as ('sm_90',), not {archs!r}")
    return build


def _builders(backend: str) -> list[str]:
    """The packages that can be built for a backend, torch first."""
    known = (name for name in builds.PACKAGES if backend in builds.possible_backends(name))
    return [*known, *registry.get(backend).packages]
