"""The processor, so that the "cpu" from `device_type()` can be asked about. It is never chosen."""

from .._records import Device, Inventory
from . import Backend


class Cpu(Backend):
    name = "cpu"

    def scan(self, details: bool) -> Inventory:
        return Inventory("available", "", (Device("cpu", kind="cpu"),))  # torch counts one too.


BACKEND = Cpu()
