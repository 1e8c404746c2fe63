"""The questions that start NVML or the driver. They run only in a disposable child."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import PathFinder

from ..._errors import InitError, LazyAccelError
from ..._host import pci
from ..._host.files import has_opened_foreign
from ..._host.guest import PACKAGE
from ._scan import NO_PERMISSION

TYPE_CHECKING = False
if TYPE_CHECKING:  # Importing typing would slow every question to a child.
    from typing import Any

_NODES = ("/dev/nvidiactl", "/dev/dxg")
_DENIED, _LIBRARY_NOT_FOUND, _VERSION_MISMATCH = 4, 12, 18
_STATE_OF_ERROR = {_DENIED: "denied", 9: "no-driver", _LIBRARY_NOT_FOUND: "unknown"}
_FABRIC_COMPLETED = 3
_NOT_THIS_MACHINE = "the driver here is the host's, not that of LAZYACCEL_ROOT"


class CuInitError(InitError):
    def __init__(self, code: int) -> None:
        super().__init__(f"cuInit failed with error {code}")
        self.code = code


def ask_nvml() -> dict[str, Any]:
    try:
        pynvml = _import_pynvml()
        nvml_error = pynvml.NVMLError  # Another package may own the name.
    except Exception as error:
        return {"error": f"nvidia-ml-py cannot be imported ({error})", "cause": "no-bindings"}
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except nvml_error as error:
        return {
            "error": f"NVML says: {error}",
            "state": _STATE_OF_ERROR.get(error.value, "broken"),
            "cause": "mismatch" if error.value == _VERSION_MISMATCH else None,
            "library_missing": error.value == _LIBRARY_NOT_FOUND,
        }
    if has_opened_foreign(*_NODES):
        return {"error": _NOT_THIS_MACHINE}
    reached, unreachable = [], []
    for index in range(count):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            reached.append(({**_describe_gpu(pynvml, handle), "index": index}, handle))
        except nvml_error as error:
            unreachable.append(NO_PERMISSION if error.value == _DENIED else str(error))
    gpus = [{**gpu, "peers": _optional(_peers, pynvml, handle, reached)} for gpu, handle in reached]
    version = _optional(lambda: pynvml.nvmlSystemGetDriverVersion())
    return {"driver_version": version, "gpus": gpus, "unreachable": unreachable}


def _import_pynvml() -> Any:
    """The pynvml that lies beside a vendored lazyaccel, or else the installed one."""
    host = PACKAGE.rpartition(".")[0]
    if host and PathFinder.find_spec(f"{host}.pynvml", sys.modules[host].__path__):
        return import_module(f"{host}.pynvml")
    import pynvml

    return pynvml


def ask_driver() -> list[dict[str, Any]]:
    """The devices as the driver numbers them. Through ctypes, so that it needs no extra."""
    from . import _libcuda

    if (library := _libcuda.examine())["state"] == "stub":
        raise LazyAccelError(f"{library['path']} is the toolkit's stub, and no driver")
    driver = ctypes.CDLL(_libcuda.SONAME)
    count, device = ctypes.c_int(), ctypes.c_int()
    code = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if has_opened_foreign(*_NODES):
        raise LazyAccelError(_NOT_THIS_MACHINE)
    if code:
        raise CuInitError(code)

    def read(function: str) -> bytes | None:
        buffer = ctypes.create_string_buffer(256)
        size = [] if "Uuid" in function else [len(buffer)]
        call = getattr(driver, function, None)
        return buffer.raw if call and call(buffer, *size, device) == 0 else None

    def text(function: str) -> str | None:
        return (read(function) or b"").partition(b"\0")[0].decode(errors="replace") or None

    found = []
    for index in range(count.value):
        if code := driver.cuDeviceGet(ctypes.byref(device), index):
            raise InitError(f"cuDeviceGet({index}) failed with error {code}")
        uuid = read("cuDeviceGetUuid_v2") or read("cuDeviceGetUuid")
        found.append(
            {
                "name": text("cuDeviceGetName"),
                "uuid": f"GPU-{_spell_uuid(uuid)}" if uuid else None,
                "pci_address": _kernel_spelling(text("cuDeviceGetPCIBusId")),
            }
        )
    return found


def _describe_gpu(nvml: Any, gpu: Any) -> dict[str, Any]:
    instances = None
    if _optional(lambda: nvml.nvmlDeviceGetMigMode(gpu)[0]):
        slots = range(_optional(lambda: nvml.nvmlDeviceGetMaxMigDeviceCount(gpu)) or 0)
        handles = (_optional(nvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu, n) for n in slots)
        instances = [_describe_instance(nvml, handle) for handle in handles if handle is not None]
    return {
        **_identify(nvml, gpu),
        "pci_address": _kernel_spelling(_optional(lambda: nvml.nvmlDeviceGetPciInfo(gpu).busId)),
        "pci_id": _optional(lambda: _pci_id(nvml.nvmlDeviceGetPciInfo(gpu).pciDeviceId)),
        "minor": _optional(lambda: nvml.nvmlDeviceGetMinorNumber(gpu)),
        "capability": _optional(lambda: nvml.nvmlDeviceGetCudaComputeCapability(gpu)),
        "cores": _optional(lambda: nvml.nvmlDeviceGetNumGpuCores(gpu)),
        "fabric": _optional(_fabric_name, nvml, gpu),
        "confidential": _optional(_is_confidential, nvml),
        "instances": instances,
        "obstacle": next(
            (name for name, has in _OBSTACLES.items() if _optional(has, nvml, gpu)), None
        ),
    }


def _peers(nvml: Any, gpu: Any, everyone: list[tuple[dict[str, Any], Any]]) -> list[str]:
    def is_linked(other: Any) -> bool:
        try:
            return not nvml.nvmlDeviceGetP2PStatus(gpu, other, nvml.NVML_P2P_CAPS_INDEX_NVLINK)
        except nvml.NVMLError_NotSupported:
            return False

    linked = (each for each, other in everyone if other is not gpu and is_linked(other))
    return [each["pci_address"] for each in linked if each["pci_address"]]


def _fabric(nvml: Any, gpu: Any) -> Any:
    """Drivers before 550 have only the older call, and NVIDIA is removing it from newer ones."""
    try:
        nvml.nvmlDeviceGetGpuFabricInfoV(gpu, ctypes.byref(fabric := nvml.c_nvmlGpuFabricInfoV_t()))
    except (AttributeError, nvml.NVMLError):
        nvml.nvmlDeviceGetGpuFabricInfo(gpu, ctypes.byref(fabric := nvml.c_nvmlGpuFabricInfo_t()))
    return fabric


def _is_ready(fabric: Any) -> bool:
    return fabric.state == _FABRIC_COMPLETED and not fabric.status


def _fabric_name(nvml: Any, gpu: Any) -> str | None:
    """A board whose switches reach no other node has a cluster UUID of zeros."""
    fabric = _fabric(nvml, gpu)
    at = type(fabric).clusterUuid.offset  # Older bindings would end the field at its first zero.
    cluster = bytes(fabric)[at : at + 16]
    has_joined = _is_ready(fabric) and any(cluster)
    return f"{_spell_uuid(cluster)}.{fabric.cliqueId}" if has_joined else None


def _is_confidential(nvml: Any) -> bool:
    def protects_several() -> object:  # In this mode each GPU's own feature is off.
        settings = nvml.c_nvmlSystemConfComputeSettings_v1_t()
        nvml.nvmlSystemGetConfComputeSettings(ctypes.byref(settings))
        return settings.multiGpuMode

    try:
        return bool(nvml.nvmlSystemGetConfComputeState().ccFeature or _optional(protects_several))
    except (nvml.NVMLError_NotSupported, nvml.NVMLError_FunctionNotFound):
        return False


def _is_unlicensed(nvml: Any, gpu: Any) -> bool:
    if nvml.nvmlDeviceGetVirtualizationMode(gpu) != nvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU:
        return False
    licences = nvml.nvmlDeviceGetGridLicensableFeatures(gpu)
    features = licences.gridLicensableFeatures[: licences.licensableFeaturesCount]
    return bool(licences.isGridLicenseSupported) and not any(f.featureState for f in features)


def _lacks_fabric(nvml: Any, gpu: Any) -> bool:
    fabric = _fabric(nvml, gpu)
    return bool(fabric.state != nvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED and not _is_ready(fabric))


def _is_prohibited(nvml: Any, gpu: Any) -> bool:
    return bool(nvml.nvmlDeviceGetComputeMode(gpu) == nvml.NVML_COMPUTEMODE_PROHIBITED)


def _is_taken(nvml: Any, gpu: Any) -> bool:
    """Whether it serves one process, and that is neither ours nor an MPS server, which shares."""
    if nvml.nvmlDeviceGetComputeMode(gpu) != nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS:
        return False
    if os.path.exists(f"{os.environ.get('CUDA_MPS_PIPE_DIRECTORY', '/tmp/nvidia-mps')}/control"):
        return False
    return any(each.pid != os.getppid() for each in nvml.nvmlDeviceGetComputeRunningProcesses(gpu))


# What keeps CUDA from a GPU that is listed, by its name in snapshots.
_OBSTACLES = {
    "unlicensed": _is_unlicensed,
    "no-fabric": _lacks_fabric,
    "prohibited": _is_prohibited,
    "taken": _is_taken,
}


def _describe_instance(nvml: Any, instance: Any) -> dict[str, Any]:
    return {
        **_identify(nvml, instance),
        "gpu_instance": _optional(lambda: nvml.nvmlDeviceGetGpuInstanceId(instance)),
        "compute_instance": _optional(lambda: nvml.nvmlDeviceGetComputeInstanceId(instance)),
        "sms": _optional(lambda: nvml.nvmlDeviceGetAttributes(instance).multiprocessorCount),
    }


def _identify(nvml: Any, handle: Any) -> dict[str, Any]:
    uuid = _optional(lambda: nvml.nvmlDeviceGetUUID(handle))
    if uuid and not uuid.startswith(("GPU-", "MIG-")):  # a Jetson's
        uuid = f"GPU-{uuid}"
    return {
        "name": _optional(lambda: nvml.nvmlDeviceGetName(handle)),
        "uuid": uuid,
        "memory": _optional(lambda: nvml.nvmlDeviceGetMemoryInfo(handle).total),
        "free": _optional(lambda: nvml.nvmlDeviceGetMemoryInfo(handle).free),
    }


def _optional(query: Callable[..., Any], *arguments: Any) -> Any:
    """One field. Besides NVML's errors, old bindings lack calls and some names fail to decode."""
    try:
        value = query(*arguments)
        return value.decode() if isinstance(value, bytes) else value
    except Exception:
        return None


def _spell_uuid(data: bytes) -> str:
    return "-".join(data[a:b].hex() for a, b in ((0, 4), (4, 6), (6, 8), (8, 10), (10, 16)))


def _pci_id(packed: int) -> str | None:
    return pci.spell_id(packed & 0xFFFF, packed >> 16)


def _kernel_spelling(bus_id: str | None) -> str | None:
    """Turn 00000000:3B:00.0 into 0000:3b:00.0."""
    domain, _, rest = (bus_id or "").lower().partition(":")
    return f"{domain.lstrip('0'):0>4}:{rest}" if rest else None
