"""ROCm's two masks. The HSA runtime applies ROCR_, and HIP then indexes what that has left."""

import os
from _collections_abc import Sequence

from ..._host import files
from ..._records import Device, Inventory, Record
from .. import _masks

ROCR, HIP, CUDA = "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"


class Parsed(Record):
    entries: dict[int, str]  # each chosen GPU's position, with the entry that chose it
    problem: str = ""  # why the list was cut short or voided


def parse_rocr(mask: str, uuids: Sequence[str | None]) -> Parsed:
    """A bad or repeated entry ends the list. Numbers are C's, and UUIDs may be shortened.

    Source: amd_filter_device.cpp in ROCm/rocm-systems, projects/rocr-runtime.
    """
    entries: dict[int, str] = {}
    for entry in mask.removesuffix(",").split(",")[: len(uuids)] if mask else ():
        entry = entry.strip(_masks.SPACE)
        if not entry:
            return Parsed({}, "an empty entry stops the runtime from starting")
        if (prefix := entry.upper()).startswith("G"):
            matches = [n for n, uuid in enumerate(uuids) if (uuid or "").upper().startswith(prefix)]
            if len(matches) != 1 or len(prefix) < 5:
                return Parsed(entries, f"{entry!r} does not match exactly one UUID")
            position = matches[0]
        else:
            number, rest = _masks.strtol(entry)
            if number is not None:  # strtol saturates at 64 bits, and the runtime keeps 32.
                number = max(min(number, (1 << 63) - 1), -(1 << 63)) % (1 << 32)
            if number is None or rest or number >= len(uuids):
                return Parsed(entries, _masks.not_an_index(entry, len(uuids)))
            position = number
        if position in entries:
            return Parsed(entries, f"{entry!r} is repeated")
        entries[position] = entry
    return Parsed(entries)


def parse_hip(mask: str, uuids: Sequence[str | None]) -> Parsed:
    """A bad entry ends the list, and a repeated one is skipped. Numbers are plain decimal.

    Source: rocclr/device/rocm/rocdevice.cpp and rocclr/utils/flags.cpp in ROCm/clr.
    """
    if len(mask) > 1 and mask[0] == mask[-1] == '"':
        mask = mask[1:-1]
    entries: dict[int, str] = {}
    for entry in mask.removesuffix(",").split(",") if mask else ():
        if "GPU-" in entry:
            matches = (n for n, uuid in enumerate(uuids) if entry in (uuid or "GPU-XX"))
            if (position := next(matches, None)) is None:
                return Parsed(entries, f"{entry!r} matches no UUID")
        else:
            position = files.number(entry)
            if position is None or str(position) != entry or position >= len(uuids):
                return Parsed(entries, _masks.not_an_index(entry, len(uuids)))
        entries.setdefault(position, entry)
    return Parsed(entries)


def hip_variable() -> str | None:
    """The one that HIP reads. They never stack, and an empty HIP_ still counts."""
    return next((name for name in (HIP, CUDA) if name in os.environ), None)


def select(found: Inventory) -> Inventory:
    positions, stages, ids = _apply(found)
    problems = {name: each.problem for name, each in stages.items()}
    reasons = [_masks.explain(name, each.entries, each.problem) for name, each in stages.items()]
    if len(stages) == 2 and stages[hip_variable() or HIP].problem:
        reasons = [f"{reasons[1]}, as it counts only what is left once {reasons[0]}"]
    found = found.with_mask_ids(map(ids.get, range(len(found.devices))))
    return _masks.applied(found, positions, problems, "; ".join(reasons))


def masks_for(devices: Sequence[Device]) -> dict[str, str]:
    """Narrow the innermost mask alone: narrowing ROCR_ too would renumber what HIP indexes."""
    variable, has_rocr = hip_variable(), ROCR in os.environ
    if variable is None:  # torch counts an empty ROCR_ as one device.
        return _masks.listing(devices, (ROCR if has_rocr and devices else HIP,))
    if variable == CUDA:  # Beside ROCR_, torch's count ignores CUDA_. Slurm sets those two.
        return _masks.listing(devices, (HIP, CUDA) if has_rocr else (CUDA,))
    # Launchers that set both HIP_ and CUDA_ refuse to run when the two differ.
    are_twins = os.environ.get(CUDA) == os.environ[HIP]
    return _masks.listing(devices, (HIP, CUDA) if are_twins else (HIP,))


def _apply(found: Inventory) -> tuple[list[int], dict[str, Parsed], dict[int, int | str]]:
    """The visible positions, what each mask chose, and each position's entry in the innermost."""
    positions, stages = list(range(len(found.devices))), {}
    ids: dict[int, int | str] = {position: position for position in positions}
    for variable, parse in ((ROCR, parse_rocr), (hip_variable(), parse_hip)):
        if variable and variable in os.environ:
            ids = {position: index for index, position in enumerate(positions)}
            if positions:
                uuids = [found.devices[position].uuid for position in positions]
                stages[variable] = parse(os.environ[variable], uuids)
                chosen = {positions[n]: entry for n, entry in stages[variable].entries.items()}
                positions, ids = list(chosen), {**ids, **chosen}
    return positions, stages, ids
