"""Finds NVIDIA GPUs in the kernel's files, and says where those cannot decide.

A GPU counts if its /dev/nvidiaN may be opened. /proc/driver/nvidia names it, but lists the whole
host in a CDI container and nothing under gVisor. A Jetson has one GPU, with nodes of its own.

Source: nv-procfs.c and nv-caps.c in NVIDIA/open-gpu-kernel-modules.
"""

import os
import sys
from _collections_abc import Iterable, Iterator
from stat import S_ISLNK

from ..._host import files, pci
from ..._host.cache import cached
from ..._host.guest import hints, swallow
from ..._records import Device, Inventory, Record
from ..base import DTYPES

MASK, ORDER = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"
PROC = "/proc/driver/nvidia"
#: The first driver branch that runs each major version of CUDA.
#: Source: docs.nvidia.com/deploy/cuda-compatibility/minor-version-compatibility.html
FIRST_BRANCH = {9: 384, 10: 410, 11: 450, 12: 525, 13: 580}
#: What the NVML child reports for a GPU that gave error 4, however pynvml words that error.
#: Stored snapshots hold this token, so it must never change.
NO_PERMISSION = "Insufficient Permissions"
VENDOR, _CONTROL = 0x10DE, "/dev/nvidiactl"
JETSON_NODES = ("/dev/nvgpu/igpu0/ctrl", "/dev/nvhost-ctrl-gpu", "/dev/nvhost-gpu")
# The loader searches the first of these that exists, and then /usr/lib.
_SYSTEM_FOLDERS = ("/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu", "/usr/lib64")
# {"format":1,"CUDA version":"13.2","driver":[535,570,580,590,595],"device":[1,2,7]}
_NOTE, _NOTE_WITHIN = b'{"format":1,"CUDA version":"', 48 << 10  # of the library's end
_FIRST_BRANCH_WITH_NOTE = 575
_SMALLEST = 128 << 10  # The toolkit's stub is under 100 KB, and an image may hold a blank.
_DATA_CENTRE = ("Tesla", *(f"NVIDIA {start}" for start in ("A", "B", "H", "L", "GB", "GH")))
_JETSON_CHIPS = {"tegra210": 53, "tegra186": 62, "tegra194": 72, "tegra234": 87, "tegra264": 110}
_INTEGRATED = (*_JETSON_CHIPS.values(), 101, 121)  # Thor's number before CUDA 13, and the GB10
# Sources: "Compute Capabilities" in the CUDA Programming Guide, and for the last two types
# the support matrix in NVIDIA's Transformer Engine manual.
_FIRST_WITH_DTYPE = (53, 80, 89)
# The first and last PCI id of each run of chips with one capability. Before Pascal, runs are
# short, and some of an older chip's ids lie among a newer one's.
# Source: pci-ids.ucw.cz/read/PC/10de
_CHIPS = (
    *((0x0FC0, 0x0FFF, 30), (0x1001, 0x102A, 35), (0x102D, 0x102D, 37), (0x1180, 0x11FF, 30)),
    *((0x1280, 0x12BF, 35), (0x1340, 0x13BF, 50), (0x13C0, 0x143F, 52), (0x15F0, 0x15FF, 60)),
    *((0x1617, 0x1667, 52), (0x174D, 0x179C, 50), (0x17C0, 0x17FF, 52), (0x1B00, 0x1D7F, 61)),
    *((0x1D80, 0x1DFF, 70), (0x1E00, 0x1FFF, 75), (0x2080, 0x20FF, 80), (0x2180, 0x21FF, 75)),
    *((0x2200, 0x227F, 86), (0x2300, 0x237F, 90), (0x2400, 0x25FF, 86), (0x2680, 0x28FF, 89)),
    *((0x2900, 0x29FF, 100), (0x2B00, 0x2B7F, 110), (0x2B80, 0x2DFF, 120), (0x2E00, 0x2E7F, 121)),
    *((0x2F00, 0x2F7F, 120), (0x3180, 0x327F, 103)),
)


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
    nvml_index: int | None = None

    @property
    def devices(self) -> list[Device]:
        """What a program can run on: the GPU, or else its instances."""
        return [self.device] if self.instances is None else [i.device for i in self.instances]


