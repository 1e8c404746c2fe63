"""Huawei Ascend. Its mask counts the devices that are present, not the N of /dev/davinciN."""

import os

from .._host import files, pci
from .._host.process import Process
from .._records import Device, Inventory, Sign
from . import _masks, _missing, _signs
from .base import DTYPES, Backend
from .catalogue import CATALOGUE

# ASCEND_VISIBLE_DEVICES is not a mask here: the container runtime has already applied it.
_MASK = "ASCEND_RT_VISIBLE_DEVICES"
_NODE, _MANAGER = "/dev/davinci", "/dev/davinci_manager"
_LIBRARIES = CATALOGUE["npu"].libraries
VENDOR = 0x19E5  # Huawei's network cards and bridges have it too.
# The ids are from users' public scripts. Huawei documents none.
_MODELS: dict[int | None, str | None] = {
    **dict.fromkeys((0xD100, 0xD500, 0xD801)),
    0xD802: "Ascend 910B",
    0xD803: "Ascend 910C",
}


class Npu(Backend):
    name = "npu"
    dist_backend = "hccl"
    masks = (_MASK,)

    def scan(self, details: bool) -> Inventory:
        minors = files.numbered("/dev", "davinci")
        if not minors:
            cards = pci.of_models(VENDOR, _MODELS)
            return _missing.unusable("Ascend NPU", cards, ("devdrv_device_driver",), f"{_NODE}*")
        if files.exists(_MANAGER) and not files.can_use(_MANAGER):
            return _missing.denied(_MANAGER)
        if not (usable := [minor for minor in minors if files.can_use(f"{_NODE}{minor}")]):
            return _missing.denied(f"{_NODE}{minors[0]}")
        # Nothing links a node to its card, so a name is known only when all cards agree.
        cards = pci.of_models(VENDOR, _MODELS) if details else []
        names = {_MODELS[pci.device_id(card)] for card in cards}
        pci_id = pci.id_at(cards[0]) if len(set(map(pci.id_at, cards))) == 1 else None
        device = Device("npu", kind="accelerator", pci_id=pci_id)
        # Source of the types: accelerator/npu_accelerator.py in deepspeedai/DeepSpeed.
        if len(names) == 1 and (name := names.pop()):
            device = device.replace(name=name, integrated=False, dtypes=DTYPES[:2])
        # Users' scripts take a node's number for npu-smi's Phy-ID.
        return Inventory("available", "", tuple(device.replace(physical_index=n) for n in usable))

    def select(self, inventory: Inventory) -> Inventory:
        inventory = inventory.with_mask_ids(range(len(inventory.devices)))
        if _MASK not in os.environ:
            return super().select(inventory)
        positions, problem = parse_mask(os.environ[_MASK], len(inventory.devices))
        return _masks.applied(inventory, positions, {_MASK: problem})

    def restrict(self, devices: tuple[Device, ...]) -> dict[str, str]:
        rising = tuple(sorted(devices, key=lambda device: device.index or 0))
        return _masks.listing(rising, self.masks)

    def signs(self, process: Process) -> Sign | None:
        if not process.libraries(*_LIBRARIES):
            return None
        if process.flag("torch_npu.npu", "_is_internal_in_bad_fork") is True:
            return Sign("inherited", "torch_npu.npu says that it started before the fork.")
        sign = (
            _signs.bad_fork(process, "torch_npu._C", "_npu_isInBadFork")  # in older bridges
            or _signs.initialized(process, "torch_npu.npu")
            or _signs.holding(process, _LIBRARIES, _open_device)
        )
        if sign is None and _MANAGER in _signs.open_nodes(process):
            return Sign("uncertain", f"{_MANAGER} is open, perhaps only to count the devices.")
        return sign


def parse_mask(mask: str, count: int) -> tuple[list[int], str]:
    """The chosen positions, and why the list was cut short or voided.

    Source: `_parse_visible_devices` in Ascend/pytorch, torch_npu/npu/__init__.py.
    """
    ids, problem = [], ""
    for entry in mask.removesuffix(",").split(",") if mask else ():
        rest = entry.lstrip("0123456789")
        if (number := files.number(entry.removesuffix(rest))) is not None:
            ids.append(number)
        if rest or number is None:
            problem = f"{entry!r} is not a plain number"
            break
    if ids != sorted(set(ids)):
        return [], "its entries must rise"
    if beyond := [each for each in ids if each >= count]:
        return ids[: -len(beyond)], _masks.not_an_index(str(beyond[0]), count)
    return ids, problem


def _open_device(process: Process) -> str | None:
    return _signs.open_node(process, _NODE)


BACKEND = Npu()
