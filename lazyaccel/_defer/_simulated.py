"""What the packages would say of a simulated machine, for `defer()`.

There is no driver to ask, so these answers are made from the machine's description. A question
that is not here, such as how torch was built, goes to the package in a copy as always.
"""

import sys
from collections.abc import Callable
from typing import Any
from uuid import UUID

from .. import _detect
from .._backends import registry
from .._host import files
from .._records import Build, Device
from ._likeness import Description
from .copies import Outcome, dumps

_NO_DEVICE = 100  # cudaErrorNoDevice and hipErrorNoDevice
_RESERVED = 840 << 20  # the part of an NVIDIA GPU's memory that its driver keeps
# What a description does not hold, by torch's names: on an H100, and on an MI300X.
_TYPICAL = {
    "major": (9, 9),
    "minor": (0, 4),
    "total_memory": (80 << 30, 196592 << 20),
    "multi_processor_count": (132, 304),
    "warp_size": (32, 64),
    "max_threads_per_block": (1024, 1024),
    "max_threads_per_multi_processor": (2048, 2048),
    "regs_per_block": (65536, 65536),
    "regs_per_multiprocessor": (65536, 65536),
    "shared_memory_per_block": (49152, 65536),
    "shared_memory_per_block_optin": (232448, 65536),
    "shared_memory_per_multiprocessor": (233472, 65536),
    "clock_rate": (1980000, 2100000),
    "memory_clock_rate": (2619000, 1300000),
    "memory_bus_width": (5120, 8192),
    "L2_cache_size": (50 << 20, 4 << 20),
    "is_multi_gpu_board": (0, 0),
}
# triton's names for a device's properties, with torch's.
_TRITON_NAMES = {
    "max_shared_mem": "shared_memory_per_block_optin",
    "max_num_regs": "regs_per_block",
    "multiprocessor_count": "multi_processor_count",
    "warpSize": "warp_size",
    "sm_clock_rate": "clock_rate",
    "mem_clock_rate": "memory_clock_rate",
    "mem_bus_width": "memory_bus_width",
}
_IN_REPR = ("name", "major", "minor", "total_memory", "multi_processor_count", "uuid")
_DESCRIBED = {
    **dict.fromkeys(["identity", "name", "gcnArchName", "uuid?"], str),
    **{f"{name}?": int for name in (*_TYPICAL, "is_integrated", "cooperative_launch")},
    **dict.fromkeys(["pci_domain_id", "pci_bus_id", "pci_device_id"], int),
}
#: A snapshot taken by 0.2.0 holds what the real runtime said of each device.
SHAPES = {
    key: {"masks": [(str, type(None))], "devices": [_DESCRIBED]}
    for key in ("cuda.properties", "rocm.properties")
}

_fractions: dict[tuple[str, int], float] = {}  # as set, for each machine and device


def answer(question: str, arguments: tuple[object, ...]) -> Outcome | None:
    module, _, name = question.partition(":")
    kind = _PACKAGES.get(module.partition(".")[0])
    if kind is None or module.startswith(("torch.xpu", "torch.accelerator")):
        return None
    package = kind(sys.modules[module])
    respond: Callable[..., object] | None = getattr(package, name.rpartition(".")[2], None)
    if respond is None or registry.inventory(package.backend).state in ("unknown", "broken"):
        return None
    try:
        return Outcome(dumps(respond(*arguments)))
    except _RefusedError as refusal:
        return Outcome(dumps(refusal.args[0]), "The simulated machine has no such device.")


class _RefusedError(Exception):
    """It carries the error that the package would raise."""


class _Runtime:
    """A method of a subclass answers the package's function of the same name."""

    backend, toolkit = "cuda", None  # type: tuple[str, str | None]

    def __init__(self, module: Any) -> None:
        self.module = module

    def count(self) -> int:
        found = registry.inventory(self.backend)
        build = Build("", self.backend, self.toolkit, archs=())  # It starts even with no kernels.
        if found.visible and registry.get(self.backend).objection(found, build):
            return 0
        return len(found.visible)

    def first(self) -> int:
        self.describe(0)
        return 0

    def error(self) -> BaseException:
        if self.count():
            return AssertionError("Invalid device id")
        return RuntimeError("No CUDA GPUs are available")

    def describe(self, index: object) -> dict[str, Any]:
        if type(index) is not int or not 0 <= index < self.count():
            raise _RefusedError(self.error())
        device = _detect.devices(self.backend)[index]
        typical = {key: pair[self.backend == "rocm"] for key, pair in _TYPICAL.items()}
        known = {key: value for key, value in _fields(device).items() if value is not None}
        return {**typical, **known, **_recorded(device)}