class Gpus(Inventory):
    """The usable GPUs in PCI order. `devices` holds each one's `devices` in turn."""

    gpus: tuple[Gpu, ...] = ()
    is_detailed: bool = False
    doubt: str = ""  # why NVML must be asked: "no-files", "mig", "missing-nodes" or "spare-nodes"
    dead: tuple[Device, ...] = ()  # listed by the driver, and omitted by NVML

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
    numbers = [gpu.nvml_index for gpu in gpus]
    # nvidia-smi counts the GPUs that it may open, in PCI order. Source: Slurm's gres.shtml.
    if set(numbers) == {None}:
        numbers = list(range(len(gpus)))
    devices = tuple(
        device.replace(
            physical_index=number,
            mask_id=str(position),
            memory=device.memory or (system_memory("MemTotal") if device.integrated else None),
        )
        for position, (gpu, number) in enumerate(zip(gpus, numbers, strict=True))
        for device in gpu.devices
    )
    if not devices:
        reason = "the GPUs are in MIG mode, and this process may use no instance of them"
        return _denied(reason, version, "mig")
    return Gpus("available", reason, devices, version, gpus=gpus)


def possibly_visible(found: Inventory) -> list[Device]:
    """The visible GPUs, or all of them where nothing says which has which index."""
    return list(found.unordered or found.visible or found.devices)


def system_memory(field: str) -> int | None:
    """A figure of /proc/meminfo in bytes. An integrated GPU has no memory but the system's."""
    text = parse_fields(files.read("/proc/meminfo") or "").get(field, "")
    kibibytes = files.number(text.removesuffix(" kB"))
    return kibibytes and kibibytes << 10


@cached
def from_files() -> Inventory:
    """Count the GPUs, waking none of them and starting no process."""
    nodes = files.numbered("/dev", "nvidia")
    addresses = sorted(files.names(f"{PROC}/gpus"), key=pci.bus_order)
    # An Orin has /dev/nvidia0 too, for its display.
    if not addresses and (jetson_node := next(filter(files.exists, JETSON_NODES), None)):
        return _jetson(jetson_node)
    if addresses or (nodes and files.exists(PROC)):
        return _from_driver(addresses, nodes)
    if files.exists("/dev/dxg") or files.platform() == "win32":
        return Gpus("unknown", doubt="no-files")
    if nodes and not files.names(pci.DEVICES):  # a gVisor too old to show even `params`
        return _from_driver([], nodes)
    return _without_gpus()


def _jetson(control: str) -> Gpus:
    for node in (control, "/dev/nvmap"):
        if files.exists(node) and not files.can_use(node):
            reason = f"this user may not open {node} (the video group may)"
            return _denied(reason, None, "permission", node)
    board = files.read("/proc/device-tree/compatible") or ""
    number = next((n for chip, n in _JETSON_CHIPS.items() if f"nvidia,{chip}" in board), None)
    gpu = Gpu(Device("cuda", **architecture(number)).replace(integrated=True))
    return available([gpu], kernel_version(), "the Jetson's integrated GPU can be used")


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
    cards = pci.displays(VENDOR)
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
        **of_chip(pci.device_id(address) or 0),
    )
    return Gpu(device, files.number(fields.get("Device Minor", "")))


def of_chip(pci_id: int) -> "dict[str, hints.Any]":
    return architecture(next((n for first, last, n in _CHIPS if first <= pci_id <= last), None))


def architecture(number: int | None) -> "dict[str, hints.Any]":
    """The fields of a device that follow from its compute capability, given as 90 for 9.0."""
    if not number:
        return {}
    return {
        "arch": f"sm_{number}",
        "capability": divmod(number, 10),
        "integrated": number in _INTEGRATED,
        "dtypes": DTYPES[: sum(first <= number for first in _FIRST_WITH_DTYPE)],
    }


def woken(gpu: Gpu) -> Gpu:
    """With what its file says, if that was left unread because the GPU was suspended."""
    address = gpu.device.pci_address
    if address and gpu.minor is None and gpu.device.name is None:
        return _as_gpu(address, _information(address)).replace(instances=gpu.instances)
    return gpu


def nodes_are_made_on_demand() -> bool:
    settings = parse_fields(files.read(f"{PROC}/params") or "")
    return settings.get("ModifyDeviceFiles") != "0" and not files.in_container()


# Whether the driver's library is in order. Files can only say yes: a no takes a child.


