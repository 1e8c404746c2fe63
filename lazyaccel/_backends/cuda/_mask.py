"""Numbers the GPUs as a driver started now would, under CUDA_VISIBLE_DEVICES."""

import os
from _collections_abc import Mapping

from ..._host import files, once
from ..._records import Device, Inventory, Record
from .. import _masks
from ._scan import MASK as MASK, ORDER as ORDER, Gpu, Gpus

RANKS = "lazyaccel._backends.cuda._in_child:ask_driver"  # a key in snapshots, not a module

# A GPU's position, and one of its MIG instances or None for all of it.
Choice = tuple[int, int | None]


class Parsed(Record):
    choices: tuple[Choice, ...]
    problem: str = ""  # why the list was cut short or voided
    unknown_uuid: bool = False  # whether it was cut short by a UUID that matched nothing


def uses_uuids(mask: str) -> bool:
    """The first entry sets the kind of the whole list."""
    return mask.lstrip().startswith(("GPU-", "MIG-"))


def parse(mask: str, count: int, uuids: Mapping[str, Choice]) -> Parsed:
    """What a mask picks among `count` GPUs, whose UUIDs and instances' names are in `uuids`.

    A bad entry ends the list, and a repeated one voids it. NVIDIA documents only the first; the
    rest is as PyTorch models the driver, in test/test_cuda_nvml_based_avail.py.
    """
    by_uuid = uses_uuids(mask)
    choices: dict[Choice, None] = {}
    misread: list[str] = []
    for entry in mask.removesuffix(",").split(",") if mask else ():
        entry = entry.strip(_masks.SPACE)
        if by_uuid:
            is_uuid = uses_uuids(entry)
            matches = {
                choice for uuid, choice in uuids.items() if is_uuid and uuid.startswith(entry)
            }
            if len(matches) != 1:
                fault = "several devices" if matches else "no device"
                return Parsed(tuple(choices), f"{entry!r} matches {fault}", is_uuid and not matches)
            choice = matches.pop()
        else:
            index, rest = _leading_integer(entry)
            if index is None or not 0 <= index < count:
                return Parsed(tuple(choices), _masks.not_an_index(entry, count))
            if rest:
                misread.append(f"the driver reads {entry!r} as {index}")
            choice = (index, None)
        if choice in choices:
            return Parsed((), f"{entry!r} is repeated")
        choices[choice] = None
    return Parsed(tuple(choices), ", and ".join(misread))


def _leading_integer(entry: str) -> tuple[int | None, str]:
    """A number as C's strtol reads it, and what is left: "+3", "-0" and "1gpu2" all hold one."""
    unsigned = entry[1:] if entry.startswith(("+", "-")) else entry
    rest = unsigned.lstrip("0123456789")
    value = files.number(unsigned.removesuffix(rest))
    return -value if value and entry.startswith("-") else value, rest


def select(found: Gpus, mask: str | None) -> Inventory:
    """Apply a mask, or None, to GPUs that may be of several models or in MIG mode."""
    is_ordered = os.environ.get(ORDER) == "PCI_BUS_ID" or uses_uuids(mask or "")
    parsed = _parse(mask, found)
    if parsed.unknown_uuid and _lacks_a_uuid(found):
        from ._nvml import detailed

        closer = detailed(found)
        if not (isinstance(closer, Gpus) and closer.devices):
            return closer
        found = closer
        parsed = _parse(mask, found)
    gpus: tuple[Gpu, ...] | None = found.gpus
    if parsed.choices and not (is_ordered or found.is_uniform or found.has_mig):
        gpus = _in_driver_order(found.gpus) if found.is_detailed else None

    positions = _positions(found, gpus or found.gpus, parsed.choices)
    if gpus is None:  # The count is known, but not which GPU has which index.
        found = found.replace(devices=(Device("cuda"),) * len(found.devices))
    selected = _masks.applied(found, positions, {} if mask is None else {MASK: parsed.problem})
    if not positions and parsed.unknown_uuid and _lacks_a_uuid(found):
        reason = (
            f"{MASK}={mask!r} names a UUID, and neither the files nor NVML give the GPUs' UUIDs"
        )
        return selected.replace(state="unknown", reason=reason)
    return selected


def mask_for(devices: tuple[Device, ...], found: Inventory) -> str:
    """The mask that leaves only `devices` of those now visible, spelt as the present one is."""
    mask = os.environ.get(MASK)
    has_mig, uuids = isinstance(found, Gpus) and found.has_mig, [each.uuid for each in devices]
    # An index cannot name an instance, and a worker that has not asked NVML counts dead GPUs too.
    if (has_mig or found.lost) and None not in uuids:
        return ",".join(map(str, uuids))
    if has_mig:
        from ..._errors import LazyAccelError

        raise LazyAccelError("a MIG instance is chosen by its UUID, and NVML gave none")
    indices = [device.index or 0 for device in devices]
    if mask is None:
        return ",".join(map(str, indices))
    entries = [entry.strip() for entry in mask.split(",")]
    if not uses_uuids(mask):  # A worker is given "0" rather than "0-3".
        entries = [entry.removesuffix(_leading_integer(entry)[1]) for entry in entries]
    return ",".join(entries[index] for index in indices)


def _parse(mask: str | None, found: Gpus) -> Parsed:
    if mask is None:
        return Parsed(tuple((position, None) for position in range(len(found.gpus))))
    uuids: dict[str, Choice] = {}
    for position, gpu in enumerate(found.gpus):
        if gpu.device.uuid:
            uuids[gpu.device.uuid] = (position, None)
        for part, each in enumerate(gpu.instances or ()):
            before_r470 = f"MIG-{gpu.device.uuid}/{each.gpu_instance}/{each.compute_instance}"
            uuids[before_r470] = uuids[each.device.uuid or before_r470] = (position, part)
    return parse(mask, len(found.gpus), uuids)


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


@once
def _driver_ranks() -> dict[str | None, int]:
    from ..._child.ask import ask

    # Asked without the mask, so that one answer serves every later mask.
    listed = (
        ask(RANKS, f"{__package__}._in_child:ask_driver", {MASK: None, ORDER: None}).value or ()
    )
    return {
        device[key]: rank
        for rank, device in enumerate(listed)
        for key in ("uuid", "pci_address")
        if device[key]
    }
