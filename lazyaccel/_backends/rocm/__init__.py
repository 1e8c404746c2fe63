"""AMD GPUs."""

from ..._host import hints
from ..._records import Device, Inventory, Sign
from .. import Backend
from . import _mask, _scan


class Rocm(Backend):
    name = "rocm"
    device_type = "cuda"
    dist_backend = "nccl"  # RCCL answers to that name.
    masks = (_mask.ROCR, _mask.HIP, _mask.CUDA)
    settings = (_scan.OVERRIDE,)

    def scan(self, details: bool) -> Inventory:
        return _scan.scan(details)

    def select(self, inventory: Inventory) -> Inventory:
        return _mask.select(inventory)

    def restrict(self, devices: tuple[Device, ...]) -> dict[str, str]:
        return _mask.masks_for(devices, self.scan(False))

    def signs(self, process: "hints.Process") -> Sign | None:
        from ._runtime import signs

        return signs(process)

    def start(self) -> None:
        from ._runtime import start

        start()

    def tools(self) -> "hints.BackendTools":
        from ._tools import TOOLS

        return TOOLS


BACKEND = Rocm()
