"""Finds Intel GPUs on the i915 and xe drivers, in the order that ZE_AFFINITY_MASK counts them."""

import os

from ..._host import files, pci
from ..._records import Device, Inventory, Record
from .. import _missing
from ..base import DTYPES

HIERARCHY, ORDER = "ZE_FLAT_DEVICE_HIERARCHY", "ZE_ENABLE_PCI_ID_DEVICE_ORDER"
VENDOR = 0x8086
DRIVERS = ("i915", "xe")
_INTEGRATED_SLOT = "0000:00:02."
# The families that Intel's compute runtime supports, oldest first, with spans of their PCI ids.
# Source: shared/source/dll/devices/devices_base.inl in intel/compute-runtime.
DISCRETE = {
    "dg1": ((0x4905, 0x4909),),
    "dg2": ((0x4F80, 0x4F88), (0x5690, 0x5697), (0x56A0, 0x56C2)),
    "pvc": ((0x0B69, 0x0B69), (0x0B6E, 0x0B6E), (0x0BD0, 0x0BDB)),
    "bmg": ((0xE202, 0xE223),),
    "cri": ((0x674C, 0x6750),),
}
_INTEGRATED = {
    "tgl": ((0x9A40, 0x9A78),),
    "rkl": ((0x4C80, 0x4C9F),),
    "adl": ((0x4600, 0x46FF), (0xA700, 0xA7FF)),  # and Raptor Lake
    "mtl": ((0x7D00, 0x7DFF),),  # and Arrow Lake
    "lnl": ((0x6420, 0x6420), (0x64A0, 0x64B0)),
    "ptl": ((0xB080, 0xB0B0), (0xFD80, 0xFD81)),
    "nvl": ((0xD740, 0xD75F),),
}
_FAMILIES = DISCRETE | _INTEGRATED
# The names that the runtime gives, from the same source.
_DATA_CENTRE = {
    0x0BD4: "Max 1550VG", 0x0BD5: "Max 1550", 0x0BD6: "Max 1550", 0x0BD7: "Max 1350",
    0x0BD8: "Max 1350", 0x0BD9: "Max 1100", 0x0BDA: "Max 1100", 0x0BDB: "Max 1100",
    0x0B69: "Max 1450", 0x0B6E: "Max 1100C", 0x56C0: "Flex 170", 0x56C1: "Flex 140",
}  # fmt: skip
_ARC = {
    0x5690: "A770M", 0x5691: "A730M", 0x5692: "A550M", 0x5693: "A370M", 0x56A0: "A770",
    0x56A1: "A750", 0x56A2: "A580", 0x56A5: "A380", 0x56A6: "A310 LP", 0x56B1: "Pro A40/A50",
    0x56B3: "Pro A60", 0xE209: "B580", 0xE20B: "B580", 0xE20C: "B570", 0xE211: "Pro B60",
    0xE212: "Pro B50",
}  # fmt: skip
_NAMES = {
    **{model: f"Intel(R) Data Center GPU {name}" for model, name in _DATA_CENTRE.items()},
    **{model: f"Intel(R) Arc(TM) {name} Graphics" for model, name in _ARC.items()},
    **dict.fromkeys((0x64A0, 0x7D51, 0x7D55), "Intel(R) Arc(TM) Graphics"),
}
# bfloat16 comes with the matrix engines, which only some of the "mtl" family have.
# Source: the matrix combinations for each architecture in SYCL's runtime, in intel/llvm.
_DTYPES: dict[str | None, tuple[str, ...]] = {
    **dict.fromkeys(("dg1", "tgl", "rkl", "adl"), DTYPES[:1]),
    **dict.fromkeys(("dg2", "pvc", "bmg", "lnl", "ptl"), DTYPES[:2]),
}


class Card(Record):
    device: Device
    is_discrete: bool
    tiles: int = 1


class Unit(Record):
    """What Level Zero offers as one device: a card, or one of its tiles."""

    is_discrete: bool
    generation: int  # greater is newer
    tiles: int  # how many lie within it


