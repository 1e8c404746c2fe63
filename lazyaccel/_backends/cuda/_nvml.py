"""Turns what NVML said in a child into GPUs."""

import os
from typing import Any

from ..._child.ask import Answer, ask
from ..._host import files, once, pci
from ..._records import Device, Inventory
from . import _mig
from ._scan import Gpu, Gpus, Instance, available, woken

ANSWER = "lazyaccel._backends.cuda._in_child:ask_nvml"  # a key in snapshots, not a module
_NO_PERMISSION = "Insufficient Permissions"  # NVML_ERROR_NO_PERMISSION, as snapshots spell it
_WINDOWS_LIBRARIES = (
    r"%WINDIR%\System32\nvml.dll",
    r"%ProgramFiles%\NVIDIA Corporation\NVSMI\nvml.dll",
)


def settle(found: Gpus) -> Inventory:
    """Ask NVML what the files left in doubt. Where it fails, the files' account stands."""
    version = found.driver_version
    if not found.doubt:
        return found
    if found.doubt == "no-files":
        return _scan_without_files()
    if found.doubt == "mig":
        asked = _scan(version, "the GPUs are in MIG mode")
        if asked.state in ("available", "denied"):
            return asked
        gpus = [gpu.replace(instances=_mig.instances_in_files(gpu)) for gpu in found.gpus]
        return available(gpus, version, f"counted from files, since {asked.reason}")
    asked = _scan(version, "the GPUs' device nodes do not exist yet")
    return asked if asked.devices or (found.doubt == "missing-nodes" and not found.gpus) else found


def detailed(found: Inventory) -> Inventory:
    """The same GPUs, with all that the files and NVML know of them."""
    if not isinstance(found, Gpus) or not found.devices or found.is_detailed:
        return found
    gpus = map(_with_numa_node, _fill_in([woken(gpu) for gpu in found.gpus]))
    return available(gpus, found.driver_version, found.reason).replace(is_detailed=True)


def _scan(version: str | None, why: str) -> Inventory:
    """The GPUs according to NVML. `why` says what the files could not settle."""
    answer = _answer()
    if answer.failure:
        return Inventory("broken", f"{why}, and the NVML child {answer.failure}", (), version)
    if (error := answer.value.get("error")) is not None:
        state = answer.value.get("state", "unknown")
        return Inventory(state, f"{why}, and {error}", (), version)
    version = version or answer.value["driver_version"]
    if gpus := _gpus():
        return available(gpus, version)
    if errors := answer.value["unreachable"]:
        reason = f"NVML cannot reach any GPU: {errors[0]}"
        return Inventory("denied" if errors[0] == _NO_PERMISSION else "broken", reason, (), version)
    return Inventory("absent", "NVML finds no GPU", (), version)


def _scan_without_files() -> Inventory:
    """The GPUs of Windows or WSL2, where the driver brings NVML: no library means no driver."""
    absent = Inventory("absent", "NVIDIA's Windows driver is not installed")
    if files.platform() == "win32":
        if not files.fact("cuda.has_windows_nvml", _has_windows_library):
            return absent
    elif (_answer().value or {}).get("library_missing"):
        return absent
    return _scan(None, "no file lists the GPUs here")


def _fill_in(gpus: list[Gpu]) -> list[Gpu]:
    """Add what NVML knows to each GPU. If it fails, the files' account stands."""
    known = _gpus()
    filled = []
    for gpu in gpus:
        match = next((other for other in known if _is_same(gpu, other)), None)
        if match is None and len(gpus) == len(known) == 1 and not gpu.device.pci_address:
            match = known[0]  # A Jetson's GPU has no address to match by.
        fields = {k: v for k, v in vars(match.device).items() if v is not None} if match else {}
        filled.append(gpu.replace(device=gpu.device.replace(**fields)))
    if all(gpu.device.pci_address for gpu in filled):
        filled.sort(key=_bus_order)
    return filled


def _with_numa_node(gpu: Gpu) -> Gpu:
    node = pci.numa_node(gpu.device.pci_address) if gpu.device.pci_address else None
    instances = gpu.instances and tuple(
        each.replace(device=each.device.replace(numa_node=node)) for each in gpu.instances
    )
    return gpu.replace(device=gpu.device.replace(numa_node=node), instances=instances)


def _has_windows_library() -> bool:
    return any(os.path.exists(os.path.expandvars(path)) for path in _WINDOWS_LIBRARIES)


def _is_same(gpu: Gpu, other: Gpu) -> bool:
    for ours, theirs in (
        (gpu.device.uuid, other.device.uuid),
        (gpu.device.pci_address, other.device.pci_address),
        (gpu.minor, other.minor),
    ):
        if ours is not None and theirs is not None:
            return ours == theirs
    return False


@once
def _answer() -> Answer:
    return ask(ANSWER, f"{__package__}._in_child:ask_nvml")


def _gpus() -> list[Gpu]:
    return sorted(map(_as_gpu, (_answer().value or {}).get("gpus", ())), key=_bus_order)


def _bus_order(gpu: Gpu) -> tuple[int, str]:
    return pci.bus_order(gpu.device.pci_address or "")


def _as_gpu(entry: dict[str, Any]) -> Gpu:
    capability = entry["capability"] and tuple(entry["capability"])
    device = Device(
        "cuda",
        pci_address=entry["pci_address"],
        arch="sm_{}{}".format(*capability) if capability else None,
        capability=capability,
    )

    def named(source: dict[str, Any]) -> Device:
        return device.replace(name=source["name"], uuid=source["uuid"], memory=source["memory"])

    instances = entry["instances"] and [
        Instance(named(each), each["gpu_instance"], each["compute_instance"])
        for each in entry["instances"]
    ]
    return Gpu(named(entry), entry["minor"], None if instances is None else tuple(instances))
