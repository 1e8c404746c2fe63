"""Puts another machine in the real one's place."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from ... import _detect
from ..._backends import builds, registry
from ..._backends.catalogue import CATALOGUE
from ..._detect import OVERRIDE_VARIABLE
from ..._errors import LazyAccelError
from ..._host import files
from ..._host.cache import clear_cache
from ..._host.files import ROOT_VARIABLE
from ..._host.forks import no_fork
from ..._host.replay import LEFT_OPEN
from ..._records import Build
from ..extensions import possible_backends
from ..vendors import Model
from . import _format

_MOST_DEVICES = 1024

Item = TypeVar("Item")
Snapshot = str | os.PathLike[str] | Mapping[str, Any]
Counts = Mapping[str, int | Sequence[str]]
Built = Iterable[str | Build] | Mapping[str, Iterable[str] | Mapping[str, str | None]]

# For each simulation under way, oldest first, the environment before it and what it changed.
_undo: dict[object, tuple[dict[str, str], set[str]]] = {}


class NoFolderError(LazyAccelError, OSError):
    """There is nowhere to write a recording."""


@contextmanager
def simulate(
    snapshot: Snapshot | None = None,
    *,
    built: Built | None = None,
    env: Mapping[str, str] | None = None,
    **counts: int | Sequence[str],
) -> Iterator[None]:
    """Make this process and its children see another machine, until the block ends.

    The machine is a `snapshot` (a file, or its parsed JSON), or has a count or a list of models
    for each backend. `simulate()` has no devices. A model can have MIG profiles after a colon.

    `built` replaces the installed packages: `["rocm"]` is a torch built for ROCm, and
    `{"jax": ["cuda"]}` names the package. A list of `Build` records gives architectures too.
    The host's masks are unset meanwhile, and `env` sets variables of your own.

    Raises:
        ValueError: The snapshot is malformed, or an argument makes no sense.

    Example:
        >>> with simulate(cuda=["T4", "H100"], built=["cuda"]):
        ...     [gpu.arch for gpu in lazyaccel.devices()]
        ['sm_90', 'sm_75']
    """
    with (
        simulated_environment(snapshot, built, env or {}, counts) as changes,
        _applied(changes),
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
    counts: Counts,
) -> Iterator[dict[str, str | None]]:
    """The changes to its environment that would show a process that machine. None is made."""
    for name, value in env.items():
        if not isinstance(value, str):
            raise ValueError(f"in env, {name} must be text, not {value!r}")
    machine = _machine(snapshot, counts)
    if built is not None:
        _install(machine, built)
    if snapshot is None:
        machine[LEFT_OPEN] = ["facts"] + ["builds", "modules", "packages"] * (built is None)
    with _root_holding(machine) as root:
        unset = dict.fromkeys(_masks_and_pins())
        yield {**unset, **settable(machine["env"]), **env, ROOT_VARIABLE: root}


def _machine(snapshot: Snapshot | None, counts: Counts) -> dict[str, Any]:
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


def _model(counts: Counts) -> dict[str, Any]:
    tools = {name: registry.get(name).tools() for name in registry.backends()}
    possible = [name for name, each in tools.items() if each.model]
    for name in counts:
        if name not in possible:
            raise ValueError(f"cannot simulate {name!r}: choose from {', '.join(possible)}")
    model = Model(_format.blank())
    for name in possible:  # in one order, so that addresses are repeatable
        wanted, by_count, by_name = counts.get(name, 0), tools[name].model, tools[name].named_model
        if by_count and type(wanted) is int and 0 <= wanted <= _MOST_DEVICES:
            if wanted:
                by_count(model, wanted)
        elif by_name and isinstance(wanted, list | tuple) and _are_names(wanted):
            if wanted:
                by_name(model, wanted)
        else:
            forms = f"a count from 0 to {_MOST_DEVICES}"
            forms += " or a list of models" if by_name else ""
            raise ValueError(f"{name} must be {forms}, not {wanted!r}")
    return model.snapshot


def _are_names(items: Sequence[object]) -> bool:
    return len(items) <= _MOST_DEVICES and all(isinstance(each, str) for each in items)


def _install(machine: dict[str, Any], built: Built) -> None:
    """Replace the installed packages."""
    wanted = _by_package(built)
    machine["packages"] = {
        f"code:{package}": {
            name: {"toolkit": each.toolkit, "archs": each.archs} for name, each in backends.items()
        }
        for package, backends in wanted.items()
    }
    machine["packages"]["extensions"] = sorted({*wanted} - {*_detect.known_packages()})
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
        listed = []
        for package, backends in built.items():
            if package not in (known := _detect.known_packages()):
                raise ValueError(f"unknown package {package!r}: choose from {', '.join(known)}")
            wanted[package] = {}
            versions = backends if isinstance(backends, Mapping) else {}
            listed += [Build(package, name, versions.get(name)) for name in _listed(backends)]
    else:
        listed = [each if isinstance(each, Build) else _first_for(each) for each in _listed(built)]
    for build in listed:
        wanted.setdefault(_checked(build).package, {})[build.backend] = build
    return wanted


def _listed(items: Iterable[Item]) -> Iterable[Item]:
    if isinstance(items, str | Build):
        raise ValueError(f"built takes lists of backends: write [{items!r}]")
    return items


def _first_for(backend: str) -> Build:
    if not (builders := _builders(backend)):
        raise ValueError(f"no package can be built for {backend}: it names none")
    return Build(builders[0], backend)


def _checked(build: Build) -> Build:
    package, builders = build.package, _builders(build.backend)
    if package in _detect.known_packages():
        if package not in builders:
            raise ValueError(
                f"{package} has no build for {build.backend}: choose from {', '.join(builders)}"
            )
    elif not str(package).isidentifier():
        raise ValueError(f"{build!r} needs a name that can be imported")
    elif build.backend not in CATALOGUE and not registry.get(build.backend).sections:
        raise ValueError(f"{build!r} needs a built-in backend, or one that declares its sections")
    if not isinstance(build.toolkit, str | None):
        raise ValueError(f"a toolkit's version is text, such as '13.0', not {build.toolkit!r}")
    archs = () if build.archs is None else build.archs
    if not isinstance(archs, tuple | list) or not all(isinstance(each, str) for each in archs):
        raise ValueError(f"archs is a tuple such as ('sm_90',), not {archs!r}")
    return build


def _builders(backend: str) -> list[str]:
    """The packages that can be built for a backend, torch first."""
    known = (name for name in builds.PACKAGES if backend in possible_backends(name))
    return [*known, *registry.get(backend).packages]


@contextmanager
def _root_holding(snapshot: Mapping[str, Any]) -> Iterator[str]:
    """A temporary folder that, as LAZYACCEL_ROOT, stands for a snapshot that has been checked."""
    try:
        owner, top = os.getpid(), os.path.abspath(tempfile.mkdtemp(prefix="lazyaccel-"))
    except OSError as error:
        raise NoFolderError(
            f"a simulated machine needs a temporary folder ({error}). Name one in TMPDIR."
        ) from error
    try:
        with open(f"{top}/{files.RECORDING}", "w", encoding="ascii") as file:
            json.dump(snapshot, file)
        yield top
    finally:
        files.machines.pop(top, None)
        if os.getpid() == owner:  # A forked child may leave the block before its parent does.
            shutil.rmtree(top, ignore_errors=True)


def relevant_variables(env: Mapping[str, str]) -> dict[str, str]:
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


def _masks_and_pins() -> list[str]:
    """The variables of this process that belong to its machine."""
    try:
        from ..._workers.marks import pinned_variables
    except ModuleNotFoundError:  # A vendored copy without `_workers` pins nothing.
        return [*settable(os.environ)]
    return [*settable(os.environ), *pinned_variables()]


@contextmanager
def _applied(changes: Mapping[str, str | None]) -> Iterator[None]:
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
        touched = set(_masks_and_pins())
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