def _fields(device: Device) -> dict[str, object]:
    is_rocm, address = device.backend == "rocm", device.pci_address or "0000:00:00.0"
    major, minor = device.capability or (None, None)
    if is_rocm and device.arch:  # gfx90a is 9.0, and gfx1100 is 11.0.
        major, minor = int(device.arch[3:-2]), int(device.arch[-2], 16)
    digits = (device.uuid or "").partition("-")[2]
    features = ":sramecc+:xnack-" if major == 9 else ""
    return {
        "name": device.name or "",
        "gcnArchName": f"{device.arch}{features}" if is_rocm else device.name or "",
        "major": major,
        "minor": minor,
        "total_memory": device.memory and device.memory - (0 if is_rocm else _RESERVED),
        "multi_processor_count": device.compute_units,
        "is_integrated": int(bool(device.integrated)),
        # HIP's 16 bytes are the text of the kernel's id.
        "uuid": str(UUID(bytes=digits.encode().rjust(16, b"0")[:16])) if is_rocm else digits,
        "pci_domain_id": int(address.split(":")[0], 16),
        "pci_bus_id": int(address.split(":")[1], 16),
        "pci_device_id": int(address.split(":")[2][:2], 16),
    }


def _recorded(device: Device) -> dict[str, Any]:
    said: Any = files.machine().recall("answers", f"{device.backend}.properties", dict)
    listed = (said.get("value") or {}).get("devices", ())
    return next((d for d in listed if d["identity"] in (device.uuid, device.pci_address)), {})


class _Torch(_Runtime):
    def __init__(self, module: Any) -> None:
        self.torch: Any = sys.modules["torch"]
        self.backend = "rocm" if self.torch.version.hip else "cuda"
        self.toolkit = self.torch.version.cuda

    _cuda_getDeviceCount = _Runtime.count
    current_device = _Runtime.first

    def device_count(self) -> int:
        """Before its set-up, torch counts even the devices that it could not use."""
        return len(registry.inventory(self.backend).visible)

    def _get_accelerator(self) -> object:
        return self.torch.device("cuda" if self.count() else "cpu")

    def _lazy_init(self) -> None:
        self.first()

    def is_current_stream_capturing(self) -> bool:
        return bool(self.first())

    def get_per_process_memory_fraction(self, device: object = None) -> float:
        return _fractions.get((files.root(), self._index(device)), 1.0)

    def set_per_process_memory_fraction(self, fraction: float, device: object = None) -> None:
        _fractions[files.root(), self._index(device)] = fraction

    def _index(self, device: object) -> int:
        self.describe(index := self.torch.cuda._get_device_index(device, optional=True))
        return int(index)

    def mem_get_info(self, device: object = None) -> tuple[int, int]:
        index = self._index(device)
        total = self.describe(index)["total_memory"]
        return min(_detect.free_memory(self.backend)[index] or total, total), total

    def get_device_properties(self, index: object) -> object:
        kind = self.torch.cuda._CudaDeviceProperties
        fields = {key: value for key, value in self.describe(index).items() if hasattr(kind, key)}
        text = ", ".join(f"{key}={fields[key]!r}" for key in _IN_REPR if key in fields)
        if uuid := fields.get("uuid"):
            number: dict[str, object] = {"bytes": list(UUID(uuid).bytes)}
            fields["uuid"] = Description(("torch._C", "_CUuuid"), uuid, number)
        home = ("torch.cuda", "_CudaDeviceProperties")
        return Description(home, f"_CudaDeviceProperties({text})", fields)


class _Triton(_Runtime):
    def __init__(self, module: Any) -> None:
        self.backend = "rocm" if hasattr(module, "HIPUtils") else "cuda"

    get_current_device = _Runtime.first

    def _cuda_driver_is_active(self) -> bool:
        return self.count() > 0

    def get_device_capability(self, index: object) -> tuple[int, int]:
        return self.describe(index)["major"], self.describe(index)["minor"]

    def get_device_properties(self, index: object) -> dict[str, object]:
        device = self.describe(index)
        found = {key: device[name] for key, name in _TRITON_NAMES.items()}
        if self.backend == "rocm":
            found.update(arch=device["gcnArchName"], cooperativeLaunch=1)
            found.update(max_threads_per_sm=device["max_threads_per_multi_processor"])
        return found


class _Cupy(_Runtime):
    def __init__(self, module: Any) -> None:
        self.module, self.backend = module, "rocm" if getattr(module, "is_hip", 0) else "cuda"

    getDevice = _Runtime.first

    def getDeviceCount(self) -> int:
        return self.first() + self.count()

    def error(self) -> BaseException:
        kind = self.module.CUDARuntimeError  # Its constructor would start the driver.
        error: Any = kind.__new__(kind, "cudaErrorNoDevice: no CUDA-capable device is detected")
        error.status = _NO_DEVICE
        return error  # type: ignore[no-any-return]


class _Cutlass(_Runtime):
    def get_compute_capability_major_minor(self, index: int = 0) -> tuple[object, object]:
        device = self.describe(index) if self.count() else {}
        return device.get("major"), device.get("minor")


_PACKAGES = {"torch": _Torch, "triton": _Triton, "cupy_backends": _Cupy, "cutlass": _Cutlass}
