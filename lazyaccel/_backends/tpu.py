"""Google TPUs. A device is a chip, which is what the mask counts."""

import os

from .._errors import LazyAccelError
from .._host import files, packages, pci
from .._host.process import Process
from .._records import Device, Inventory, Sign
from . import _masks, _missing, _signs
from .base import Backend

VENDOR = 0x1AE0  # Google's network cards and disks have it too.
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
# float8 counts where it runs faster than bfloat16, which on v6e it does not.
# Source: jax/_src/pallas/mosaic/tpu_info.py in jax-ml/jax.
_DTYPES: dict[str | None, tuple[str, ...]] = {
    **dict.fromkeys(("v2", "v3", "v4", "v5p", "v5e", "v6e"), ("bfloat16",)),
    "7x": ("bfloat16", "float8"),
}
_BEFORE_VFIO = (0x0027, 0x0056, 0x005E)
# The shape of the mesh that a number of chips forms.
_BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1", 8: "2,4,1"}
_CHIPS, _DEVICES, _PATHS = "TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES", "TPU_VISIBLE_DEVICE_PATHS"
_WITH_TWO_DEVICES = ("v2", "v3", "7x")  # to a chip
_FIRST_PORT = 8476  # libtpu's default


class Chips(Inventory):
    nodes: tuple[tuple[str, ...], ...] = ()  # for each chip


class Tpu(Backend):
    name = "tpu"
    masks = (_CHIPS, _DEVICES, _PATHS)

    @property
    def device_type(self) -> str:  # type: ignore[override]
        return "tpu" if packages.is_installed("torch_tpu") else "xla"

    dist_backend = device_type

    def scan(self, details: bool) -> Inventory:
        functions = pci.of_models(VENDOR, _MODELS)
        nodes = _nodes(functions)
        if not nodes:
            return _missing.unusable("TPU", functions, ("vfio-pci",), "/dev/vfio/*")
        # A 7x chip has two functions. tpu-info numbers all chips by their nodes, usable or not.
        slots = [*dict.fromkeys(address.rpartition(".")[0] for address in nodes)]
        chips: dict[int, list[str]] = {}
        for address, node in nodes.items():
            if files.can_use(node):
                chips.setdefault(slots.index(address.rpartition(".")[0]), []).append(address)
        if not chips:
            return _missing.denied(next(iter(nodes.values())))
        return Chips(
            "available",
            devices=tuple(_describe(chip[0], n) for n, chip in chips.items()),
            nodes=tuple(tuple(nodes[address] for address in chip) for chip in chips.values()),
        )

    def select(self, inventory: Inventory) -> Inventory:
        assert isinstance(inventory, Chips)
        if os.environ.get(_PATHS):
            return _pick_by_path(inventory.with_mask_ids(range(len(inventory.devices))))
        synonyms = (_CHIPS,) if _halves(inventory) else (_CHIPS, _DEVICES)
        return _masks.pick_by_position(inventory, synonyms)

    def restrict(self, devices: tuple[Device, ...]) -> dict[str, str]:
        found = self.select(self.scan(False))
        assert isinstance(found, Chips)
        positions = {device.index: position for position, device in enumerate(found.devices)}
        chips = [positions[device.index] for device in devices]
        variables = _masks.listing(devices, (_CHIPS, _DEVICES))
        if halves := _halves(found):
            variables[_DEVICES] = ",".join(str(n) for c in chips for n in halves if n // 2 == c)
        if paths := os.environ.get(_PATHS):
            nodes = (node for chip in chips for node in found.nodes[chip])
            variables[_PATHS] = ",".join(node for node in nodes if node in paths.split(","))
        if len(chips) == len(found.devices):  # The host may be one of many, which its bounds say.
            return variables
        return variables | _slice_of_its_own(chips)

    def signs(self, process: Process) -> Sign | None:
        renamed = os.path.basename(os.environ.get("TPU_LIBRARY_PATH", ""))
        return _signs.holding(process, ("libtpu", renamed or "libtpu"), _open_chip)


def _halves(found: Inventory) -> list[int]:
    """TPU_VISIBLE_DEVICES where it counts the halves of the visible chips, as Ray's does."""
    chips, halves = (
        [files.number(entry.strip(_masks.SPACE)) for entry in os.environ.get(name, "").split(",")]
        for name in (_CHIPS, _DEVICES)
    )
    if found.devices[0].arch not in _WITH_TWO_DEVICES or chips == halves or None in halves:
        return []
    numbers = [half or 0 for half in halves]
    return numbers if {half // 2 for half in numbers} == set(chips) else []


def _pick_by_path(found: Chips) -> Inventory:
    chips = {node: position for position, nodes in enumerate(found.nodes) for node in nodes}
    paths = os.environ[_PATHS].split(",")
    if strays := [path for path in paths if path not in chips]:
        return _masks.undecided(found, _PATHS, f"{strays[0]!r} is no usable TPU's node")
    return _masks.applied(found, list(dict.fromkeys(chips[path] for path in paths)), {_PATHS: ""})


def _slice_of_its_own(chips: list[int]) -> dict[str, str]:
    """What lets a process use part of a host, beside others that do."""
    if len(chips) not in _BOUNDS:
        raise LazyAccelError(f"a process can use 1, 2, 4 or 8 TPU chips, not {len(chips)}")
    variables = {
        # libtpu takes any four chips for a whole host, and locks it (XLA's TryAcquireTpuLock).
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        "TPU_PROCESS_PORT": str(_FIRST_PORT + min(chips)),
    }
    for unit in ("PROCESS", "HOST"):  # Without bounds, it waits for the chips that it lacks.
        variables[f"TPU_CHIPS_PER_{unit}_BOUNDS"] = _BOUNDS[len(chips)]
        variables[f"TPU_{unit}_BOUNDS"] = _BOUNDS[1]
    return variables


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


def _describe(address: str, number: int) -> Device:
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
        physical_index=number,
        integrated=False,
        dtypes=_DTYPES.get(arch),
    )


def _open_chip(process: Process) -> str | None:
    if not _signs.open_node(process, "/dev/vfio/"):
        return _signs.open_node(process, "/dev/accel")
    # Any device that is passed through has a vfio group.
    nodes = _nodes(pci.of_models(VENDOR, _MODELS)).values()
    return min(_signs.open_nodes(process).intersection(nodes), default=None)


BACKEND = Tpu()
