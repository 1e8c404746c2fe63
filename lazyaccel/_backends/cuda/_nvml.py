"""Turns what NVML said in a child into GPUs."""

from __future__ import annotations

import os
import time

from ..._child import Answer, ask
from ..._host import files, pci
from ..._host.cache import once
from ..._host.guest import hints
from ..._records import Device, Inventory
from . import _scan
from ._scan import Gpu, Gpus, Instance, available

ANSWER = "lazyaccel._backends.cuda._in_child:ask_nvml"  # a key in snapshots, not a module
# The cores in one SM, where they are not 128. Source: helper_cuda.h in NVIDIA/cuda-samples.
_CORES_PER_SM = {**dict.fromkeys((30, 32, 35, 37), 192), **dict.fromkeys((60, 70, 72, 75, 80), 64)}
_NEWEST_KNOWN = 121
_WINDOWS_LIBRARIES = (
    r"%WINDIR%\System32\nvml.dll",
    r"%ProgramFiles%\NVIDIA Corporation\NVSMI\nvml.dll",
)


def resolve_doubt(found: Gpus) -> Inventory:
    """Ask NVML what the files left in doubt. Where it fails, the files' account stands."""
    version = found.driver_version
    if not found.doubt:
        return found
    if found.doubt == "no-files":
        return _scan_without_files()
    if found.doubt == "mig":
        asked = _listed(version, "the GPUs are in MIG mode")
        if asked.state in ("available", "denied"):
            return asked
        gpus = [gpu.replace(instances=_instances_in_files(gpu)) for gpu in found.gpus]
        return available(gpus, version, f"counted from files, since {asked.reason}")
    asked = _listed(version, "the GPUs' device nodes do not exist yet")
    if not found.gpus and (answer().value or {}).get("library_missing"):
        # containerd and enroot leave no mark, but a host has the library with its driver.
        reason = "the host has NVIDIA GPUs, but this container has neither their nodes nor NVML"
        return Inventory("denied", reason, (), version, "container")
    return asked if asked.devices or (found.doubt == "missing-nodes" and not found.gpus) else found


def detailed(found: Inventory) -> Inventory:
    """The GPUs with all that the files and NVML know of them, less those that it disowns."""
    if not isinstance(found, Gpus) or not found.devices or found.is_detailed:
        return found
    listed = [_scan.woken(gpu) for gpu in found.gpus]
    matches = _matches(listed)
    dead = _dead(listed, matches)
    pairs = [pair for pair in zip(listed, matches, strict=True) if pair[0] not in dead]
    gpus = [_filled_in(gpu, match) for gpu, match in pairs]
    if all(gpu.device.pci_address for gpu in gpus):
        gpus.sort(key=_bus_order)
    divided = [gpu for gpu, match in pairs if gpu.instances is None and _is_divided(match)]
    lost = tuple(gpu.device for gpu in (*dead, *divided))
    if gpus:
        found = available(gpus, found.driver_version, found.reason)
    else:
        reason = "the driver lists a GPU, but NVML can reach none"
        found = Gpus("broken", reason, (), found.driver_version)
    found = found.replace(asked_at=_first_answer()[0])
    return found.replace(is_detailed=True, lost=lost, dead=tuple(gpu.device for gpu in dead))


def free_memory(found: Inventory) -> tuple[int | None, ...]:
    devices, ask_nvml = found.listed, _ask if found.asked_at is None else answer
    # A card without a size means that NVML has failed once, perhaps by hanging.
    is_worth_asking = any(device.memory and not device.integrated for device in devices)
    gpus = (ask_nvml().value or {}).get("gpus", ()) if is_worth_asking else ()
    parts = (each for gpu in gpus for each in (gpu, *(gpu["instances"] or ())))
    free = {each["uuid"]: each.get("free") for each in parts if each["uuid"]}
    return tuple(
        _scan.system_memory("MemAvailable") if device.integrated else free.get(device.uuid)
        for device in devices
    )


def _listed(version: str | None, why: str) -> Inventory:
    """The GPUs according to NVML. `why` says what the files could not settle."""
    said = answer()
    if said.failure:
        return Inventory("broken", f"{why}, and the NVML child {said.failure}", (), version)
    if (error := said.value.get("error")) is not None:
        state = said.value.get("state", "unknown")
        return Inventory(state, f"{why}, and {error}", (), version)
    version = version or said.value["driver_version"]
    if gpus := _gpus():
        return available(gpus, version)
    if errors := said.value["unreachable"]:
        reason = f"NVML cannot reach any GPU: {errors[0]}"
        return Inventory(
            "denied" if errors[0] == _scan.NO_PERMISSION else "broken", reason, (), version
        )
    return Inventory("absent", "NVML finds no GPU", (), version)


def _scan_without_files() -> Inventory:
    """The GPUs of Windows or WSL2, where the driver brings NVML: no library means no driver."""
    absent = Inventory("absent", "NVIDIA's Windows driver is not installed")
    if files.platform() == "win32":
        if not files.fact("cuda.has_windows_nvml", _has_windows_library):
            return absent
    elif (answer().value or {}).get("library_missing"):
        return absent
    return _listed(None, "no file lists the GPUs here")


