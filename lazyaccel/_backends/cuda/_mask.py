"""Numbers the GPUs as a driver started now would, under CUDA_VISIBLE_DEVICES."""

import os
from _collections_abc import Mapping

from ..._host.cache import once
from ..._host.guest import hints
from ..._records import Device, Inventory, Record
from .. import _masks
from ._scan import MASK as MASK, ORDER as ORDER, Gpu, Gpus, major

RANKS = "lazyaccel._backends.cuda._in_child:ask_driver"  # a key in snapshots, not a module
_TAGS, _UUID_DIGITS = ("GPU-", "MIG-"), 32
_FASTEST_FIRST, _PCI_ORDER = "FASTEST_FIRST", "PCI_BUS_ID"
# Source: "MIG Device Names" in NVIDIA's MIG User Guide.
_FIRST_BRANCH_WITH_MANY_INSTANCES = 570
_MOST_INSTANCES = 64

# A GPU's position, and one of its MIG instances or None for all of it.
Choice = tuple[int, int | None]


class Parsed(Record):
    entries: dict[Choice, str]  # what is chosen, in order, each with a clean spelling of its entry
    problem: str = ""  # why the list was cut short or voided
    unknown_uuid: bool = False  # whether it was cut short by a UUID that matched nothing


def uses_uuids(mask: str) -> bool:
    """The first entry sets the kind of the whole list."""
    return mask.lstrip(_masks.SPACE).startswith(_TAGS)


def parse(mask: str, count: int, uuids: Mapping[str, Choice]) -> Parsed:
    """What a mask picks among `count` GPUs, whose UUIDs and instances' names are in `uuids`.

    A bad entry ends the list, and a repeated one voids it. NVIDIA documents only the first rule.
    The rest is what libcuda 595 does, and the tests compare the two.
    """
    by_uuid = uses_uuids(mask)
    entries: dict[Choice, str] = {}
    misread: list[str] = []
    for entry in mask.removesuffix(",").split(",") if mask else ():
        if by_uuid:
            if len(matches := _named_by(entry, uuids)) != 1:
                return _cut_short(entries, entry, uuids)
            choice, uuid = matches.popitem()
            is_clean = _digits(uuid).startswith(_digits(entry.rstrip(_masks.SPACE)))
            spelling = entry.rstrip(_masks.SPACE) if is_clean else uuid
        else:
            index, is_clean = _index(entry)
            if index is None or index >= count:
                return Parsed(entries, _masks.not_an_index(entry.strip(_masks.SPACE), count))
            choice, spelling = (index, None), str(index)
        if choice in entries:
            return Parsed({}, f"{entry.strip(_masks.SPACE)!r} is repeated")
        if not is_clean:
            misread.append(f"the driver reads {entry.strip(_masks.SPACE)!r} as {spelling}")
        entries[choice] = spelling
    return Parsed(entries, ", and ".join(misread))


def _digits(uuid: str) -> str:
    """The driver ignores case and dashes, and takes either tag for either kind of device."""
    return uuid[len("GPU-") :].replace("-", "").lower()


def _named_by(entry: str, uuids: Mapping[str, Choice]) -> dict[Choice, str]:
    """The devices that an entry could mean. The driver stops reading after a whole UUID."""
    if entry.startswith("MIG-GPU-"):  # an instance's name before driver 470
        return {uuids[entry]: entry} if entry in uuids else {}
    prefix = _digits(entry)[:_UUID_DIGITS]
    if not (prefix and entry.startswith(_TAGS)):
        return {}
    return {choice: uuid for uuid, choice in uuids.items() if _digits(uuid).startswith(prefix)}


def _cut_short(entries: dict[Choice, str], entry: str, uuids: Mapping[str, Choice]) -> Parsed:
    """The result for a list of UUIDs whose next entry does not name exactly one device."""
    if _named_by(entry, uuids):
        return Parsed(entries, f"{entry!r} matches several devices")
    if _named_by(entry.strip(_masks.SPACE), uuids):
        return Parsed(entries, f"{entry!r} has a space, which the driver does not skip in a UUID")
    return Parsed(entries, f"{entry!r} matches no device", entry.startswith(_TAGS))


def _index(entry: str) -> tuple[int | None, bool]:
    """An entry as C's strtoul reads it into 32 bits, and whether that is what it plainly says."""
    number, rest = _masks.strtol(entry, decimal=True)
    if number is None or abs(number) >= 1 << 64:
        return None, False
    return number % (1 << 32), 0 <= number < 1 << 32 and not rest.strip(_masks.SPACE)


