"""NVIDIA GPUs. Only the scan is on the import path; the rest loads when it is needed."""

from __future__ import annotations

import os

from ..._host import no_fork
from .. import Backend
from . import _scan

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..._host.process import Process
    from ..._records import Device, Inventory, Sign

MASK = "CUDA_VISIBLE_DEVICES"
ORDER = "CUDA_DEVICE_ORDER"


class Cuda(Backend):
    name = "cuda"
    dist_backend = "nccl"
    masks = (MASK, ORDER)
    _trap = f"{__name__}._trap"

    def scan(self, details: bool) -> Inventory:
        return _scan.detailed() if details else _scan.quick()

    def select(self, inventory: Inventory) -> Inventory:
        assert isinstance(inventory, _scan.Gpus)
        mask = os.environ.get(MASK)
        if mask is None and inventory.is_uniform and not inventory.has_mig:
            return super().select(inventory)
        with no_fork:
            from ._select import select
        return select(inventory, mask, by_bus=os.environ.get(ORDER) == "PCI_BUS_ID")

    def restrict(self, devices: tuple[Device, ...]) -> dict[str, str]:
        with no_fork:
            from ._select import mask_for
        return {MASK: mask_for(devices, os.environ.get(MASK))}

    def signs(self, process: Process) -> Sign | None:
        with no_fork:
            from ._runtime import signs
        return signs(process)

    def start(self) -> None:
        with no_fork:
            from ._runtime import start
        start()


BACKEND = Cuda()
