"""Finds NVIDIA GPUs in the kernel's files, and says where those cannot decide.

A GPU counts if its /dev/nvidiaN may be opened. /proc/driver/nvidia names it, but lists the whole
host in a CDI container and nothing under gVisor. A Jetson has one GPU, with nodes of its own.

Source: nv-procfs.c and nv-caps.c in NVIDIA/open-gpu-kernel-modules.
"""

from _collections_abc import Iterable

from ..._host import cached, files, hints, pci
from ..._records import Device, Inventory, Record

PROC = "/proc/driver/nvidia"
#: The first driver branch that runs each major version of CUDA.
#: Source: docs.nvidia.com/deploy/cuda-compatibility/minor-version-compatibility.html
FIRST_BRANCH = {9: 384, 10: 410, 11: 450, 12: 525, 13: 580}
_VENDOR, _CONTROL = 0x10DE, "/dev/nvidiactl"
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
    doubt: str = ""  # why NVML must be asked: "no-files", "mig", "missing-nodes" or "spare-nodes"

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
        return _denied(reason, version, "mig")
    return Gpus("available", reason, devices, version, gpus=gpus)


@cached
def from_files() -> Inventory:
    """Count the GPUs, waking none of them and starting no process."""
    nodes = files.numbered("/dev", "nvidia")
    addresses = sorted(files.names(f"{PROC}/gpus"), key=pci.bus_order)
    if addresses or (nodes and files.exists(PROC)):
        return _from_driver(addresses, nodes)
    if files.exists("/dev/dxg") or files.platform() == "win32":
        return Gpus("unknown", doubt="no-files")
    if jetson_node := next(filter(files.exists, JETSON_NODES), None):
        if not files.can_use(jetson_node):
            reason = f"this user may not open {jetson_node} (the video group may)"
            return _denied(reason, None, "permission", jetson_node)
        return available([Gpu(Device("cuda"))], None, "the Jetson's integrated GPU can be used")
    if nodes and not files.names(pci.DEVICES):  # a gVisor too old to show even `params`
        return _from_driver([], nodes)
    return _without_gpus()


def _from_driver(addresses: list[str], nodes: list[int]) -> Inventory:
    version = kernel_version()
    if files.exists(_CONTROL) and not files.can_use(_CONTROL):
        return _denied(f"this process may not open {_CONTROL}", version, "permission", _CONTROL)
    listed: list[Gpu] = []
    excluded: list[Gpu] = []
    for address in addresses:
        # Reading a suspended GPU's file would wake it, which takes over a second.
        fields = {} if pci.is_suspended(address) else _information(address)
        is_excluded = "Yes" in (fields.get("GPU Excluded"), fields.get("Blacklisted"))
        (excluded if is_excluded else listed).append(_as_gpu(address, fields))
    if excluded and not listed:
        return _denied("the driver is set to exclude every GPU", version, "excluded")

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

    found = available(gpus, version) if gpus else _without_nodes(nodes, version)
    if gpus and _shows_mig([gpu.minor for gpu in gpus]):
        return found.replace(doubt="mig")
    if len(nodes) < len(listed) and nodes_are_made_on_demand():
        return found.replace(doubt="missing-nodes")
    return found.replace(doubt="spare-nodes") if extra and addresses else found


def _without_nodes(nodes: list[int], version: str | None) -> Gpus:
    if nodes:
        reason = "file permissions or a device cgroup deny this process every /dev/nvidiaN"
        return _denied(reason, version, "cgroup", f"/dev/nvidia{nodes[0]}")
    if files.in_container():
        reason = "the host has NVIDIA GPUs, but this container was started without them"
        return _denied(reason, version, "container")
    reason = "the driver lists GPUs, but there is no /dev/nvidiaN and it is set not to create any"
    return _denied(reason, version, "no-node", "/dev/nvidia*")


def _denied(
    reason: str, version: str | None, cause: "hints.Cause", node: str | None = None
) -> Gpus:
    return Gpus("denied", reason, (), version, cause, node)


def _without_gpus() -> Inventory:
    from .. import _missing

    version = kernel_version()
    cards = [address for address in pci.from_vendor(_VENDOR) if pci.is_display(address)]
    # Only a container hides the driver's files in /proc, whether or not it has left a mark.
    if hidden := next((card for card in cards if pci.driver(card) == "nvidia"), None):
        reason = f"the NVIDIA GPU at {hidden} is hidden from this container"
        return _denied(reason, version, "container")
    if cards and version and not pci.driver(cards[0]):
        reason = f"the loaded driver, {version}, did not take the NVIDIA GPU at {cards[0]}"
        return Inventory("no-driver", reason)
    found = _missing.unusable("NVIDIA GPU", cards, ("nvidia",), "/dev/nvidia*")
    return found if cards else found.replace(driver_version=version)


def major(version: str | None) -> int | None:
    """13 for CUDA's "13.0", and the branch, 580, for a driver's "580.65.06"."""
    return files.number((version or "").partition(".")[0])


def _shows_mig(minors: list[int | None]) -> bool:
    """Whether there are MIG instances: any that we were granted, or any on these GPUs."""
    if any(3 <= n <= 4322 for n in files.numbered("/dev/nvidia-caps", "nvidia-cap")):
        return True
    return any(files.numbered(f"{PROC}/capabilities/gpu{minor}/mig", "gi") for minor in minors)


def kernel_version() -> str | None:
    """The kernel module's version, which libcuda's need not be."""
    return _parse_version(files.read("/sys/module/nvidia/version") or "") or _parse_version(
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


def woken(gpu: Gpu) -> Gpu:
    """With what its file says, if that was left unread because the GPU was suspended."""
    address = gpu.device.pci_address
    if address and gpu.minor is None and gpu.device.name is None:
        return _as_gpu(address, _information(address)).replace(instances=gpu.instances)
    return gpu


def nodes_are_made_on_demand() -> bool:
    settings = parse_fields(files.read(f"{PROC}/params") or "")
    return settings.get("ModifyDeviceFiles") != "0" and not files.in_container()
