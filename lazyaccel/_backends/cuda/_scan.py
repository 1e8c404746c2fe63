"""Finds NVIDIA GPUs in the kernel's files, and turns to NVML only where they cannot decide.

The search order:

1. Windows and WSL2 have no such files: NVML.
2. A Jetson has one integrated GPU, with nodes of its own.
3. Otherwise a GPU counts if its /dev/nvidiaN may be opened. /proc/driver/nvidia names it, but
   lists the whole host in a CDI container and nothing under gVisor.
4. Nodes that may be yet to be created, nodes that nothing explains, and MIG: NVML.
"""

from __future__ import annotations

from ..._host import cached, files, no_fork, pci
from ..._records import Device, Inventory, Record
from .. import _missing
from . import PROC, module_version, shows_mig

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

_VENDOR = 0x10DE
JETSON_NODES = ("/dev/nvgpu/igpu0/ctrl", "/dev/nvhost-ctrl-gpu", "/dev/nvhost-gpu")


class Instance(Record):
    """A MIG compute instance."""

    device: Device
    gpu_instance: int | None = None
    compute_instance: int | None = None


class Gpu(Record):
    """A physical GPU."""

    device: Device
    minor: int | None = None
    instances: tuple[Instance, ...] | None = None  # None unless it is in MIG mode

    @property
    def devices(self) -> list[Device]:
        """What a program can run on: the GPU, or else its instances."""
        return [self.device] if self.instances is None else [i.device for i in self.instances]


class Gpus(Inventory):
    """The usable GPUs in PCI order. `devices` holds each one's `devices` in turn."""

    gpus: tuple[Gpu, ...] = ()
    is_detailed: bool = False

    @property
    def has_mig(self) -> bool:
        return any(gpu.instances is not None for gpu in self.gpus)

    @property
    def is_uniform(self) -> bool:
        """Whether nothing shows two models, whose order only the driver knows."""
        names = {gpu.device.name for gpu in self.gpus}
        if None not in names:
            return len(names) == 1
        addresses = filter(None, (gpu.device.pci_address for gpu in self.gpus))
        return len(names) <= 2 and len(set(map(pci.device_id, addresses))) <= 1


def available(gpus: Iterable[Gpu], version: str | None, reason: str = "") -> Gpus:
    gpus = tuple(gpus)
    devices = tuple(device for gpu in gpus for device in gpu.devices)
    if not devices:
        reason = "the GPUs are in MIG mode, and this process may use no instance of them"
    return Gpus("available" if devices else "denied", reason, devices, version, gpus)


@cached
def quick() -> Inventory:
    """Count the GPUs, waking none of them and starting no process where files decide."""
    nodes = files.numbered("/dev", "nvidia")
    addresses = sorted(files.names(f"{PROC}/gpus"), key=pci.bus_order)
    if addresses or (nodes and files.exists(PROC)):
        return _from_driver(addresses, nodes)
    if files.exists("/dev/dxg") or files.platform() == "win32":
        with no_fork:
            from . import _nvml
        return _nvml.scan_without_files()
    if jetson_node := next(filter(files.exists, JETSON_NODES), None):
        if not files.can_use(jetson_node):
            return Inventory(
                "denied", f"this user may not open {jetson_node} (the video group may)"
            )
        return available([Gpu(Device("cuda"))], None, "the Jetson's integrated GPU can be used")
    if nodes and not files.names(pci.DEVICES):  # a gVisor too old to show even `params`
        return _from_driver([], nodes)
    return _without_gpus()


@cached
def detailed() -> Inventory:
    """The same GPUs as `quick()`, with all that the files and NVML know of them."""
    found = quick()
    if not isinstance(found, Gpus) or not found.devices:
        return found
    with no_fork:
        from . import _nvml
    gpus = [_woken(gpu) for gpu in found.gpus]
    gpus = [_with_numa_node(gpu) for gpu in _nvml.fill_in(gpus)]
    return available(gpus, found.driver_version, found.reason).replace(is_detailed=True)


