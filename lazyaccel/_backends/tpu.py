"""Google TPUs. A device is a chip, which is what the mask counts."""

from __future__ import annotations

import os

from .._host import files, no_fork, pci
from .._records import Device, Inventory
from . import Backend, _masks, _missing, _signs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .._host.process import Process
    from .._records import Sign

_CHIPS, _OLDER_MASK = "TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"
_VENDOR = 0x1AE0  # Google's network cards and disks have it too.
# Each PCI id's generation, and its memory in GiB. v2 and v3 differ only in the subsystem id.
_MODELS: dict[int | None, tuple[str | None, int | None]] = {
    0x0027: (None, None),
    0x0056: (None, None),
    0x005E: ("v4", 32),
    0x0062: ("v5p", 95),
    0x0063: ("v5e", 16),
    0x006F: ("v6e", 32),
    0x0076: ("7x", 192),
    0x007C: ("8t", None),
    0x0083: ("8i", None),
}
_SUBSYSTEMS: dict[int | None, tuple[str, int]] = {0x004E: ("v2", 8), 0x004F: ("v3", 16)}
_BEFORE_VFIO = (0x0027, 0x0056, 0x005E)
# The shape of the mesh that a number of chips forms.
_BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1", 8: "2,4,1"}


class Tpu(Backend):
    name = "tpu"
    device_type = "xla"
    dist_backend = "xla"
    masks = (_CHIPS, _OLDER_MASK)
    _remedies = {
        "no-driver": "Use a TPU VM image, which comes with the driver.",
        "container": "Start the container with each /dev/vfio/* or /dev/accel* as a `--device`.",
        "not-built": "Install jax[tpu], or torch_xla[tpu].",
    }

    def scan(self, details: bool) -> Inventory:
        functions = _functions()
        nodes = _nodes(functions)
        if not nodes:
            return _missing.unusable("TPU", functions, ("vfio-pci",), "/dev/vfio/*")
        chips: dict[str, str] = {}  # A 7x chip has two functions.
        for address, node in nodes.items():
            if files.can_use(node):
                chips.setdefault(address.rpartition(".")[0], address)
        if not chips:
            return _missing.denied(next(iter(nodes.values())))
        return Inventory("available", "", tuple(map(_describe, chips.values())))

    def select(self, inventory: Inventory) -> Inventory:
        present = [name for name in self.masks if name in os.environ]
        if not present:
            return super().select(inventory)
        if len({os.environ[name] for name in present}) > 1:
            return _masks.undecided(inventory, _CHIPS, f"{_masks.quote(_OLDER_MASK)} differs")
        return _masks.pick(inventory, present[0], range(len(inventory.devices)))

    def restrict(self, devices: tuple[Device, ...]) -> dict[str, str]:
        addresses = [chip.pci_address for chip in self.scan(False).devices]
        mask = ",".join(str(addresses.index(device.pci_address)) for device in devices)
        variables = {name: mask for name in self.masks if name == _CHIPS or name in os.environ}
        if len(devices) == len(addresses):  # The host may be one of many, which its bounds say.
            return variables
        if len(devices) not in _BOUNDS:
            with no_fork:
                from .._errors import LazyAccelError
            raise LazyAccelError(f"a process can use 1, 2, 4 or 8 TPU chips, not {len(devices)}")
        # Without bounds, libtpu waits for the chips that it was not given.
        for unit in ("PROCESS", "HOST"):
            variables[f"TPU_CHIPS_PER_{unit}_BOUNDS"] = _BOUNDS[len(devices)]
            variables[f"TPU_{unit}_BOUNDS"] = _BOUNDS[1]
        return variables

    def signs(self, process: Process) -> Sign | None:
        renamed = os.path.basename(os.environ.get("TPU_LIBRARY_PATH", ""))
        return _signs.holding(process, ("libtpu", renamed or "libtpu"), _open_chip)


def _functions() -> list[str]:
    return [address for address in pci.from_vendor(_VENDOR) if pci.device_id(address) in _MODELS]


def _nodes(functions: list[str]) -> dict[str, str]:
    """The device node of each function that has a driver, in the nodes' order."""
    found = {}
    for position, address in enumerate(functions):
        folder, driver = f"{pci.DEVICES}/{address}", pci.driver(address)
        if driver == "vfio-pci":
            group = files.number(files.link_name(f"{folder}/iommu_group") or "")
            if group is not None:
                found[address] = ("/dev/vfio/", group)
        elif pci.device_id(address) in _BEFORE_VFIO:
            minor = next(iter(files.numbered(f"{folder}/accel", "accel")), position)
            if driver or files.exists(f"/dev/accel{minor}"):
                found[address] = ("/dev/accel", minor)
    return {each: "{}{}".format(*found[each]) for each in sorted(found, key=found.__getitem__)}


def _describe(address: str) -> Device:
    arch, gibibytes = _MODELS[pci.device_id(address)]
    if arch is None:
        subsystem = files.read_int(f"{pci.DEVICES}/{address}/subsystem_device", 16)
        arch, gibibytes = _SUBSYSTEMS.get(subsystem, (None, None))
    return Device(
        "tpu",
        kind="accelerator",
        name=arch and f"TPU {arch}",
        pci_address=address,
        arch=arch,
        memory=gibibytes and gibibytes << 30,
        numa_node=pci.numa_node(address),
    )


def _open_chip(process: Process) -> str | None:
    if not _signs.open_node(process, "/dev/vfio/"):
        return _signs.open_node(process, "/dev/accel")
    # Any device that is passed through has a vfio group.
    return min(_signs.open_nodes(process).intersection(_nodes(_functions()).values()), default=None)


BACKEND = Tpu()