def select(found: Gpus, mask: str | None) -> Inventory:
    """Apply a mask, or None, to GPUs that may be of several models or in MIG mode."""
    order = os.environ.get(ORDER, _FASTEST_FIRST)
    if order not in (_FASTEST_FIRST, _PCI_ORDER):
        problem = f"the driver refuses to start unless it is {_PCI_ORDER} or {_FASTEST_FIRST}"
        return _masks.applied(found, (), {ORDER: problem})
    parsed = _parse(mask, found)
    if parsed.unknown_uuid and _lacks_a_uuid(found):
        from ._nvml import detailed

        closer = detailed(found)
        if not (isinstance(closer, Gpus) and closer.devices):
            return closer
        found = closer
        parsed = _parse(mask, found)
    by_uuid = uses_uuids(mask or "")
    ordered: tuple[Gpu, ...] | None = found.gpus
    if not (order == _PCI_ORDER or by_uuid or found.is_uniform or found.has_mig):
        ordered = _in_driver_order(found.gpus) if found.is_detailed and parsed.entries else None

    positions = _positions(found, ordered or found.gpus, tuple(parsed.entries))
    found = _with_mask_ids(found, ordered, parsed.entries if by_uuid else None)
    if ordered is None and positions:  # The count is known, but not which GPU has which index.
        anonymous = tuple(Device("cuda", mask_id=str(n)) for n in range(len(found.devices)))
        found = found.replace(devices=anonymous, unordered=found.devices)
    selected = _masks.applied(found, positions, {} if mask is None else {MASK: parsed.problem})
    if not positions and parsed.unknown_uuid and _lacks_a_uuid(found):
        reason = (
            f"{MASK}={mask!r} names a UUID, and neither the files nor NVML give the GPUs' UUIDs"
        )
        return selected.replace(state="unknown", reason=reason)
    return selected


def _with_mask_ids(
    found: Gpus, ordered: tuple[Gpu, ...] | None, spellings: Mapping[Choice, str] | None
) -> Gpus:
    """Name the GPUs as the present mask does: by index, or by the UUIDs in `spellings`."""
    uuids = [device.uuid for device in found.devices]
    # An index cannot name an instance, and a worker that has not asked NVML counts dead GPUs too.
    if found.has_mig or ordered is None or (found.lost and None not in uuids):
        return found.with_mask_ids(uuids)
    if spellings is not None:
        return found.with_mask_ids(spellings.get((n, None), each) for n, each in enumerate(uuids))
    indices = {id(gpu): index for index, gpu in enumerate(ordered)}
    return found.with_mask_ids(indices[id(gpu)] for gpu in found.gpus)


def _parse(mask: str | None, found: Gpus) -> Parsed:
    if mask is None:
        return Parsed({(position, None): str(position) for position in range(len(found.gpus))})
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
        chosen = _handed_out(chosen, found.driver_version)
    first, total = {}, 0
    for gpu in found.gpus:
        first[id(gpu)] = total  # by identity: GPUs of which nothing is known are equal
        total += len(gpu.devices)
    return list(dict.fromkeys(first[id(gpu)] + part for gpu, part in chosen))


def _handed_out(chosen: list[tuple[Gpu, int]], version: str | None) -> list[tuple[Gpu, int]]:
    """Of the chosen (GPU, position among its devices), those that one process gets under MIG."""
    instances = [(gpu, part) for gpu, part in chosen if gpu.instances is not None]
    branch = major(version) or 0
    if not instances:
        return chosen
    if branch < _FIRST_BRANCH_WITH_MANY_INSTANCES:
        return instances[:1]
    kept, taken = [], set[object]()
    for gpu, part in chosen:
        if gpu.instances is not None:
            # One compute instance from each GPU instance.
            owner = gpu.instances[part].gpu_instance
            key = (id(gpu), ("unknown", part) if owner is None else owner)
            if key in taken or len(taken) == _MOST_INSTANCES:
                continue
            taken.add(key)
        kept.append((gpu, part))
    return kept


def _in_driver_order(gpus: tuple[Gpu, ...]) -> tuple[Gpu, ...] | None:
    """The GPUs fastest first, by the driver's unpublished measure; None if it cannot say."""
    listed = enumerate(driver_order().value or ())
    ranks = {each[key]: n for n, each in listed for key in ("uuid", "pci_address") if each[key]}
    ranked = {ranks.get(g.device.uuid, ranks.get(g.device.pci_address)): g for g in gpus}
    if set(ranked) != set(range(len(gpus))):
        return None
    return tuple(ranked[rank] for rank in range(len(gpus)))


@once
def driver_order() -> "hints.Any":
    """The driver's answer without a mask, which serves every later mask."""
    from ..._child import ask

    return ask(RANKS, f"{__package__}._in_child:ask_driver", {MASK: None, ORDER: None})
