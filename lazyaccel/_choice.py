"""Chooses the backend. This is the import path: it loads a module only once it needs it."""

import os

from . import _builds, _registry
from ._host import Watch, conclusions, no_fork

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from ._records import Inventory

OVERRIDE_VARIABLE = "LAZYACCEL_BACKEND"


def is_built(backend: str, package: str | None = None) -> bool:
    """Whether `package`, or else any installed package, was built for `backend`."""
    _registry.check_name(backend)
    return any(_registry.is_built(backend, name) for name in _packages(package))


def current(
    *,
    package: str | None = None,
    among: "Iterable[str] | None" = None,
    check_available: bool = True,
    required: bool = False,
) -> str | None:
    """The first backend that is both built and available, or None.

    `package` counts only that package's build. `among` is the caller's own list of backends, in
    its own order. `check_available=False` never looks at hardware. `required=True` raises
    NoAcceleratorError instead of returning None. LAZYACCEL_BACKEND overrides the choice.
    """
    if among is not None:
        if isinstance(among, str):
            raise ValueError(f"among is a list of backends: write among=[{among!r}]")
        among = tuple(among)
    question = package if among is None and check_available else (package, among, check_available)
    watch = conclusions.get(question)
    if watch is None or not watch.holds():
        # Stored first, so that a refresh() meanwhile discards it.
        watch = conclusions[question] = Watch()
        watch.settle(choose(package, among, check_available, watch))
    choice: str | None = watch.value
    if choice is None and required:
        with no_fork:
            from ._errors import NoAcceleratorError
        raise NoAcceleratorError(_explain_no_choice(package, among))
    return choice


def _packages(package: str | None) -> tuple[str, ...]:
    known = _registry.known_packages()
    if package is None:
        return known
    if package not in known:
        raise ValueError(
            f"cannot read what {package!r} was built for: choose from {', '.join(known)}, "
            "or list its backends yourself with current(among=[...])"
        )
    return (package,)


def _is_candidate(name: str, package: str | None, among: tuple[str, ...] | None) -> bool:
    return (among is not None and package is None) or is_built(name, package)


def choose(
    package: str | None,
    among: tuple[str, ...] | None,
    check_available: bool,
    watch: Watch,
    *,
    masked: bool = True,
) -> str | None:
    _packages(package)
    names = _registry.backends() if among is None else tuple(map(_registry.check_name, among))
    watch.add([OVERRIDE_VARIABLE])
    if forced := os.environ.get(OVERRIDE_VARIABLE):
        if forced == "cpu":
            return None
        _registry.check_name(forced, f"{OVERRIDE_VARIABLE} (cpu is allowed too)")
        return forced if forced in names else None
    for name in names:
        if _is_candidate(name, package, among) and (
            not check_available or not _obstacle(name, package, among, watch, masked)
        ):
            return name
    return None


def _obstacle(
    name: str, package: str | None, among: tuple[str, ...] | None, watch: Watch, masked: bool
) -> str | None:
    """Why a built backend is not chosen, or None."""
    try:
        backend = _registry.get(name)
        if backend._last_resort and masked:
            for other in among or _registry.backends():
                if other != name and _is_candidate(other, package, among):
                    watch.add(_registry.get(other).masks)
                    if _registry.inventory(other).state == "masked":
                        return f"not used while {other} is masked"
        watch.add((*backend.masks, *backend.settings))
        asked = () if among is not None and package is None else _packages(package)
        first = next((each for each in asked if _registry.is_built(name, each)), None)
        if backend._is_plainly_usable(first and _builds.toolkit(name, first)):
            return None
        found = _registry.inventory(name, masked=masked)
        if found.state != "available":
            return f"{found.state}: {found.reason}"
        if backend._last_resort and all(device.kind == "cpu" for device in found.devices):
            return "its only devices are CPUs"
        return _objection(name, found, asked)
    except OSError as error:  # Descriptors have run out, say. It may pass, so forget the answer.
        conclusions.clear()
        return f"unknown: the machine could not be read: {error}"


def _objection(name: str, found: "Inventory", packages: tuple[str, ...]) -> str | None:
    """Why none of the packages that were built for a backend can run on its driver, or None."""
    objection = None
    for package in packages:
        # A framework's wheel brings a binding along, which must not outvote it.
        if not _registry.is_built(name, package) or (objection and package in _builds.BINDINGS):
            continue
        problem = _registry.get(name)._objection(found, _builds.toolkit(name, package))
        if not problem:
            return None
        objection = objection or f"{package} {problem}"
    return objection


def _explain_no_choice(package: str | None, among: tuple[str, ...] | None) -> str:
    if forced := os.environ.get(OVERRIDE_VARIABLE):
        return f"no accelerator can be used, because {OVERRIDE_VARIABLE}={forced!r}. Unset it."
    lines = ["no accelerator can be used:"]
    for name in _registry.backends() if among is None else among:
        if _is_candidate(name, package, among):
            reason = _obstacle(name, package, among, Watch(), True)
        else:
            reason = f"{package} was not" if package else "no installed package was"
            reason += " built for it"
            if not _registry.is_last_resort(name) and _registry.inventory(name).devices:
                reason = f"a device is present, but {reason}"
        lines.append(f"  {name}: {reason}")
    return "\n".join([*lines, "Run `lazyaccel doctor` to see what to do."])