def _instances_in_files(gpu: Gpu) -> tuple[Instance, ...] | None:
    folder = f"{_scan.PROC}/capabilities/gpu{gpu.minor}/mig"
    gpu_instances = files.numbered(folder, "gi")
    if not gpu_instances:
        return None
    return tuple(
        Instance(Device("cuda", pci_address=gpu.device.pci_address), gi, ci)
        for gi in gpu_instances
        for ci in files.numbered(f"{folder}/gi{gi}", "ci")
        if _is_granted(f"{folder}/gi{gi}/ci{ci}/access")
    )


def _is_granted(capability: str) -> bool:
    minor = files.number(
        _scan.parse_fields(files.read(capability) or "").get("DeviceFileMinor", "")
    )
    # These nodes are read-only, so can_use() would refuse them all.
    return files.exists(f"/dev/nvidia-caps/nvidia-cap{minor}")


def _matches(gpus: list[Gpu]) -> list[Gpu | None]:
    """What NVML says of each GPU."""
    known = _gpus()
    if len(gpus) == len(known) == 1 and not gpus[0].device.pci_address:
        return [known[0]]  # A Jetson's GPU has no address to match by.
    return [next((other for other in known if _is_same(gpu, other)), None) for gpu in gpus]


def _dead(gpus: list[Gpu], matches: list[Gpu | None]) -> list[Gpu]:
    """The GPUs that failed to start. They keep their files, but CUDA omits them as NVML does."""
    if "gpus" not in (answer().value or {}) or any(gpu not in matches for gpu in _gpus()):
        return []  # It has no list, or one that cannot be matched with the files'.
    unmatched = (gpu for gpu, match in zip(gpus, matches, strict=True) if match is None)
    return [gpu for gpu in unmatched if gpu.device.pci_address or gpu.minor is not None]


def _is_divided(gpu: Gpu | None) -> bool:
    return gpu is not None and gpu.instances is not None


def _filled_in(gpu: Gpu, match: Gpu | None) -> Gpu:
    if match is None:
        return gpu
    fields = {name: value for name, value in vars(match.device).items() if value is not None}
    instances = match.instances if gpu.instances is None else gpu.instances
    return Gpu(gpu.device.replace(**fields), gpu.minor, instances, match.nvml_index)


def _has_windows_library() -> bool:
    return any(files.exists_real(os.path.expandvars(path)) for path in _WINDOWS_LIBRARIES)


def _is_same(gpu: Gpu, other: Gpu) -> bool:
    for ours, theirs in (
        (gpu.device.uuid, other.device.uuid),
        (gpu.device.pci_address, other.device.pci_address),
        (gpu.minor, other.minor),
    ):
        if ours is not None and theirs is not None:
            return ours == theirs
    return False


def _ask() -> Answer:
    return ask(ANSWER, f"{__package__}._in_child:ask_nvml")


@once
def _first_answer() -> tuple[float, Answer]:
    return time.monotonic(), _ask()


def answer() -> Answer:
    """What NVML said when it was first asked."""
    return _first_answer()[1]


def _gpus() -> list[Gpu]:
    return sorted(map(_as_gpu, (answer().value or {}).get("gpus", ())), key=_bus_order)


def _bus_order(gpu: Gpu) -> tuple[int, str]:
    return pci.bus_order(gpu.device.pci_address or "")


def _as_gpu(entry: dict[str, hints.Any]) -> Gpu:
    major, minor = entry["capability"] or (0, 0)
    number = major * 10 + minor
    device = Device("cuda", pci_address=entry["pci_address"], **_scan.architecture(number))
    device = device.replace(pci_id=entry.get("pci_id"), confidential=entry.get("confidential"))

    def named(source: dict[str, hints.Any], units: int | None, peers: list[str] | None) -> Device:
        fields = {field: source.get(field) for field in ("name", "uuid", "memory", "fabric")}
        linked = None if peers is None else tuple(sorted(peers, key=pci.bus_order))
        return device.replace(**fields, compute_units=units, peers=linked)

    instances = entry["instances"] and [  # An instance has no use of its GPU's links.
        Instance(named(each, each.get("sms"), []), each["gpu_instance"], each["compute_instance"])
        for each in entry["instances"]
    ]
    return Gpu(
        named(entry, _count_sms(entry.get("cores"), number), entry.get("peers")),
        entry["minor"],
        None if instances is None else tuple(instances),
        entry.get("index"),
    )


def _count_sms(cores: int | None, capability: int) -> int | None:
    """NVML counts the SMs only of a MIG instance, and the cores of a whole GPU."""
    sms, rest = divmod(cores or 0, _CORES_PER_SM.get(capability, 128))
    return sms if sms > 0 and not rest and 0 < capability <= _NEWEST_KNOWN else None