def vouched_for(found: Inventory) -> list[str]:
    """The newest CUDA, or "", of each libcuda that the loader may choose; [] if one looks wrong."""

    def look() -> list[str]:
        # A capture of /proc and /sys says nothing of libraries, and NixOS has no /usr/lib.
        if files.platform() != "linux" or not files.exists("/usr/lib"):
            return [""]
        versions = [_vouch(path, found) for path in _libraries()]
        if versions and None not in versions:
            return [each or "" for each in versions]
        # Each of Nix's packages has a search path of its own.
        return [""] if any(map(files.exists, ("/etc/NIXOS", "/run/opengl-driver/lib"))) else []

    versions = files.fact("cuda.libraries", look)
    return [""] if versions is None else versions  # An older snapshot gives no cause for doubt.


def _vouch(path: str, found: Inventory) -> str | None:
    release, branch = path.rpartition("/libcuda.so.")[2], major(found.driver_version)
    # A loaded library's file may be gone, since the driver was upgraded.
    if files.exists_real(path) and (
        os.stat(path).st_size < _SMALLEST or not os.access(path, os.R_OK)
    ):
        return None
    if not branch or release in (found.driver_version, "1.1"):  # A Jetson's has no version.
        return ""
    cuda, branches = compatibility(path)
    if release == "1":  # Nor has WSL's, or one that a container has bound under this name.
        is_own = max(branches) == branch if branches else branch < _FIRST_BRANCH_WITH_NOTE
        if is_own or files.exists("/dev/dxg"):
            return ""
    # Forward compatibility is certain only on a data centre's GPUs.
    is_served = all((each.name or "").startswith(_DATA_CENTRE) for each in found.devices)
    return cuda if is_served and branch in branches and branch < max(branches) else None


def compatibility(path: str) -> tuple[str, list[int]]:
    """A libcuda's CUDA version, and the kernel branches that it accepts. They say so from 575."""
    try:
        with open(path, "rb", buffering=0) as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _NOTE_WITHIN, 0))
            note = file.read().partition(_NOTE)[2].partition(b"\0")[0].decode(errors="replace")
    except OSError as error:
        swallow(error, strict=True)
        note = ""
    branches = map(files.number, note.partition('"driver":[')[2].partition("]")[0].split(","))
    return note.partition('"')[0], list(filter(None, branches))


def consumer_gpu(found: Inventory) -> str | None:
    """The name of a GPU that has no forward compatibility."""
    names = filter(None, (device.name for device in found.devices))
    return next((name for name in names if "GeForce" in name or "TITAN" in name), None)


def search_path() -> str:
    """LD_LIBRARY_PATH as the loader read it, when the process began. Later changes do nothing."""
    start = files.read_real(files.location("/proc/self/environ"), 1 << 20)
    if start is None or "\0\0" in start:  # setproctitle has blanked it.
        return os.environ.get("LD_LIBRARY_PATH", "")
    return f"\0{start}".partition("\0LD_LIBRARY_PATH=")[2].partition("\0")[0]


def loaded_library() -> str | None:
    """The libcuda that is here already, which wins over any search."""
    from ..._host.process import Process

    return min(Process().libraries("libcuda.so", "nvcuda.dll"), default=None)


def _libraries() -> list[str]:
    """The files among which the loader chooses libcuda."""

    def held_in(folders: Iterable[str]) -> Iterator[str]:
        paths = (files.location(f"{folder}/libcuda.so.1") for folder in folders if folder)
        return map(_followed, filter(files.exists_real, paths))

    # Every framework imports ctypes. A process without it is spared the look at its libraries.
    may_have_one = "ctypes" in sys.modules or "libcuda" in os.environ.get("LD_PRELOAD", "")
    loaded = loaded_library() if may_have_one else None
    if first := loaded or next(held_in(search_path().split(":")), None):
        return [first]
    cache = files.read_real(files.location("/etc/ld.so.cache"), 4 << 20) or ""
    listed = (text.rpartition("\0")[2] for text in cache.split("/libcuda.so.1\0")[:-1])
    system = next(filter(files.exists, _SYSTEM_FOLDERS), "")
    return [*held_in(listed)] or [*held_in((system, "/usr/lib"))]


def _followed(path: str) -> str:
    """Where an existing link leads. `realpath` would examine every folder on the way."""
    while S_ISLNK(os.lstat(path).st_mode):
        path = os.path.join(os.path.dirname(path), os.readlink(path))
    return path
