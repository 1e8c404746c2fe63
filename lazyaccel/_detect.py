"""The questions about a backend's hardware."""

from __future__ import annotations

import os

from . import _registry
from ._choice import OVERRIDE_VARIABLE, choose, current
from ._host import Watch, clear_cache
from ._records import Device, Probe
from ._words import counted


def is_available(backend: str) -> bool:
    """Whether the driver offers this process a device, after permissions and masks."""
    return _registry.inventory(backend).state == "available"


def probe(backend: str) -> Probe:
    """A backend's state, with the reason for it."""
    found = _registry.inventory(backend)
    reason = found.reason or f"{counted(len(found.visible), 'device')} can be used"
    return Probe(backend, found.state, reason, found.driver_version)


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
    clear_cache()


def default_backend(*, masked: bool = True) -> str | None:
    """The backend meant when none is named. A launcher often has no framework installed."""
    choice = current() if masked else choose(None, None, True, Watch(), masked=False)
    if choice is not None or os.environ.get(OVERRIDE_VARIABLE):
        return choice
    return first_accelerator(masked=masked)


def first_accelerator(*, masked: bool = True) -> str | None:
    """The first available backend that is no last resort, whatever is installed."""
    for name in _registry.backends():
        if _registry.is_last_resort(name):
            continue
        if _registry.inventory(name, masked=masked).state == "available":
            return name
    return None
