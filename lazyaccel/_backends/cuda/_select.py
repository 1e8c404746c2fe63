"""Numbers the GPUs as a driver started now would."""

from __future__ import annotations

from ..._errors import LazyAccelError
from ..._host import cached, no_fork
from ..._records import Device, Inventory
from .. import _masks
from . import MASK, ORDER, _mask, _scan

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._mask import Choice
    from ._scan import Gpu, Gpus


def select(found: Inventory, mask: str | None, *, by_bus: bool) -> Inventory:
    """Apply a mask, or None, to GPUs that may be of several models or in MIG mode."""
    assert isinstance(found, _scan.Gpus)
    by_uuid = mask is not None and _mask.uses_uuids(mask)
    parsed = _parse(mask, found)
    if parsed.unknown_uuid and _lacks_a_uuid(found):
        found = _scan.detailed()
        assert isinstance(found, _scan.Gpus)
        parsed = _parse(mask, found)
    gpus: tuple[Gpu, ...] | None = found.gpus
    if parsed.choices and not (by_uuid or by_bus or found.is_uniform or found.has_mig):
        gpus = _in_driver_order(found.gpus) if found.is_detailed else None

    reason = "" if mask is None else _masks.explain(MASK, parsed.choices, parsed.problem)
    positions = _positions(found, gpus or found.gpus, parsed.choices)
    if gpus is None:  # The count is known, but not which GPU has which index.
        found = found.replace(devices=(Device("cuda"),) * len(found.devices))
    selected = found.showing(positions, reason)
    if not positions and parsed.unknown_uuid and _lacks_a_uuid(found):
        reason = (
            f"{MASK}={mask!r} names a UUID, and neither the files nor NVML give the GPUs' UUIDs"
        )
        return selected.replace(state="unknown", reason=reason)
    return selected


def mask_for(devices: tuple[Device, ...], mask: str | None) -> str:
    """The mask that leaves only `devices` of those now visible, spelt as the present one is."""
    found = _scan.quick()
    if isinstance(found, _scan.Gpus) and found.has_mig:  # An index cannot name an instance.
        if None in (uuids := [device.uuid for device in devices]):
            raise LazyAccelError("a MIG instance is chosen by its UUID, and NVML gave none")
        return ",".join(map(str, uuids))
    entries = range(len(found.devices)) if mask is None else mask.split(",")
    return ",".join(str(entries[device.index or 0]).strip() for device in devices)


def _parse(mask: str | None, found: Gpus) -> _mask.Parsed:
    if mask is None:
        return _mask.Parsed(tuple((position, None) for position in range(len(found.gpus))))
    uuids: dict[str, Choice] = {}
    for position, gpu in enumerate(found.gpus):
        if gpu.device.uuid:
            uuids[gpu.device.uuid] = (position, None)
        for part, each in enumerate(gpu.instances or ()):
            before_r470 = f"MIG-{gpu.device.uuid}/{each.gpu_instance}/{each.compute_instance}"
            uuids[before_r470] = uuids[each.device.uuid or before_r470] = (position, part)
    return _mask.parse(mask, len(found.gpus), uuids)


def _lacks_a_uuid(found: Gpus) -> bool:
    return any(device.uuid is None for device in found.devices)


def _positions(found: Gpus, ordered: tuple[Gpu, ...], choices: tuple[Choice, ...]) -> list[int]:
    """Where in `found.devices` each chosen device lies."""
    chosen = [
        (ordered[position], each)
        for position, part in choices
        for each in (range(len(ordered[position].devices)) if part is None else [part])
    ]
    if found.has_mig:
        with no_fork:
            from ._mig import enumerated
        chosen = enumerated(chosen, found.driver_version)
    first, total = {}, 0
    for gpu in found.gpus:
        first[id(gpu)] = total  # by identity: GPUs of which nothing is known are equal
        total += len(gpu.devices)
    return list(dict.fromkeys(first[id(gpu)] + part for gpu, part in chosen))


def _in_driver_order(gpus: tuple[Gpu, ...]) -> tuple[Gpu, ...] | None:
    """The GPUs fastest first, by the driver's unpublished measure; None if it cannot say."""
    ranks = _driver_ranks()
    ranked = {ranks.get(g.device.uuid, ranks.get(g.device.pci_address)): g for g in gpus}
    if set(ranked) != set(range(len(gpus))):
        return None
    return tuple(ranked[rank] for rank in range(len(gpus)))


@cached
def _driver_ranks() -> dict[str | None, int]:
    with no_fork:
        from ..._host.ask import ask
    # Asked without the mask, so that one answer serves every later mask.
    listed = ask(f"{__package__}._in_child:ask_driver", {MASK: None, ORDER: None}).value or ()
    return {
        device[key]: rank
        for rank, device in enumerate(listed)
        for key in ("uuid", "pci_address")
        if device[key]
    }