def _from_driver(addresses: list[str], nodes: list[int]) -> Inventory:
    version = kernel_version()
    if files.exists("/dev/nvidiactl") and not files.can_use("/dev/nvidiactl"):
        return Inventory("denied", "this process may not open /dev/nvidiactl", (), version)
    listed: list[Gpu] = []
    excluded: list[Gpu] = []
    for address in addresses:
        # Reading a suspended GPU's file would wake it, which takes over a second.
        fields = {} if pci.is_suspended(address) else _information(address)
        is_excluded = "Yes" in (fields.get("GPU Excluded"), fields.get("Blacklisted"))
        (excluded if is_excluded else listed).append(_as_gpu(address, fields))
    if excluded and not listed:
        return Inventory("denied", "the driver is set to exclude every GPU", (), version)

    explained = {gpu.minor for gpu in (*listed, *excluded)}
    usable = {minor for minor in nodes if files.can_use(f"/dev/nvidia{minor}")}
    spare = sorted(usable - explained)
    unmatched = sum(gpu.minor is None for gpu in listed)
    if len(spare) >= unmatched:
        gpus = [gpu for gpu in listed if gpu.minor is None or gpu.minor in usable]
        extra = spare[unmatched:]
        # On bare metal a node with no GPU behind it is left over; a container hides GPUs' files.
        if extra and (not addresses or files.in_container()):
            gpus += [Gpu(Device("cuda"), minor) for minor in extra]
    else:  # Only some of the unread GPUs are ours, and nothing says which.
        gpus = [gpu for gpu in listed if gpu.minor in usable]
        gpus += [Gpu(Device("cuda"), minor) for minor in spare]
        extra = []

    if gpus and shows_mig([gpu.minor for gpu in gpus]):
        with no_fork:
            from . import _mig
        return _mig.scan(gpus, version)
    may_appear = len(nodes) < len(listed) and nodes_are_made_on_demand()
    if may_appear or (extra and addresses):
        with no_fork:
            from . import _nvml
        asked = _nvml.scan(version, "the GPUs' device nodes do not exist yet")
        if asked.devices or (may_appear and not gpus):
            return asked
    if gpus:
        return available(gpus, version)
    return Inventory("denied", _why_no_node(nodes), (), version)


def _why_no_node(nodes: list[int]) -> str:
    if nodes:
        return "file permissions or a device cgroup deny this process every /dev/nvidiaN"
    if files.in_container():
        return "the host has NVIDIA GPUs, but this container was started without them"
    return "the driver lists GPUs, but there is no /dev/nvidiaN and it is set not to create any"


def _without_gpus() -> Inventory:
    version = kernel_version()
    cards = [address for address in pci.from_vendor(_VENDOR) if pci.is_display(address)]
    # Only a container hides the driver's files in /proc, whether or not it has left a mark.
    if hidden := next((card for card in cards if pci.driver(card) == "nvidia"), None):
        reason = f"the NVIDIA GPU at {hidden} is hidden from this container"
        return Inventory("denied", reason, (), version)
    if cards and version and not pci.driver(cards[0]):
        reason = f"the loaded driver, {version}, did not take the NVIDIA GPU at {cards[0]}"
        return Inventory("no-driver", reason)
    found = _missing.unusable("NVIDIA GPU", cards, ("nvidia",), "/dev/nvidia*")
    return found if cards else found.replace(driver_version=version)


def kernel_version() -> str | None:
    """The kernel module's version, which libcuda's need not be."""
    return _parse_version(module_version() or "") or _parse_version(
        files.read(f"{PROC}/version") or ""
    )


def _parse_version(text: str) -> str | None:
    # NVRM version: NVIDIA UNIX x86_64 Kernel Module  570.195.03  Sat Sep 20 01:10:00 UTC 2025
    for word in text.partition("\n")[0].split():
        parts = word.split(".")
        if len(parts) in (2, 3) and None not in map(files.number, parts):
            return word
    return None


def _information(address: str) -> dict[str, str]:
    return parse_fields(files.read(f"{PROC}/gpus/{address}/information") or "")


def parse_fields(text: str) -> dict[str, str]:
    # Model: \t\t NVIDIA L4
    # Device Minor: \t 0
    pairs = (line.partition(":") for line in text.split("\n"))
    return {key: value.strip() for key, _, value in pairs}


def _as_gpu(address: str, fields: dict[str, str]) -> Gpu:
    name, uuid = fields.get("Model"), fields.get("GPU UUID", "")
    device = Device(
        "cuda",
        name=None if name in ("", "Unknown") else name,
        # Question marks stand for the UUID of a GPU that has never been opened.
        uuid=uuid if uuid.startswith("GPU-") and "?" not in uuid else None,
        pci_address=address,
    )
    return Gpu(device, files.number(fields.get("Device Minor", "")))


def _woken(gpu: Gpu) -> Gpu:
    address = gpu.device.pci_address
    if address and gpu.minor is None and gpu.device.name is None:
        return _as_gpu(address, _information(address)).replace(instances=gpu.instances)
    return gpu


def _with_numa_node(gpu: Gpu) -> Gpu:
    node = pci.numa_node(gpu.device.pci_address) if gpu.device.pci_address else None
    instances = gpu.instances and tuple(
        each.replace(device=each.device.replace(numa_node=node)) for each in gpu.instances
    )
    return gpu.replace(device=gpu.device.replace(numa_node=node), instances=instances)


def nodes_are_made_on_demand() -> bool:
    settings = parse_fields(files.read(f"{PROC}/params") or "")
    return settings.get("ModifyDeviceFiles") != "0" and not files.in_container()
