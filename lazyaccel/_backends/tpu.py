"""Google TPUs. A device is a chip, which is what the mask counts."""

import os

from .._host import files, hints, pci
from .._host.process import Process
from .._records import Device, Inventory, Sign
from . import Backend, _masks, _missing, _signs

_VENDOR = 0x1AE0  # Google's network cards and disks have it too.
# Each PCI id's generation, and its memory in GiB. v2 and v3 differ only in the subsystem id.
# Sources: tpu_info/device.py in AI-Hypercomputer/cloud-accelerator-diagnostics, and
# jax/_src/hardware_utils.py in jax-ml/jax.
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
    masks = ("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES")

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
        return _masks.pick_by_position(inventory, self.masks)

    def restrict(self, devices: tuple[Device, ...]) -> dict[str, str]:
        found = self.select(self.scan(False))
        variables = _masks.by_position(found, devices, self.masks)
        if len(devices) == len(found.devices):  # The host may be one of many, which its bounds say.
            return variables
        if len(devices) not in _BOUNDS:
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

    def tools(self) -> "hints.BackendTools":
        remedies = {
            "no-driver": "Use a TPU VM image, which comes with the driver.",
            "container": "Start it with each /dev/vfio/* or /dev/accel* as a `--device`.",
            "not-built": "Install jax[tpu], or torch_xla[tpu].",
        }
        return super().tools().replace(remedies=remedies, model=_model)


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


def _model(model: "hints.Model", count: int) -> None:
    for group, address in enumerate(model.cards(count, 0x1AE0, 0x0063, 0xFF0000, "vfio-pci")):
        model.nodes("vfio/vfio", f"vfio/{group}")
        model.link(f"{model.pci(address)}/iommu_group", f"sys/kernel/iommu_groups/{group}")


BACKEND = Tpu()