class Gpus(Inventory):
    units: tuple[Unit, ...] = ()  # one for each device
    is_flat: bool = False  # whether tiles are devices in their own right


def scan() -> Inventory:
    bound = [a for name in DRIVERS for a in files.names(f"/sys/bus/pci/drivers/{name}") if ":" in a]
    # A server has hundreds of Intel PCI functions, so the bus is read only to explain a "no".
    nodes = _render_nodes(bound) or _render_nodes(pci.displays(VENDOR))
    if not nodes:
        return _without_gpus()
    usable = sorted((card for card in nodes if files.can_use(nodes[card])), key=pci.bus_order)
    if not usable:
        return _missing.denied(nodes[min(nodes, key=lambda card: not is_discrete(card))])
    return arrange([_describe(card) for card in usable])


def arrange(cards: list[Card]) -> Gpus:
    """Reorder cards from PCI order, and split them into tiles, as the driver does."""
    # xpu-smi numbers whole cards in PCI order. Source: gpu_device_stub.cpp in intel/xpumanager.
    numbered = list(enumerate(cards))
    if os.environ.get(ORDER) != "1":
        numbered.sort(key=lambda pair: not pair[1].is_discrete)
    hierarchy = os.environ.get(HIERARCHY)
    is_flat = hierarchy in ("FLAT", "COMBINED") or (
        hierarchy != "COMPOSITE" and numbered[0][1].device.arch == "pvc"
    )
    devices: list[Device] = []
    units: list[Unit] = []
    for number, card in numbered:
        family, copies = card.device.arch, card.tiles if is_flat else 1
        generation = list(_FAMILIES).index(family) if family else len(_FAMILIES)
        device = card.device.replace(integrated=not card.is_discrete, dtypes=_DTYPES.get(family))
        devices += [device.replace(physical_index=number if device.pci_address else None)] * copies
        units += [Unit(card.is_discrete, generation, card.tiles // copies)] * copies
    return Gpus("available", "", tuple(devices), units=tuple(units), is_flat=is_flat)


def _describe(card: str) -> Card:
    family = family_at(card)
    device = Device("xpu", name=_NAMES.get(pci.device_id(card) or 0), pci_address=card, arch=family)
    return Card(device, is_discrete(card), _count_tiles(card) if family == "pvc" else 1)


def family_at(card: str) -> str | None:
    return family_of(pci.device_id(card) or 0)


def family_of(model: int) -> str | None:
    known = (name for name, spans in _FAMILIES.items() for a, b in spans if a <= model <= b)
    return next(known, None)


def _is_supported(card: str) -> bool:
    # An id that is not in the table is an old part on i915, and a new one on xe.
    return family_at(card) is not None or pci.driver(card) == "xe"


def is_discrete(card: str) -> bool:
    family = family_at(card)
    return family in DISCRETE if family else not card.startswith(_INTEGRATED_SLOT)


def _render_nodes(cards: list[str]) -> dict[str, str]:
    return {
        card: f"/dev/dri/renderD{minor}"
        for card in cards
        if pci.driver(card) in DRIVERS and _is_supported(card)
        for minor in files.numbered(f"{pci.DEVICES}/{card}/drm", "renderD")
    }


def _count_tiles(card: str) -> int:
    """Only for Ponte Vecchio: on other parts a second GT is the media engine, not a tile."""
    folder = f"{pci.DEVICES}/{card}"
    tiles = files.numbered(folder, "tile") or [
        gt
        for minor in files.numbered(f"{folder}/drm", "card")
        for gt in files.numbered(f"{folder}/drm/card{minor}/gt", "gt")
    ]
    return len(tiles) or 1


def _without_gpus() -> Inventory:
    cards = pci.displays(VENDOR)
    supported = list(filter(_is_supported, cards))
    if cards and not supported:
        if pci.driver(cards[0]) == "i915":
            return Inventory("absent", f"the Intel GPU at {cards[0]} is too old to be an XPU")
        return Inventory("absent", f"the Intel GPU at {cards[0]} is not a model known as an XPU")
    return _missing.unusable("Intel GPU", supported, DRIVERS, "/dev/dri/renderD*")
