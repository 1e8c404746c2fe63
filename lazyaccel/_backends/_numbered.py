"""A backend whose devices are numbered nodes, with a mask of indices and a bridge for torch."""

from .._host import files, pci
from .._host.process import Process
from .._records import Device, Inventory, Sign
from . import _masks, _missing, _signs
from .base import Backend
from .catalogue import CATALOGUE


def before_a_gap(nodes: list[str]) -> list[int | None]:
    """Each node's number. Past a gap, a vendor's tool may go by that or by its position."""
    return [
        n if node == f"{node.rstrip('0123456789')}{n}" else None for n, node in enumerate(nodes)
    ]


class NumberedNodes(Backend):
    what: str  # one device, in words
    kind: str
    vendor: int  # on the PCI bus
    driver: str
    node: str  # without its number
    initialized_in: str  # the module that holds the bridge's `_initialized`
    bad_fork: tuple[str, str]  # the module and the function

    def scan(self, details: bool) -> Inventory:
        nodes = [f"{self.node}{n}" for n in files.numbered("/dev", self.node.removeprefix("/dev/"))]
        if not nodes:
            cards = pci.from_vendor(self.vendor)
            return _missing.unusable(self.what, cards, (self.driver,), f"{self.node}*")
        if not (usable := list(filter(files.can_use, nodes))):
            return _missing.denied(nodes[0])
        numbers = before_a_gap(usable)  # No vendor documents this. Users' scripts assume it.
        devices = tuple(Device(self.name, kind=self.kind, physical_index=n) for n in numbers)
        return Inventory("available", "", devices)

    def select(self, inventory: Inventory) -> Inventory:
        return _masks.pick_by_position(inventory, self.masks)

    def restrict(self, devices: tuple[Device, ...]) -> dict[str, str]:
        return _masks.listing(devices, self.masks)

    def signs(self, process: Process) -> Sign | None:
        libraries = CATALOGUE[self.name].libraries
        return (
            _signs.bad_fork(process, *self.bad_fork)
            or _signs.initialized(process, self.initialized_in)
            or _signs.holding(process, libraries, lambda each: _signs.open_node(each, self.node))
        )
