"""Writes the variables that show exactly the given devices."""

from collections.abc import Iterable

from .._backends import registry
from .._detect import default_backend, device_type
from .._errors import LazyAccelError
from .._records import Device, Inventory


def mask_for(devices: Iterable[Device]) -> dict[str, str]:
    """Return the variables that show exactly these devices, in this order. Nothing is changed here.

    They go on top of this process's own variables, and can only narrow what it sees. Devices of
    several backends give each backend's variables. No devices give an empty mask for the default
    backend, or nothing if there is no accelerator.

    Raises:
        LazyAccelError: A device is hidden from this process, or the vendor's mask cannot say this.
        TypeError, ValueError: An item is not a `Device`, or is there twice.

    Example:
        >>> env = {**os.environ, **lazyaccel.mask_for(lazyaccel.devices()[:2])}
    """
    if isinstance(devices, Device):
        raise TypeError("mask_for takes a list of devices: write mask_for([device])")
    by_backend: dict[str, list[Device]] = {}
    for device in devices:
        if not isinstance(device, Device):
            raise TypeError(f"mask_for takes items of lazyaccel.devices(), not {device!r}")
        by_backend.setdefault(device.backend, []).append(device)
    if not by_backend:
        return _showing_none()
    variables: dict[str, str] = {}
    for name, given in by_backend.items():
        for variable, value in _showing(name, given).items():
            if variables.setdefault(variable, value) != value:
                raise LazyAccelError(
                    f"{' and '.join(by_backend)} would need different values of {variable}."
                )
    return variables


def in_order(name: str, chosen: tuple[Device, ...]) -> dict[str, str]:
    """`restrict`, refusing an order that the mask would lose. It is empty if there is no mask."""
    restrict = registry.get(name).restrict
    variables = restrict(chosen)
    rising = tuple(sorted(chosen, key=lambda device: device.index or 0))
    if variables and chosen != rising and variables == restrict(rising):
        raise LazyAccelError(
            f"the {name} mask cannot show devices in the order {_indices(chosen)}, because the "
            "runtime keeps its own order. Sort them by index, or do without keep_peers."
        )
    return variables


def _showing(name: str, given: list[Device]) -> dict[str, str]:
    found = registry.inventory(name)
    has_details = any(d.uuid and (d.index is not None or not found.unordered) for d in given)
    if has_details and not all(device.uuid for device in found.devices):
        found = registry.inventory(name, details=True)  # The caller has paid for them already.
    visible = found.visible
    chosen = tuple(_as_seen_now(device, found) for device in given)
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"a mask can show a device only once, unlike {name} {_indices(chosen)}")
    variables = in_order(name, chosen)
    if not variables and chosen != visible:
        raise LazyAccelError(f"{name} has no mask, so its devices cannot be hidden or reordered.")
    first = visible[: len(chosen)]
    if chosen != first and variables == registry.get(name).restrict(first):
        raise LazyAccelError(
            f"the {name} mask cannot single out devices {_indices(chosen)} on this machine."
        )
    return variables


def _as_seen_now(given: Device, found: Inventory) -> Device:
    """The same device under the present mask, which may have changed since it was listed."""
    if given.uuid and found.listed == found.unordered:  # All are visible, in an unknown order.
        for each in found.unordered:
            if each.uuid == given.uuid:
                return each
    matches = [
        each
        for each in found.devices
        if given.uuid in (None, each.uuid) and given.pci_address in (None, each.pci_address)
    ]
    is_named = given.uuid or given.pci_address  # Some vendors give neither.
    if len(matches) > 1 or not is_named:
        matches = [each for each in matches if given.physical_index in (None, each.physical_index)]
    # The parts of one card may share all three.
    if len(matches) > 1 or (not is_named and given.physical_index is None):
        matches = [each for each in matches if each.index == given.index]
    if not matches or matches[0].index is None:
        label = f"{given.backend} device {given.uuid or given.pci_address or ''}".strip()
        why = f" ({found.reason})" if found.reason else ""
        raise LazyAccelError(
            f"this process cannot see the {label}{why}. mask_for only narrows what it sees: "
            "choose from lazyaccel.devices(), or lift the mask first."
        )
    return matches[0]


def _showing_none() -> dict[str, str]:
    name = default_backend()
    if name is None or not registry.inventory(name).visible:
        return {}
    # Only CUDA and its imitators define an empty mask. Intel's, for one, shows every device.
    variables = registry.get(name).restrict(()) if device_type(name) == "cuda" else {}
    if not variables:
        raise LazyAccelError(f"no mask is known to hide every {name} device.")
    return variables


def _indices(devices: tuple[Device, ...]) -> str:
    return ", ".join(str(device.index) for device in devices)
