"""Meta's MTIA. Nothing about its driver is public, so only torch can say what is there."""

from .._host import packages
from .._host.process import Process
from .._records import Device, Inventory, Sign
from . import _signs
from .base import Backend


class Mtia(Backend):
    name = "mtia"

    def scan(self, details: bool) -> Inventory:
        process = Process()
        sign = self.signs(process)
        if sign is not None and sign.stage == "started":  # Before that, counting would start it.
            count = process.flag("torch.mtia", "device_count")()
            devices = (Device("mtia", kind="accelerator"),) * count
            return Inventory("available", "", devices) if count else _NO_DEVICE
        if sign is not None or packages.is_installed("mtia"):
            reason = "MTIA devices can be counted only once torch has started it"
            return Inventory("unknown", reason, lasting=False)
        return Inventory("absent", "the MTIA runtime is not installed")

    def signs(self, process: Process) -> Sign | None:
        inherited = _signs.bad_fork(process, "torch._C", "_mtia_isInBadFork")
        return inherited or _signs.initialized(process, "torch.mtia")


_NO_DEVICE = Inventory("absent", "torch has started MTIA, and counts no device")

BACKEND = Mtia()
