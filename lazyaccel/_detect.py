"""The questions about what is built and available, and the choice between backends."""

from __future__ import annotations

import os

from . import _builds, _registry
from ._host import cache, no_fork
from ._host.cache import conclusions
from ._records import Probe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from ._backends import Backend
    from ._records import Device, Inventory

OVERRIDE_VARIABLE = "LAZYACCEL_BACKEND"


def is_built(backend: str, package: str | None = None) -> bool:
    """Whether `package`, or else any installed package, was built for `backend`."""
    _registry.check_name(backend)
    return any(_registry.is_built(backend, name) for name in _packages(package))


def is_available(backend: str) -> bool:
    """Whether the driver offers this process a device, after permissions and masks."""
    return _registry.inventory(backend).state == "available"


def probe(backend: str) -> Probe:
    """A backend's state, with the reason for it."""
    found = _registry.inventory(backend)
    count = len(found.visible)
    reason = found.reason or f"{count} device{'' if count == 1 else 's'} can be used"
    return Probe(backend, found.state, reason, found.driver_version)


def current(
    *,
    package: str | None = None,
    among: Iterable[str] | None = None,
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
    question = (package, among, check_available)
    watch = conclusions.get(question)
    if watch is None or not watch.holds():
        # Stored first, so that a refresh() meanwhile discards it.
        watch = conclusions[question] = cache.Watch()
        watch.value = _choose(package, among, check_available, watch)
        watch.settled = True
    choice: str | None = watch.value
    if choice is None and required:
        with no_fork:
            from ._errors import NoAcceleratorError
        raise NoAcceleratorError(_explain_no_choice(package, among))
    return choice


def device_count(backend: str | None = None) -> int:
    """How many devices this process can see."""
    return len(devices(backend, details=False))


def devices(
    backend: str | None = None, *, visible: bool = True, details: bool = True
) -> tuple[Device, ...]:
    """The visible devices by index; with `visible=False`, the masked ones too, in machine order.

    `details=False` leaves None in the fields that would take a child process to learn.
    """
    name = default_backend(masked=visible) if backend is None else backend
    if name is None:
        return ()
    found = _registry.inventory(name, details=details)
    return found.visible if visible else found.devices


def device_type(backend: str | None = None) -> str:
    """torch's name for a backend's devices; by default for torch's own choice, or "cpu"."""
    name = current(package="torch") if backend is None else backend
    return "cpu" if name is None else _registry.get(name).device_type or name


def dist_backend(backend: str | None = None) -> str:
    """The `torch.distributed` backend to use; by default for torch's own choice, or "gloo"."""
    name = current(package="torch") if backend is None else backend
    return "gloo" if name is None else _registry.get(name).dist_backend


def refresh() -> None:
    """Forget the cached hardware and builds."""
    cache.clear()


def default_backend(*, masked: bool = True) -> str | None:
    """The backend meant when none is named. A launcher often has no framework installed."""
    choice = current() if masked else _choose(None, None, True, cache.Watch(), masked=False)
    if choice is not None or os.environ.get(OVERRIDE_VARIABLE):
        return choice
    for name in _registry.backends():
        if _registry.get(name)._last_resort:
            continue
        if _registry.inventory(name, masked=masked).state == "available":
            return name
    return None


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


def _choose(
    package: str | None,
    among: tuple[str, ...] | None,
    check_available: bool,
    watch: cache.Watch,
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
    name: str, package: str | None, among: tuple[str, ...] | None, watch: cache.Watch, masked: bool
) -> str | None:
    """Why a built backend is not chosen, or None."""
    backend = _registry.get(name)
    if backend._last_resort and masked:
        for other in among or _registry.backends():
            if other != name and _is_candidate(other, package, among):
                watch.add(_registry.get(other).masks)
                if _registry.inventory(other).state == "masked":
                    return f"not used while {other} is masked"
    watch.add((*backend.masks, *backend.settings))
    found = _registry.inventory(name, masked=masked)
    if found.state != "available":
        return f"{found.state}: {found.reason}"
    if backend._last_resort and all(device.kind == "cpu" for device in found.devices):
        return "its only devices are CPUs"
    if among is not None and package is None:
        return None
    objection = None
    for builder in _packages(package):
        # A framework's wheel brings a binding along, which must not outvote it.
        if _registry.is_built(name, builder) and not (objection and builder in _builds.BINDINGS):
            toolkit = _builds.build_of(builder).get(name) if builder in _builds.PACKAGES else None
            if not (problem := _objection(backend, found, toolkit)):
                return None
            objection = objection or f"{builder} {problem}"
    return objection


def _objection(backend: Backend, found: Inventory, toolkit: str | None) -> str | None:
    try:
        return backend._objection(found, toolkit)
    except OSError:  # Descriptors have run out, say. That may pass, so nothing is remembered.
        conclusions.clear()
        return None


def _explain_no_choice(package: str | None, among: tuple[str, ...] | None) -> str:
    if forced := os.environ.get(OVERRIDE_VARIABLE):
        return f"no accelerator can be used, because {OVERRIDE_VARIABLE}={forced!r}. Unset it."
    lines = ["no accelerator can be used:"]
    for name in _registry.backends() if among is None else among:
        if _is_candidate(name, package, among):
            reason = _obstacle(name, package, among, cache.Watch(), True)
        else:
            reason = f"{package} was not" if package else "no installed package was"
            reason += " built for it"
            if not _registry.get(name)._last_resort and is_available(name):
                reason = f"a device is present, but {reason}"
        lines.append(f"  {name}: {reason}")
    return "\n".join([*lines, "Run `lazyaccel doctor` to see what to do."])
