"""Numbers Intel GPUs in three steps: the driver's mask, SYCL's selector, then PyTorch's choice."""

import os
from _collections_abc import Sequence

from ..._host import files
from ..._records import Device, Inventory, Record
from .. import _masks
from ._scan import Gpus

AFFINITY, SELECTOR = "ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"
ALLOWLIST = "SYCL_DEVICE_ALLOWLIST"
_OURS = ("*", "level_zero")
_SYCL_BACKENDS = (*_OURS, "opencl", "cuda", "hip", "native_cpu")
_DEVICE_TYPES = ("*", "gpu", "cpu", "fpga")


class Parsed(Record):
    entries: dict[int, str]  # each chosen position, with the entries that chose it
    problem: str = ""  # why an entry was refused
    doubt: str = ""  # why the outcome is not known


def parse_affinity(mask: str, tiles: Sequence[int], is_flat: bool) -> Parsed:
    """A set of `N` or `N.M`, whose order has no effect. An entry out of range is skipped.

    Source: `parseAffinityMask` in intel/compute-runtime.
    """
    if mask in ("", "default"):
        return Parsed({position: str(position) for position in range(len(tiles))})
    chosen: dict[int, list[str]] = {}
    problem = ""
    for entry in filter(None, mask.split(",")):
        numbers = [_masks.strtol(part)[0] for part in entry.split(".") if part]
        if not numbers or None in numbers:
            return Parsed({}, f"{entry!r} is not a number, which stops the driver from starting")
        position, *within = (number or 0 for number in numbers)
        if not 0 <= position < len(tiles):
            problem = problem or _masks.not_an_index(entry, len(tiles))
        elif within and is_flat:
            problem = problem or f"{entry!r} names a tile within a card, and tiles are flat here"
        elif within and not 0 <= within[0] < tiles[position]:
            problem = problem or f"{entry!r} names no tile"
        else:
            read = ".".join(map(str, (position, *within)))
            chosen.setdefault(position, []).append(read)
            if any(_masks.strtol(part)[1].strip(_masks.SPACE) for part in entry.split(".")):
                problem = problem or f"the driver reads {entry!r} as {read}"
    return Parsed({position: ",".join(chosen[position]) for position in sorted(chosen)}, problem)


def parse_selector(selector: str, count: int) -> Parsed:
    """Terms such as `level_zero:0,1;opencl:cpu;!*:1`. Those with `!` come last, and win.

    Source: sycl/doc/EnvironmentVariables.md in intel/llvm.
    """
    terms = list(filter(None, selector.lower().split(";")))
    if not terms:
        return Parsed({}, doubt="SYCL does not say what an empty selector means")
    discards = [term.startswith("!") for term in terms]
    if discards != sorted(discards):
        return Parsed({}, "SYCL refuses a term without '!' after one with it")
    chosen = set(range(count) if all(discards) else ())
    for term in terms:
        backend, _, listed = term.removeprefix("!").partition(":")
        names = list(filter(None, listed.split(",")))
        if backend not in _SYCL_BACKENDS or not names or not all(map(_is_device, names)):
            return Parsed({}, f"SYCL refuses {term!r}, which is not like 'level_zero:0,1'")
        if backend not in _OURS:
            continue
        if any("." in name for name in names):
            return Parsed({}, doubt="only SYCL can count the sub-devices that it names")
        is_all = "*" in names or "gpu" in names
        indices = set(map(files.number, names))
        matched = {n for n in range(count) if is_all or n in indices}
        chosen = chosen - matched if term.startswith("!") else chosen | matched
    return Parsed({index: str(index) for index in sorted(chosen)})


def _is_device(name: str) -> bool:
    first, *within = name.split(".")
    is_valid = first in _DEVICE_TYPES or files.number(first) is not None
    return is_valid and all(part == "*" or files.number(part) is not None for part in within)


def select(found: Inventory) -> Inventory:
    if os.environ.get(ALLOWLIST):
        return _masks.undecided(found, ALLOWLIST, "it filters by what only the runtime knows")
    positions, affinity, selector = _apply(found)
    if selector and selector.doubt:
        return _masks.undecided(found, SELECTOR, selector.doubt)
    stages = {AFFINITY: affinity} if os.environ.get(AFFINITY) else {}
    stages |= {SELECTOR: selector} if selector else {}
    problems = {name: each.problem for name, each in stages.items()}
    reasons = [_masks.explain(name, each.entries, each.problem) for name, each in stages.items()]
    if len(positions) < len((selector or affinity).entries):
        reasons.append("PyTorch lists only the newest family of GPUs, discrete before integrated")
    found = found.with_mask_ids(affinity.entries.get(n, n) for n in range(len(found.devices)))
    return _masks.applied(found, positions, problems, "; ".join(reasons))


def masks_for(devices: tuple[Device, ...]) -> dict[str, str]:
    """Narrow the driver's mask, since torch's count reads no other until its runtime starts."""
    rising = sorted(devices, key=lambda device: device.index or 0)
    masks = _masks.listing(rising, (AFFINITY,))
    terms = list(filter(None, os.environ.get(SELECTOR, "").lower().split(";")))
    ours = [term for term in terms if term.lstrip("!").partition(":")[0] in _OURS]
    if any(map(str.isdigit, "".join(ours))):  # Its indices would count what the new mask leaves.
        masks[SELECTOR] = ";".join(["level_zero:gpu", *(t for t in terms if t not in ours)])
    return masks


def _apply(found: Inventory) -> tuple[list[int], Parsed, Parsed | None]:
    """The visible positions, and what each variable chose."""
    assert isinstance(found, Gpus)
    tiles = [unit.tiles for unit in found.units]
    affinity = parse_affinity(os.environ.get(AFFINITY, ""), tiles, found.is_flat)
    # Level Zero has a driver for each family: discrete ones first, then the newer. PyTorch keeps
    # the first (c10/xpu/XPUFunctions.cpp).
    ranks = [(not unit.is_discrete, -unit.generation) for unit in found.units]
    listed = sorted(affinity.entries, key=ranks.__getitem__)
    selector = None
    if listed and SELECTOR in os.environ:
        selector = parse_selector(os.environ[SELECTOR], len(listed))
        listed = [listed[index] for index in selector.entries]
    return [n for n in listed if ranks[n] == ranks[listed[0]]], affinity, selector
