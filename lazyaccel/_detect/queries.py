"""The questions about a backend's hardware."""

import os

from .._backends import CATALOGUE
from .._host import clear_cache, concluded, constant, files
from .._records import Device, Probe
from .._words import counted
from . import registry
from .choice import OVERRIDE_VARIABLE, choose, current


@constant
def is_available(backend: str) -> bool:
    """Return whether the driver offers this process a device, after permissions and masks.

    Raises:
        ValueError: The backend is unknown, as in every function that takes one.
    """
    return _count(backend or registry.check_name(backend)) > 0  # None would mean the default.


def probe(backend: str) -> Probe:
    """Return a backend's state, such as "available" or "denied", with the reason for it."""
    found = registry.inventory(backend)
    reason = found.reason or f"{counted(len(found.visible), 'device')} can be used"
    return Probe(backend, found.state, reason, found.driver_version)


@constant
def device_count(backend: str | None = None) -> int:
    """Return how many devices this process can see: by default, of the backend it would use."""
    return _count(backend)


def devices(
    backend: str | None = None, *, visible: bool = True, details: bool = True
) -> tuple[Device, ...]:
    """Return the visible devices by index; with `visible=False`, all in the machine's order.

    `details=False` leaves None in the fields that would take a child process to learn.
    """
    name = default_backend(masked=visible) if backend is None else backend
    if name is None:
        return ()
    found = registry.inventory(name, details=details)
    return found.visible if visible else found.devices


@constant
def device_type(backend: str | None = None) -> str:
    """Return torch's name for a backend's devices; by default for torch's own choice, or "cpu"."""
    name = current(package="torch") if backend is None else backend
    return "cpu" if name is None else registry.get(name).device_type or name


@constant
def dist_backend(backend: str | None = None) -> str:
    """Return the `torch.distributed` backend; by default for torch's own choice, or "gloo"."""
    name = current(package="torch") if backend is None else backend
    if name is None or (registry.check_name(name) in CATALOGUE and files.platform() == "win32"):
        return "gloo"  # torch for Windows has no other.
    return registry.get(name).dist_backend


def refresh() -> None:
    """Forget the cached hardware and builds. A changed mask is noticed without it."""
    clear_cache()


@concluded
def _count(backend: str | None) -> int:
    return len(devices(backend, details=False))


def default_backend(*, masked: bool = True) -> str | None:
    """The backend meant when none is named. A launcher often has no framework installed."""
    choice = choose(None, None, True, masked)
    if choice is not None or os.environ.get(OVERRIDE_VARIABLE):
        return choice
    return first_accelerator(masked=masked)


def first_accelerator(*, masked: bool = True) -> str | None:
    """The first available backend that is no last resort, whatever is installed."""
    for name in registry.backends():
        if registry.get(name).last_resort:
            continue
        if registry.inventory(name, masked=masked).state == "available":
            return name
    return None
