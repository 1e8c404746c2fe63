"""The questions that start NVML or the driver. They run only in a disposable child."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import PathFinder

from ..._errors import InitError, LazyAccelError
from ..._host import PACKAGE, pci
from ..._host.files import has_opened_foreign
from ._scan import NO_PERMISSION

TYPE_CHECKING = False
if TYPE_CHECKING:  # Importing typing would slow every question to a child.
    from typing import Any

_NODES = ("/dev/nvidiactl", "/dev/dxg")
_DENIED, _LIBRARY_NOT_FOUND, _VERSION_MISMATCH = 4, 12, 18
_STATE_OF_ERROR = {_DENIED: "denied", 9: "no-driver", _LIBRARY_NOT_FOUND: "unknown"}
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
    gpus, unreachable = [], []
    for index in range(count):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            gpus.append({**_describe_gpu(pynvml, handle), "index": index})
        except nvml_error as error:
            unreachable.append(NO_PERMISSION if error.value == _DENIED else str(error))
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
    from uuid import UUID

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
                "uuid": f"GPU-{UUID(bytes=uuid[:16])}" if uuid else None,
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
        "instances": instances,
        "obstacle": next(
            (name for name, has in _OBSTACLES.items() if _optional(has, nvml, gpu)), None
        ),
    }


def _is_unlicensed(nvml: Any, gpu: Any) -> bool:
    if nvml.nvmlDeviceGetVirtualizationMode(gpu) != nvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU:
        return False
    licences = nvml.nvmlDeviceGetGridLicensableFeatures(gpu)
    features = licences.gridLicensableFeatures[: licences.licensableFeaturesCount]
    return bool(licences.isGridLicenseSupported) and not any(f.featureState for f in features)


def _lacks_fabric(nvml: Any, gpu: Any) -> bool:
    fabric = nvml.c_nvmlGpuFabricInfo_t()
    nvml.nvmlDeviceGetGpuFabricInfo(gpu, ctypes.byref(fabric))
    is_ready = fabric.state == nvml.NVML_GPU_FABRIC_STATE_COMPLETED and not fabric.status
    return bool(fabric.state != nvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED and not is_ready)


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


def _pci_id(packed: int) -> str | None:
    return pci.spell_id(packed & 0xFFFF, packed >> 16)


def _kernel_spelling(bus_id: str | None) -> str | None:
    """Turn 00000000:3B:00.0 into 0000:3b:00.0."""
    domain, _, rest = (bus_id or "").lower().partition(":")
    return f"{domain.lstrip('0'):0>4}:{rest}" if rest else None
