"""Cambricon MLUs. Sources: Cambricon/torch_mlu, and gpustack/runtime for the PCI vendor."""

import os

from .._records import Device, Inventory
from . import _masks
from ._numbered import NumberedNodes

_OWN = ("MLU_VISIBLE_DEVICES", "CN_VISIBLE_DEVICES")  # Ray sets the second.
_FALLBACK = "CUDA_VISIBLE_DEVICES"  # It counts only where neither of those is set.


class Mlu(NumberedNodes):
    name = "mlu"
    dist_backend = "cncl"
    masks = (*_OWN, _FALLBACK)
    what, kind = "Cambricon MLU", "accelerator"
    vendor, driver, node = 0xCABC, "cambricon-pci-drv", "/dev/cambricon_dev"
    initialized_in = "torch_mlu.mlu"
    bad_fork = ("torch_mlu._MLUC", "_mlu_isInBadFork")

    def select(self, inventory: Inventory) -> Inventory:
        has_own = any(name in os.environ for name in _OWN)
        return _masks.pick_by_position(inventory, _OWN if has_own else (_FALLBACK,))

    def restrict(self, devices: tuple[Device, ...]) -> dict[str, str]:
        return _masks.listing(devices, _OWN)


BACKEND = Mlu()
